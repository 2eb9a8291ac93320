"""All that the rest of the front door asks of the workers."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from prometheus_client import CollectorRegistry

from kvrelay.services.tokenizer.fleet.dispatcher import Dispatcher
from kvrelay.services.tokenizer.fleet.generation import Generation
from kvrelay.services.tokenizer.fleet.metrics import FleetMetrics
from kvrelay.services.tokenizer.fleet.remote_worker import TICK_SECONDS, RemoteWorker, State, WorkerLost
from kvrelay.services.tokenizer.fleet.roster import Identity, Roster
from kvrelay.services.tokenizer.fleet.settings import FleetSettings
from kvrelay.services.tokenizer.fleet.supervisor import Supervisor
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.models.kind import ModelKind
from kvrelay.shared.request import Owner, Pooling, Prompt, Request
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.rpc.wire import owner_to_wire, prompt_to_wire
from kvrelay.shared.runtime.tasks import spawn
from kvrelay.v1 import worker_pb2

T = TypeVar("T")

_NO_OWNER = Owner()


@dataclass(frozen=True)
class WarmResult:
    stored_tokens: int
    cached_tokens: int
    keys: list[bytes]  # of the stored pages


class Fleet:
    def __init__(
        self, settings: FleetSettings, dialer: Dialer, registry: CollectorRegistry, *, kind: ModelKind
    ) -> None:
        self._settings = settings
        self._roster = Roster(settings, dialer, kind)
        self._flights: dict[Supervisor, None] = {}  # oldest first
        self._num_side_prompts = 0  # being embedded or warmed
        self.queues = {
            "decode": lambda: len(self._queued("decode")),
            "no_worker": lambda: len(self._queued("no_worker")),
            "paused": lambda: len(self._queued("paused")),
            "prefill": lambda: len(self._dispatcher.handoffs),
        }
        self._dispatcher: Dispatcher = Dispatcher(
            settings, self._roster, FleetMetrics(registry, self._roster, self.queues)
        )
        self._ticker: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns at once: workers may come up in any order."""
        self._roster.start()
        self._ticker = spawn(self._tick_forever(), "fleet ticker")

    async def close(self) -> None:
        if self._ticker:
            self._ticker.cancel()
        for flight in list(self._flights):
            flight.fail(RequestError(Code.UNAVAILABLE, "the server is shutting down"))
        self._dispatcher.close()
        await self._roster.close()

    @property
    def ready(self) -> bool:
        return self._roster.is_settled and bool(self._roster.usable("decode"))

    @property
    def max_sequence_tokens(self) -> int | None:
        """What every decode worker can hold, so that any of them can take over a stream."""
        return self._roster.max_sequence_tokens

    def workers(self) -> list[RemoteWorker]:
        return self._roster.workers()

    def submit(self, requests: list[Request]) -> list[Generation]:
        """Starts all of them, or raises RequestError and starts none."""
        identity = self._admit(len(requests))
        generations = []
        for prompt, choices in itertools.groupby(requests, key=lambda request: request.prompt):
            keys = identity.page_keys(prompt)
            for request in choices:
                flight = Supervisor(request, self._dispatcher, self._flights.pop)
                self._flights[flight] = None
                flight.place(keys)
                generations.append(flight.generation)
        return generations

    async def embed(
        self, request_id: str, prompts: list[Prompt], pooling: Pooling, owner: Owner = _NO_OWNER
    ) -> list[bytes]:
        """Each prompt's pooled state, as float32 and not normalized."""
        request = worker_pb2.PoolRequest(
            request_id=request_id,
            prompts=map(prompt_to_wire, prompts),
            mean=pooling is Pooling.MEAN,
            owner=owner_to_wire(owner),
        )

        async def pool(worker: RemoteWorker) -> list[bytes]:
            return list((await worker.stub.Pool(request, metadata=worker.metadata)).vectors)

        return await self._call_any(prompts, pool)

    async def warm(self, request_id: str, prompt: Prompt, owner: Owner = _NO_OWNER) -> WarmResult:
        """Puts all the prompt's full pages in the store; with several stores, in their backend."""
        durable = len({worker.load.store_id for worker in self.workers() if worker.is_usable} - {""}) > 1
        request = worker_pb2.PrefillRequest(
            request_id=request_id,
            prompt=prompt_to_wire(prompt),
            whole=True,
            durable=durable,
            owner=owner_to_wire(owner),
        )

        async def prefill(worker: RemoteWorker) -> WarmResult:
            assert worker.info
            identity, last = Identity.of(worker.info), worker_pb2.PrefillResponse()
            async for progress in worker.stub.Prefill(request, metadata=worker.metadata):
                last = progress
            keys = identity.page_keys(prompt)[: last.stored_tokens // identity.page_size]
            return WarmResult(last.stored_tokens, last.cached_tokens, keys)

        return await self._call_any([prompt], prefill)

    def _admit(self, count: int) -> Identity:
        """While the last decode worker restarts, new requests are taken too, and wait with the others."""
        roster, limit = self._roster, self._settings.max_requests
        if not roster.identity or (not roster.usable("decode") and roster.outage_seconds >= roster.patience_seconds):
            raise RequestError(Code.UNAVAILABLE, roster.explain_outage())
        if len(self._flights) + self._num_side_prompts + count > limit:
            raise RequestError(Code.RESOURCE_EXHAUSTED, f"the server is full: at most {limit} sequences are in flight")
        return roster.identity

    async def _call_any(self, prompts: list[Prompt], call: Callable[[RemoteWorker], Awaitable[T]]) -> T:
        """Runs an idempotent call on the least busy prefill worker, or else decode worker, with failover."""
        self._admit(len(prompts))
        self._num_side_prompts += len(prompts)
        lengths = [len(prompt.token_ids) for prompt in prompts]
        refusals: dict[RemoteWorker, RequestError] = {}
        losses, waited_seconds = 0, 0.0
        try:
            while True:
                if worker := self._least_busy(max(lengths, default=0), refusals):
                    try:
                        with worker.owing(sum(lengths)):
                            async with worker.calling():
                                return await call(worker)
                    except RequestError as error:
                        losses += isinstance(error, WorkerLost) and worker.state is not State.DRAINING
                        is_passing = error.code in (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED)
                        if not is_passing or losses > self._settings.max_retries:
                            raise
                        refusals[worker] = error
                    continue
                for refusal in refusals.values():
                    if refusal.code is Code.RESOURCE_EXHAUSTED:
                        raise refusal
                if waited_seconds >= self._roster.patience_seconds:
                    raise RequestError(Code.UNAVAILABLE, self._roster.explain_outage())
                refusals.clear()
                await asyncio.sleep(TICK_SECONDS)
                waited_seconds += TICK_SECONDS
        finally:
            self._num_side_prompts -= len(prompts)

    def _least_busy(self, num_tokens: int, avoid: dict[RemoteWorker, RequestError]) -> RemoteWorker | None:
        def unfitness(worker: RemoteWorker) -> tuple[bool, bool, bool, int, int]:
            is_decode = worker.role == "decode"
            return not worker.fits(num_tokens), worker.is_quiet, is_decode, worker.backlog_tokens, worker.num_requests

        workers = [worker for worker in self.workers() if worker.is_usable and worker not in avoid]
        return min(workers, key=unfitness, default=None)

    def _queued(self, queue: str) -> list[Supervisor]:
        return [flight for flight in self._flights if flight.queue == queue]

    async def _tick_forever(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            await self._roster.tick()
            for flight in self._queued("no_worker"):
                flight.tick()
