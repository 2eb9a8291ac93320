"""How the front door serves an RPC: who may call it, how its request is parsed, and what becomes of its errors."""

import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from kvrelay.services.tokenizer.api.grpc.encoding import count_fields, malformed
from kvrelay.services.tokenizer.auth import Access, Audience
from kvrelay.services.tokenizer.ignored import HEADER, Ignored, Reason
from kvrelay.services.tokenizer.job import Caller
from kvrelay.services.tokenizer.requests.pipeline import checked_request_id
from kvrelay.services.tokenizer.steps import Steps, run_step, run_steps
from kvrelay.shared.errors import invalid
from kvrelay.shared.rpc.auth import as_status
from kvrelay.shared.rpc.server import Server

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Awaitable[Any]])

Reply = Message | bytes
"""A message, or one that is already encoded."""

_MAX_UNCOUNTED_BYTES = 16 << 10  # So few bytes cannot hold enough fields to matter.
_BYTES_PER_SIZE = 4  # Parsing or copying this many bytes of a request is a step of size 1. See steps.py.

_audiences: dict[Callable[..., Any], Audience] = {}


class Call:
    """One call in progress, as a servicer's method sees it."""

    def __init__(self, context: grpc.aio.ServicerContext, access: Access, num_bytes: int, unknown: list[str]) -> None:
        """`unknown` names the request's fields that this release does not know."""
        self.size = num_bytes // _BYTES_PER_SIZE  # This is the size of a step that reads the whole request.
        self._context = context
        self._access = access
        self._ignored = Ignored()
        for name in unknown:
            self._ignored.add(Reason.UNKNOWN, name)
        self._metadata = dict(context.invocation_metadata() or ())

    def request_id(self, given: str = "") -> str:
        """The id in the request, or else the one in the metadata, or else a new one."""
        return checked_request_id(given or self._metadata.get("x-request-id"))

    def caller(self, request_id: str) -> Caller:
        tenant = self._access.tenant(self._metadata.get("authorization"))
        return Caller(tenant, self.request_id(request_id), self._metadata.get("traceparent", ""), self._ignored)

    async def convert(self, read_request: Callable[[], T]) -> T:
        """Runs code that copies from the request, off the event loop if the request is large."""
        return await run_step(self.size, read_request)

    async def announce(self, caller: Caller) -> None:
        """Sends the initial metadata: the request's id, and what the request is served without."""
        metadata = [("x-request-id", caller.request_id)]
        if names := caller.ignored.header():
            metadata.append((HEADER, names))
        try:
            await self._context.send_initial_metadata(metadata)
        except grpc.aio.BaseError as error:
            raise ConnectionError from error

    async def write(self, reply: Reply) -> None:
        try:
            await self._context.write(reply)
        except grpc.aio.BaseError as error:  # The call has ended, and its cancellation has not reached us yet.
            raise ConnectionError from error


def rpc(audience: Audience) -> Callable[[Method], Method]:
    """Declares who may call a servicer's method, which takes the request and a Call."""

    def declare(method: Method) -> Method:
        _audiences[method] = audience
        return method

    return declare


def add_servicer(
    server: Server, access: Access, service: ServiceDescriptor, servicer: object, *, strict_fields: bool = False
) -> None:
    """Serves every RPC of the service. Raises TypeError if one has no method that is declared with `rpc`."""
    handlers = {}
    for method in service.methods:
        audience = _audiences.get(getattr(type(servicer), method.name, object))
        if audience is None:
            raise TypeError(f"{method.full_name} does not declare who may call it")
        access.declare_rpc(f"/{service.full_name}/{method.name}", audience)
        handlers[method.name] = _handler(method, getattr(servicer, method.name), access, strict_fields)

    def add_to_server(_: object, grpc_server: grpc.aio.Server) -> None:
        grpc_server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])

    server.add_service(service.name, add_to_server, servicer)


def _handler(
    method: MethodDescriptor, serve: Callable[[Any, Call], Awaitable[Reply | None]], access: Access, strict_fields: bool
) -> grpc.RpcMethodHandler:
    """The handler takes bytes, because gRPC would parse a request on the event loop, whatever it held."""
    parse = functools.partial(_parse, GetMessageClass(method.input_type))

    async def handle(data: bytes, context: grpc.aio.ServicerContext) -> Reply | None:
        async with as_status(context, method=method.name):
            with contextlib.suppress(ConnectionError):  # The client has left.
                request, unknown = await run_steps(parse(data))
                if unknown and strict_fields:
                    raise invalid(f"the field {unknown[0]} is not supported, and --strict-fields is on")
                return await serve(request, Call(context, access, len(data), unknown))
        return None

    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(handle, response_serializer=_encode)
    return grpc.unary_unary_rpc_method_handler(handle, response_serializer=_encode)


def _parse(kind: type[Any], data: bytes) -> Steps[tuple[Message, list[str]]]:
    """The request, and the names of the fields in it that this release does not know."""
    if len(data) <= _MAX_UNCOUNTED_BYTES:
        request = _decode(kind, data)
        request.DiscardUnknownFields()
        if request.ByteSize() == len(data):  # Nothing was discarded.
            return request, []
    unknown = yield from count_fields(data, kind.DESCRIPTOR)
    yield len(data) // _BYTES_PER_SIZE
    return _decode(kind, data), unknown


def _decode(kind: type[Any], data: bytes) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise malformed() from None


def _encode(reply: Reply | None) -> bytes:
    """A call whose client has left returns None."""
    return reply.SerializeToString() if isinstance(reply, Message) else reply or b""
