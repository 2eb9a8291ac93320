"""Refusing gRPC calls: before they reach a handler, and with the status of the error that a handler raises."""

import hmac
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NoReturn

import grpc

from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.rpc.channel import SECRET_HEADER
from kvrelay.shared.runtime.logs import Logger

log = Logger(__name__)

Guard = Callable[[str, Mapping[str, str]], None]
"""Takes a call's full method name and its metadata, and raises RequestError to refuse it."""

_STATUS = {status.value[0]: status for status in grpc.StatusCode}


async def abort(context: grpc.aio.ServicerContext, error: RequestError) -> NoReturn:
    # gRPC keeps this frame in a reference cycle, and the error's traceback would keep the prompt alive with it.
    error.__traceback__ = error.__context__ = None
    if error.retry_after is not None:
        # The second is what gRPC's own retry policies read.
        seconds = error.retry_after
        context.set_trailing_metadata((("retry-after", str(seconds)), ("grpc-retry-pushback-ms", str(1000 * seconds))))
    # A status travels in a header, and clients drop headers of more than 8 KiB.
    await context.abort(_STATUS[error.code], error.message.encode(errors="replace")[:2000].decode(errors="ignore"))
    raise AssertionError("abort() returned")


class as_status:
    """Ends the call with the status of a RequestError. Any other error is logged, and its text stays in the log.

    This is a class because contextlib's frames would hold the error's traceback, which `abort` takes care to free.
    """

    def __init__(self, context: grpc.aio.ServicerContext, **log_fields: str) -> None:
        self._context = context
        self._log_fields = log_fields

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        del traceback
        if isinstance(error, RequestError):
            await abort(self._context, error)
        # One of gRPC's own errors means that the call has ended already.
        if isinstance(error, Exception) and not isinstance(error, grpc.aio.BaseError):
            log.failure("a call failed", error, **self._log_fields)
            await abort(self._context, RequestError(Code.INTERNAL, "internal error; see the service's log"))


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

            return grpc.stream_stream_rpc_method_handler(refuse)  # On the wire, every kind of call is a stream.
        return await continuation(details)
