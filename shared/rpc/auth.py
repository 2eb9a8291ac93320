"""Refusing gRPC calls before they reach a handler."""

import contextlib
import hmac
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, NoReturn

import grpc

from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.rpc.channel import SECRET_HEADER

Guard = Callable[[str, Mapping[str, str]], None]
"""Takes a call's full method name and its metadata, and raises RequestError to refuse it."""

_STATUS = {status.value[0]: status for status in grpc.StatusCode}


async def abort(context: grpc.aio.ServicerContext, error: RequestError) -> NoReturn:
    error.__traceback__ = error.__context__ = None  # gRPC keeps this frame in a cycle, and those hold the prompt
    if error.retry_after is not None:
        # The second is what gRPC's own retry policies read.
        seconds = error.retry_after
        context.set_trailing_metadata((("retry-after", str(seconds)), ("grpc-retry-pushback-ms", str(1000 * seconds))))
    # A status travels in a header, and clients drop headers of more than 8 KiB.
    await context.abort(_STATUS[error.code], error.message.encode(errors="replace")[:2000].decode(errors="ignore"))
    raise AssertionError("abort() returned")


@contextlib.asynccontextmanager
async def as_status(context: grpc.aio.ServicerContext) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await abort(context, error)


def require_secret(secret: str | None) -> Guard:
    def guard(method: str, metadata: Mapping[str, str]) -> None:
        if secret and not hmac.compare_digest(metadata.get(SECRET_HEADER, "").encode(), secret.encode()):
            raise RequestError(Code.UNAUTHENTICATED, "the caller's --service-secret is missing or wrong")

    return guard


class GuardInterceptor(grpc.aio.ServerInterceptor):
    """Puts every method but the health check behind a guard, so that a new one is closed by default."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        try:
            if not details.method.startswith("/grpc.health.v1.Health/"):
                self._guard(details.method, dict(details.invocation_metadata or ()))
        except RequestError as error:
            refusal = error

            async def refuse(_: Any, context: grpc.aio.ServicerContext) -> None:
                await abort(context, refusal)

            return grpc.stream_stream_rpc_method_handler(refuse)  # on the wire, every kind of call is a stream
        return await continuation(details)
