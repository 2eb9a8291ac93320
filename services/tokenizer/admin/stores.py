"""Finds every cache store of the fleet, and makes admin calls to them.

The front door dials the stores that its --store names. Any other store is reached through a worker that uses it,
because the worker's name for it, such as 127.0.0.1:50054, may mean something else on the front door's host.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from google.protobuf.message import Message

from kvrelay.services.tokenizer.fleet import Fleet, RemoteWorker, State
from kvrelay.services.tokenizer.fleet.roster import resolve
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.settings import split_address
from kvrelay.shared.store_client.admin import AdminMethod, call_store
from kvrelay.v1 import worker_pb2
from kvrelay.v1.cache_store_pb2 import GetStoreStatsResponse

# The states in which a worker answers calls.
_ANSWERING = (State.LOADING, State.READY, State.DRAINING, State.REFUSED)

StoreCall = Callable[[AdminMethod, bytes, float], Awaitable[bytes]]


@dataclass(frozen=True)
class FoundStore:
    """A store that has answered."""

    address: str
    via: str  # The worker that relays calls to it. It is empty if the front door dials the store itself.
    stats: GetStoreStatsResponse
    call: StoreCall


@dataclass(frozen=True)
class MissingStore:
    address: str
    via: str
    error: str

    def as_error(self) -> RequestError:
        user = f", which the worker at {self.via} uses," if self.via else ""
        return RequestError(Code.UNAVAILABLE, f"the store at {self.address}{user} failed: {self.error}")


@dataclass
class Survey:
    """The fleet's stores at one moment. A store that has several names or users is listed once."""

    found: dict[str, FoundStore] = field(default_factory=dict)  # The keys are store ids.
    missing: list[MissingStore] = field(default_factory=list)
    skipped_workers: list[str] = field(default_factory=list)  # They are down, and no one else leads to their store.

    async def command(
        self, method: AdminMethod, request: Message, seconds: float, *, in_turn: bool = False
    ) -> list[bytes]:
        """Every store's serialized reply. If one is missing or fails, this raises once the others have obeyed.

        With `in_turn`, stores that may share a backend are called one after the other.
        """
        failures = list(self.missing)
        replies = []
        lines = defaultdict(list)
        for store_id, store in self.found.items():
            lines[store.stats.backend_url if in_turn else store_id].append(store)

        async def send(line: list[FoundStore]) -> None:
            for store in line:
                try:
                    replies.append(await store.call(method, request.SerializeToString(), seconds))
                except RequestError as error:
                    failures.append(MissingStore(store.address, store.via, error.message))

        await asyncio.gather(*map(send, lines.values()))
        if failures:
            raise failures[0].as_error()
        return replies


class Stores:
    """Knows where to look for stores. It keeps no connection, and looks afresh for each admin call."""

    def __init__(self, names: tuple[str, ...], dialer: Dialer, fleet: Fleet) -> None:
        """Each of `names` is HOST:PORT or `none`. A DNS name stands for all its addresses."""
        self._names = [name for name in dict.fromkeys(names) if name != "none"]
        self._dialer = dialer
        self._fleet = fleet

    @property
    def is_absent(self) -> bool:
        return not self._names and not self._users()

    async def survey(self, seconds: float) -> Survey:
        """Asks each store for its statistics, and waits up to `seconds` for each answer."""
        survey = Survey()
        for results in await asyncio.gather(*(self._probe_name(name, seconds) for name in self._names)):
            for result in results:
                if isinstance(result, FoundStore):
                    survey.found.setdefault(result.stats.store_id, result)
                else:
                    survey.missing.append(result)
        await self._add_workers_stores(survey, seconds)
        return survey

    async def _add_workers_stores(self, survey: Survey, seconds: float) -> None:
        workers = [worker for worker in self._users() if worker.load.store_id not in survey.found]
        answering = [worker for worker in workers if worker.state in _ANSWERING]
        results = await asyncio.gather(*(_probe_through(worker, seconds) for worker in answering))
        for result in results:
            if isinstance(result, FoundStore):
                survey.found.setdefault(result.stats.store_id, result)
        # A named store that is down is not reported again for each worker that has the same name for it.
        reported = {*self._names, *(store.address for store in survey.missing)} if survey.missing else set()
        outcomes = dict(zip(answering, results, strict=True))
        for worker in workers:
            if worker.load.store_id in survey.found:
                continue
            outcome = outcomes.get(worker)
            if outcome is None:
                survey.skipped_workers.append(worker.address)
            elif isinstance(outcome, MissingStore):
                if outcome.address not in reported:
                    survey.missing.append(outcome)
            elif worker.load.store_id:
                error = "the name leads to another store than the one that the worker is attached to"
                survey.missing.append(MissingStore(outcome.address, outcome.via, error))

    def _users(self) -> list[RemoteWorker]:
        """The workers that have a store. One that was started for another model is not of this fleet."""
        return [worker for worker in self._fleet.workers() if worker.load.store_address and not worker.is_misfit]

    async def _probe_name(self, name: str, seconds: float) -> list[FoundStore | MissingStore]:
        host, port = split_address(name)
        try:
            addresses = await asyncio.wait_for(resolve(host, port), seconds)
        except (OSError, UnicodeError):
            return [MissingStore(name, "", "its name does not resolve")]
        probes = [
            _probe(address, "", partial(call_store, self._dialer, address, server_name=host), seconds)
            for address in addresses
        ]
        return await asyncio.gather(*probes)


async def _probe_through(worker: RemoteWorker, seconds: float) -> FoundStore | MissingStore:
    async def relay(method: AdminMethod, request: bytes, seconds: float) -> bytes:
        message = worker_pb2.RelayToStoreRequest(method=method, request=request, seconds=seconds)
        async with worker.calling():
            return (await worker.stub.RelayToStore(message, metadata=worker.metadata)).response

    return await _probe(worker.load.store_address, worker.address, relay, seconds)


async def _probe(address: str, via: str, call: StoreCall, seconds: float) -> FoundStore | MissingStore:
    try:
        stats = GetStoreStatsResponse.FromString(await call(AdminMethod.STATS, b"", seconds))
    except RequestError as error:
        return MissingStore(address, via, error.message)
    return FoundStore(address, via, stats, call)
