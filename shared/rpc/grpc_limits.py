"""Bounds on gRPC calls that hold something without making progress.

gRPC waits for a request's message before any handler runs, for ever and out of Python's sight. On the wire every call
is a stream, so the interceptor here serves each one as a stream and does that waiting itself.

gRPC does not say how much of a message has arrived. The process's own growth stands in for that: slow calls are
refused if the process has grown by more than the byte budget since calls began to be slow, and enough of them are slow
to explain it.
"""

import asyncio
import contextlib
import inspect
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc
import psutil
from google.protobuf.message import DecodeError

from kvrelay.shared.errors import Code, RequestError, invalid
from kvrelay.shared.rpc.auth import as_status
from kvrelay.shared.rpc.limits import PortLimits
from kvrelay.shared.settings import format_size

# Anybody may call this, and it never ends.
_HEALTH_WATCH = "/grpc.health.v1.Health/Watch"
# A call is slow once it has waited through this many sweeps. Unlike seconds, these stand still when the loop does.
_SLOW_SWEEPS = 2


@dataclass(eq=False)
class _Wait:
    """A call's wait for its message."""

    timeout: asyncio.Timeout
    baseline_bytes: int
    num_sweeps: int = 0
    is_displaced: bool = False


def connection_options(limits: PortLimits) -> tuple[tuple[str, int], ...]:
    return (
        ("grpc.max_allowed_incoming_connections", limits.grpc_connections),
        ("grpc.server_handshake_timeout_ms", round(limits.handshake_seconds * 1000)),
        ("grpc.max_connection_idle_ms", round(limits.grpc_idle_seconds * 1000)),
    )


def resident_bytes() -> int:
    """The process's own memory, without what it shares, such as the store's arena."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


class LimitInterceptor(grpc.aio.ServerInterceptor):
    """Owns the calls that wait for their message, and counts the open-ended ones. It belongs to the event loop."""

    def __init__(self, limits: PortLimits, max_request_bytes: int) -> None:
        """`max_request_bytes` bounds the message of a call that has only one, and is checked before it is parsed."""
        # The oldest wait comes first.
        self.waits: dict[_Wait, None] = {}
        self._limits = limits
        self._max_request_bytes = max_request_bytes
        # The process's size before the present run of slow calls began.
        self._baseline_bytes = resident_bytes()
        self._num_open: Counter[str] = Counter()
        self._handlers: dict[str, grpc.RpcMethodHandler] = {}

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        if details.method not in self._handlers:
            handler = await continuation(details)
            if handler is None:
                return None
            self._handlers[details.method] = self._limited(details.method, handler)
        return self._handlers[details.method]

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(self._limits.sweep_seconds)
            for wait in self.waits:
                wait.num_sweeps += 1
            slow = [wait for wait in self.waits if wait.num_sweeps >= _SLOW_SWEEPS]
            try:
                current_bytes = resident_bytes()
            except OSError:  # Reading it takes a file descriptor, and the process may have none left for now.
                continue
            self._baseline_bytes = min((wait.baseline_bytes for wait in slow), default=current_bytes)
            if current_bytes - self._baseline_bytes > self._limits.upload_bytes:
                # So many of the largest messages fit the budget, whatever else has made the process grow.
                num_affordable = max(1, self._limits.upload_bytes // self._max_request_bytes)
                for wait in slow[:-num_affordable]:
                    self._displace(wait)

    def _limited(self, method: str, handler: grpc.RpcMethodHandler) -> grpc.RpcMethodHandler:
        behaviour = handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
        is_open_ended = handler.request_streaming or method == _HEALTH_WATCH

        async def serve(messages: AsyncIterator[Any], context: grpc.aio.ServicerContext) -> Any:
            try:
                return await answer(messages, context)
            except grpc.aio.AbortError as abort:
                # The context keeps this error, whose frames lead back to the context. That cycle would hold the
                # refused request until the garbage collector ran, which a few large requests do not bring about.
                abort.__context__ = None
                raise abort.with_traceback(None) from None

        async def answer(messages: AsyncIterator[Any], context: grpc.aio.ServicerContext) -> Any:
            with contextlib.ExitStack() as exits:
                async with as_status(context):
                    if is_open_ended:
                        exits.enter_context(self._counted(method))
                    request = messages if handler.request_streaming else await self._receive(handler, context)
                result = behaviour(request, context)
                if not inspect.isasyncgen(result):
                    return await result
                async with contextlib.aclosing(result):
                    async for response in result:
                        await context.write(response)

        make = (
            grpc.stream_stream_rpc_method_handler
            if handler.response_streaming
            else grpc.stream_unary_rpc_method_handler
        )
        # Without a deserializer, gRPC hands over a message's bytes.
        deserializer = handler.request_deserializer if handler.request_streaming else None
        return make(serve, deserializer, handler.response_serializer)

    @contextlib.contextmanager
    def _counted(self, method: str) -> Iterator[None]:
        if self._num_open[method] >= self._limits.open_ended_calls:
            raise RequestError(Code.RESOURCE_EXHAUSTED, f"the server has too many open calls of {method}")
        self._num_open[method] += 1
        try:
            yield
        finally:
            self._num_open[method] -= 1

    async def _receive(self, handler: grpc.RpcMethodHandler, context: grpc.aio.ServicerContext) -> Any:
        data = await self._wait_for_message(context)
        if data is grpc.aio.EOF:
            raise invalid("the call has no request message")
        if len(data) > self._max_request_bytes:
            limit = format_size(self._max_request_bytes)
            raise RequestError(Code.RESOURCE_EXHAUSTED, f"the request is larger than the limit of {limit}")
        if handler.request_deserializer is None:  # The handler parses the bytes itself.
            return data
        try:
            return handler.request_deserializer(data)
        except DecodeError as error:
            raise invalid(f"the request cannot be parsed: {error}") from None

    async def _wait_for_message(self, context: grpc.aio.ServicerContext) -> Any:
        if len(self.waits) >= self._limits.waiting_calls:
            self._displace(next(iter(self.waits)))
        seconds = self._limits.message_seconds
        wait = _Wait(asyncio.timeout(seconds), self._baseline_bytes)
        self.waits[wait] = None
        try:
            async with wait.timeout:
                return await context.read()
        except TimeoutError:
            if wait.is_displaced:
                message = "too many requests are arriving at once, and this one is among the slowest; try again"
                raise RequestError(Code.RESOURCE_EXHAUSTED, message) from None
            raise RequestError(Code.DEADLINE_EXCEEDED, f"the request did not arrive within {seconds:g} s") from None
        finally:
            self.waits.pop(wait, None)

    def _displace(self, wait: _Wait) -> None:
        del self.waits[wait]
        if not wait.timeout.expired():
            wait.is_displaced = True
            wait.timeout.reschedule(0)
