"""Follows one request across the services. Without --otlp-traces-endpoint, OpenTelemetry is not even imported.

A span's place in its trace travels as a W3C `traceparent`: in the Request to workers, and in metadata to the store.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from kvrelay.shared.errors import StartupError
from kvrelay.shared.request import Request

_EXPORT_SECONDS = 2
# These headers are binary, so that no value can fail a call.
_ID_HEADER = "x-request-id-bin"
_PARENT_HEADER = "x-traceparent-bin"

_provider: Any = None
_metadata: ContextVar[tuple[tuple[str, bytes], ...]] = ContextVar("request_metadata", default=())


def configure_tracing(service: str, endpoint: str | None) -> None:
    global _provider
    if not endpoint:
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise StartupError("--otlp-traces-endpoint needs the `tracing` extra: pip install '.[tracing]'") from None
    url = endpoint if urlsplit(endpoint).path.strip("/") else endpoint.rstrip("/") + "/v1/traces"
    _provider = TracerProvider(resource=Resource.create({"service.name": f"kvrelay-{service}"}), shutdown_on_exit=False)
    exporter = OTLPSpanExporter(url, timeout=_EXPORT_SECONDS)
    _provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=1000))


def flush_spans() -> None:
    if _provider:
        _provider.force_flush(_EXPORT_SECONDS * 1000)


class Span:
    """Does nothing while tracing is off. A missing or malformed `parent` starts a new trace."""

    __slots__ = ("_span", "traceparent")

    def __init__(self, name: str, parent: str, *, seconds_ago: float = 0.0) -> None:
        self._span = None
        self.traceparent = ""
        if _provider:
            from opentelemetry import trace
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            propagator = TraceContextTextMapPropagator()
            context = propagator.extract({"traceparent": parent})
            began = time.time_ns() - int(seconds_ago * 1e9)
            tracer = _provider.get_tracer("kvrelay")
            self._span = tracer.start_span(name, context, trace.SpanKind.SERVER, start_time=began)
            carrier: dict[str, str] = {}
            propagator.inject(carrier, trace.set_span_in_context(self._span))
            self.traceparent = carrier.get("traceparent", "")

    def adopt(self, request: Request) -> Request:
        """The request, such that what is done for it from here on goes under this span."""
        return dataclasses.replace(request, traceparent=self.traceparent) if self._span else request

    def end(self, attributes: dict[str, Any], *, failed: bool = False) -> None:
        """`attributes` are the fields of the log line that reports the same work."""
        if self._span:
            from opentelemetry.trace import StatusCode

            self._span.set_attributes({f"kvrelay.{name}": value for name, value in attributes.items()})
            if failed:
                self._span.set_status(StatusCode.ERROR)
            self._span.end()


@contextlib.contextmanager
def on_behalf_of(request: Request | None) -> Iterator[None]:
    """This thread's calls to the store in the block name `request`, for the store's log and spans."""
    named = ((_ID_HEADER, request.request_id), (_PARENT_HEADER, request.traceparent)) if request else ()
    token = _metadata.set(tuple((header, value.encode()) for header, value in named if value))
    try:
        yield
    finally:
        _metadata.reset(token)


def request_metadata() -> tuple[tuple[str, bytes], ...]:
    return _metadata.get()


def read_request_metadata(metadata: Iterable[tuple[str, Any]] | None) -> tuple[str, str]:
    """The request id and traceparent that a caller sent; empty where it sent none."""
    values = dict(metadata or ())
    request_id = values.get(_ID_HEADER, b"").decode(errors="replace")
    traceparent = values.get(_PARENT_HEADER, b"").decode(errors="replace")
    return request_id, traceparent
