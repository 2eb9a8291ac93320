"""The gRPC edge of stored responses. response_store.proto describes each method."""

import asyncio
import itertools
from collections.abc import Iterator

from grpc.aio import ServicerContext
from prometheus_client import Counter

from kvrelay.services.cache_store.responses.shelf import Content, Shelf
from kvrelay.services.cache_store.settings import ResponseSettings
from kvrelay.shared.errors import invalid
from kvrelay.shared.rpc.auth import as_status
from kvrelay.shared.rpc.server import Server
from kvrelay.shared.runtime.metrics import gauge
from kvrelay.v1 import response_store_pb2 as pb
from kvrelay.v1.response_store_pb2_grpc import ResponseStoreServiceServicer, add_ResponseStoreServiceServicer_to_server

MAX_STRINGS = 1 << 18  # This is for one call, since the event loop does work for each.
_MAX_NAME_CHARS = 256
_EVENT_BYTES_PER_REPLY = 1 << 20
_EXPIRY_SECONDS = 1.0


class ResponseServicer(ResponseStoreServiceServicer):
    """Owns the shelf, on the event loop."""

    def __init__(self, server: Server, settings: ResponseSettings) -> None:
        """Adds itself and its metrics to the server."""
        registry = server.registry
        help = "Stored responses that were dropped for room before their time."
        evictions = Counter("kvrelay_store_response_evictions", help, registry=registry)
        self._shelf = shelf = Shelf(settings.response_bytes, settings.response_seconds, evictions.inc)
        gauge(registry, "kvrelay_store_responses", "Stored responses.", lambda: len(shelf))
        gauge(registry, "kvrelay_store_response_bytes", "Memory that stored responses take.", lambda: shelf.used_bytes)
        server.add_service("ResponseStoreService", add_ResponseStoreServiceServicer_to_server, self)

    async def keep_expiring(self) -> None:
        while True:
            await asyncio.sleep(_EXPIRY_SECONDS)
            self._shelf.expire()

    async def PutResponse(self, request: pb.PutResponseRequest, context: ServicerContext) -> pb.PutResponseResponse:
        async with as_status(context):
            self._shelf.put(*_name(request.name), request.status, _content(request.content), request.lease_seconds)
        return pb.PutResponseResponse()

    async def UpdateResponse(
        self, request: pb.UpdateResponseRequest, context: ServicerContext
    ) -> pb.UpdateResponseResponse:
        async with as_status(context):
            status = self._shelf.update(
                *_name(request.name),
                request.status,
                _content(request.content),
                first_event=request.first_event,
                lease_seconds=request.lease_seconds,
            )
        return pb.UpdateResponseResponse(status=status)

    async def GetResponse(self, request: pb.GetResponseRequest, context: ServicerContext) -> pb.GetResponseResponse:
        async with as_status(context):
            response = self._shelf.get(*_name(request.name))
        content = response.content
        reply = pb.GetResponseResponse(
            status=response.status, is_background=response.is_background, num_events=len(content.events)
        )
        if request.with_fields:
            reply.content.settings, reply.content.outcome = content.settings, content.outcome
        if request.with_input:
            reply.content.input.extend(content.input)
        if request.with_output:
            reply.content.output.extend(content.output)
        if request.HasField("first_event"):
            reply.content.events.extend(_some_events(content.events, request.first_event))
        return reply

    async def CancelResponse(
        self, request: pb.CancelResponseRequest, context: ServicerContext
    ) -> pb.CancelResponseResponse:
        async with as_status(context):
            self._shelf.cancel(*_name(request.name))
        return pb.CancelResponseResponse()

    async def DeleteResponse(
        self, request: pb.DeleteResponseRequest, context: ServicerContext
    ) -> pb.DeleteResponseResponse:
        async with as_status(context):
            self._shelf.delete(*_name(request.name))
        return pb.DeleteResponseResponse()


def _name(name: pb.ResponseName) -> tuple[str, str]:
    if not name.id or max(len(name.tenant), len(name.id)) > _MAX_NAME_CHARS:
        raise invalid(f"a response needs an id, and that and its tenant may have {_MAX_NAME_CHARS} characters each")
    return name.tenant, name.id


def _content(given: pb.ResponseContent) -> Content:
    if len(given.input) + len(given.output) + len(given.events) > MAX_STRINGS:
        raise invalid(f"a call may have at most {MAX_STRINGS} items and events")
    return Content(given.settings, given.outcome, list(given.input), list(given.output), list(given.events))


def _some_events(events: list[bytes], first: int) -> Iterator[bytes]:
    num_bytes = 0
    for event in itertools.islice(events, first, None):
        yield event
        num_bytes += len(event)
        if num_bytes >= _EVENT_BYTES_PER_REPLY:
            return
