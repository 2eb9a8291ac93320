"""Calls about stored responses, to whichever of the front door's stores has them.

A response lives in one store. Every front door ranks the stores alike for each id, writes to the first that answers,
and looks there first. If it is not there, all the others are asked, since stores come and go.
"""

import asyncio
import hashlib
import math
from collections.abc import Sequence
from time import monotonic
from typing import Any

import grpc

from kvrelay.services.tokenizer.fleet.roster import RESOLVE_SECONDS, resolve
from kvrelay.shared.errors import Code, RequestError, code_of_status
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.tasks import spawn
from kvrelay.shared.settings import split_address
from kvrelay.v1 import response_store_pb2 as pb
from kvrelay.v1.response_store_pb2_grpc import ResponseStoreServiceStub

log = Logger(__name__)

_CALL_SECONDS = 10.0
_DNS_PATIENCE_SECONDS = 0.2
# After a call has failed, writes avoid its store for this many times as long as it took. So a store that hangs delays
# few answers, and one that refuses connections, which costs nothing, is used again as soon as it is back.
_AVOIDANCE_FACTOR = 4
_REFUSALS = (Code.NOT_FOUND, Code.RESOURCE_EXHAUSTED, Code.INVALID_ARGUMENT)


class StoreLink:
    """The channel to one store. It belongs to the event loop."""

    def __init__(self, address: str, server_name: str, dialer: Dialer) -> None:
        self.address = address
        self._server_name = server_name
        self._dialer = dialer
        self._channel: grpc.aio.Channel | None = None
        self._failure_seconds = 0.0  # How long the last call took if it failed, and otherwise zero.
        self._avoided_until = 0.0

    @property
    def is_avoided(self) -> bool:
        return monotonic() < self._avoided_until

    async def call(self, method: str, request: Any) -> Any:
        """Raises the store's own refusal, or else UNAVAILABLE. It dials once more if its connection has broken."""
        began = monotonic()
        # While one call finds out whether the store still hangs, others need not.
        self._avoided_until = max(self._avoided_until, began + self._failure_seconds)
        try:
            try:
                reply = await self._attempt(method, request)
            except grpc.aio.AioRpcError as error:
                if error.code() is not grpc.StatusCode.UNAVAILABLE:
                    raise
                self.close()  # The old channel would refuse calls until its back-off is over.
                reply = await self._attempt(method, request)
        except grpc.aio.AioRpcError as error:
            if (code := code_of_status(error.code().value[0])) in _REFUSALS:
                self._failure_seconds = self._avoided_until = 0.0
                raise RequestError(code, error.details() or "") from None
            if not self._failure_seconds:
                log.warning("a store of responses failed", address=self.address, error=error.details())
            self._failure_seconds = monotonic() - began
            self._avoided_until = monotonic() + _AVOIDANCE_FACTOR * self._failure_seconds
            raise _unavailable() from None
        self._failure_seconds = self._avoided_until = 0.0
        return reply

    def close(self) -> None:
        """Calls in flight may finish. A later call dials again."""
        if channel := self._channel:
            self._channel = None
            spawn(channel.close(_CALL_SECONDS), "closing a store's channel")

    async def _attempt(self, method: str, request: Any) -> Any:
        self._channel = self._channel or self._dialer.aio_channel(self.address, self._server_name)
        call = getattr(ResponseStoreServiceStub(self._channel), method)
        return await call(request, metadata=self._dialer.metadata, timeout=_CALL_SECONDS)


class StoreLinks:
    """Owns a link to each store that --store names. It belongs to the event loop."""

    def __init__(self, names: Sequence[str], dialer: Dialer) -> None:
        """Each of `names` is HOST:PORT. A DNS name stands for all its addresses."""
        self._dialer = dialer
        self._by_name: dict[str, dict[str, StoreLink]] = {name: {} for name in names}
        self._resolved_at = -math.inf
        self._resolving: asyncio.Task[None] | None = None

    async def put(self, request: pb.PutResponseRequest, preferred: StoreLink | None) -> StoreLink:
        """Returns the store that took it. A conversation takes least room if all its responses are in one."""
        links = await self._ranked(request.name.id)
        links.sort(key=lambda link: link is not preferred)  # `preferred` goes first, and the others keep their order.
        failure = _unavailable()
        for link in links:
            if not link.is_avoided:
                try:
                    await link.call("PutResponse", request)
                except RequestError as error:
                    failure = RequestError(error.code, error.message)
                else:
                    return link
        raise failure

    async def find(self, request: pb.GetResponseRequest) -> tuple[StoreLink, pb.GetResponseResponse] | None:
        """None if every store has said that it lacks the response. Raises UNAVAILABLE if one could not say."""

        async def ask(link: StoreLink) -> tuple[StoreLink, pb.GetResponseResponse] | Code:
            try:
                return link, await link.call("GetResponse", request)
            except RequestError as error:
                return error.code

        links = await self._ranked(request.name.id)
        is_certain = self._knows_all_stores
        # A store that hangs must not keep the others from being asked.
        num_first = 1 if links and not links[0].is_avoided else 0
        for group in (links[:num_first], links[num_first:]):
            tasks = [asyncio.create_task(ask(link)) for link in group]
            try:
                for next_answer in asyncio.as_completed(tasks):
                    if not isinstance(answer := await next_answer, Code):
                        return answer
                    is_certain &= answer is Code.NOT_FOUND
            finally:
                for task in tasks:
                    task.cancel()
        if not is_certain:
            raise _unavailable()
        return None

    async def delete_everywhere(self, name: pb.ResponseName, home: StoreLink) -> None:
        """A write that timed out may have left a second copy, so the other stores are told too."""
        request = pb.DeleteResponseRequest(name=name)
        others = [link for link in await self._ranked(name.id) if link is not home and not link.is_avoided]
        await asyncio.gather(*(link.call("DeleteResponse", request) for link in others), return_exceptions=True)
        await home.call("DeleteResponse", request)

    def close(self) -> None:
        for links in self._by_name.values():
            for link in links.values():
                link.close()

    @property
    def _knows_all_stores(self) -> bool:
        """Whether every name has an address."""
        return all(self._by_name.values())

    async def _ranked(self, response_id: str) -> list[StoreLink]:
        """All the stores, in the order that rendezvous hashing gives them for this id."""
        if self._resolving is None and monotonic() > self._resolved_at + RESOLVE_SECONDS:
            self._resolving = spawn(self._resolve_all(), "resolving stores")
        if self._resolving:  # If DNS is slow, the last addresses will do, where there are any.
            await asyncio.wait([self._resolving], timeout=_DNS_PATIENCE_SECONDS if self._knows_all_stores else None)
        links = [link for links in self._by_name.values() for link in links.values()]
        return sorted(links, key=lambda link: hashlib.sha256(f"{link.address} {response_id}".encode()).digest())

    async def _resolve_all(self) -> None:
        await asyncio.gather(*map(self._resolve, self._by_name))
        self._resolved_at, self._resolving = monotonic(), None

    async def _resolve(self, name: str) -> None:
        """A name that does not resolve keeps the addresses that it had."""
        host, port = split_address(name)
        try:
            addresses = await asyncio.wait_for(resolve(host, port), _CALL_SECONDS)
        except (OSError, UnicodeError):
            return
        links = self._by_name[name]
        for address in links.keys() - addresses:
            links.pop(address).close()
        for address in set(addresses) - links.keys():
            links[address] = StoreLink(address, host, self._dialer)


def _unavailable() -> RequestError:
    return RequestError(Code.UNAVAILABLE, "a store that keeps responses cannot be reached; see the front door's log")
