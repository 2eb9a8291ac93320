"""Admin calls to a store, which a front door makes itself or has a worker make for it."""

from enum import StrEnum

import grpc

from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.rpc.channel import Dialer


class AdminMethod(StrEnum):
    """The methods of CacheStoreService that admin calls use. Each can safely be repeated."""

    STATS = "GetStoreStats"
    FLUSH = "FlushTier"
    PIN = "PinPages"
    CHANGES = "ReadArenaChanges"


async def call_store(
    dialer: Dialer, address: str, method: AdminMethod, request: bytes, seconds: float, server_name: str | None = None
) -> bytes:
    """Sends a serialized request and returns the serialized reply, or raises RequestError.

    Each call dials afresh, and dials once more if its connection breaks or goes silent.
    """

    async def attempt() -> bytes:
        async with dialer.aio_channel(address, server_name) as channel:
            call = channel.unary_unary(f"/kvrelay.v1.CacheStoreService/{method}")
            return await call(request, metadata=dialer.metadata, timeout=seconds)

    try:
        try:
            return await attempt()
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.UNAVAILABLE:
                raise
            return await attempt()
    except grpc.aio.AioRpcError as error:
        raise RequestError(Code.UNAVAILABLE, error.details() or error.code().name) from None
