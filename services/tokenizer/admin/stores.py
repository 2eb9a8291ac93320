"""Calls to every cache store behind --store, which may be a DNS name with a store on each host."""

import asyncio
from typing import Any

import grpc
from google.protobuf.message import Message

from kvrelay.services.tokenizer.fleet.roster import resolve
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.v1.cache_store_pb2_grpc import CacheStoreServiceStub


class Stores:
    def __init__(self, name: str, dialer: Dialer) -> None:
        self._name = name
        self._dialer = dialer

    @property
    def is_absent(self) -> bool:
        return self._name == "none"

    async def ask(self, method: str, request: Message, seconds: float) -> dict[str, Any]:
        """Each store's reply, or its failure as a RequestError, by address."""
        if self.is_absent:
            return {}
        host, _, port = self._name.rpartition(":")
        host = host.strip("[]")
        try:
            addresses = await asyncio.wait_for(resolve(host, port), seconds)
        except (OSError, UnicodeError):
            return {self._name: RequestError(Code.UNAVAILABLE, "its name does not resolve")}

        async def ask_one(address: str) -> Any:
            async with self._dialer.aio_channel(address, host) as channel:
                call = getattr(CacheStoreServiceStub(channel), method)
                try:
                    return await call(request, metadata=self._dialer.metadata, timeout=seconds)
                except grpc.aio.AioRpcError as error:
                    return RequestError(Code.UNAVAILABLE, error.details() or error.code().name)

        return dict(zip(addresses, await asyncio.gather(*map(ask_one, addresses)), strict=True))

    async def command(self, method: str, request: Message, seconds: float) -> list[Any]:
        """Every store's reply. If one fails, the others have still carried it out."""
        replies = []
        for address, reply in (await self.ask(method, request, seconds)).items():
            if isinstance(reply, RequestError):
                raise RequestError(reply.code, f"the store at {address} failed: {reply.message}")
            replies.append(reply)
        return replies
