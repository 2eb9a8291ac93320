"""How large should the cache be? Feeds the workers' uses of pages to the predictor, and exports what it says."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable
from functools import partial
from weakref import WeakKeyDictionary

import grpc
from prometheus_client import CollectorRegistry

from kvrelay.services.tokenizer.admin.reuse import ROOM_FACTORS, HitRatePredictor
from kvrelay.services.tokenizer.admin.stores import Stores, Survey
from kvrelay.services.tokenizer.fleet import Fleet, RemoteWorker, State
from kvrelay.shared.runtime.metrics import labelled_gauge
from kvrelay.shared.runtime.tasks import spawn
from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1.worker_pb2 import PageUse, ReadPageUsesRequest

_ROOMS = {f"{factor:g}x": factor for factor in ROOM_FACTORS} | {"unlimited": math.inf}
_POLL_SECONDS = 1.0
_CALL_SECONDS = 2.0
_SURVEY_INTERVAL_SECONDS = 30.0


class Sizing:
    """Owns the predictor, and the place that it has reached in each worker's journal. It lives on the event loop."""

    def __init__(self, fleet: Fleet, stores: Stores, registry: CollectorRegistry) -> None:
        self._fleet = fleet
        self._stores = stores
        self._predictor = HitRatePredictor()
        self._next_reads: WeakKeyDictionary[RemoteWorker, ReadPageUsesRequest] = WeakKeyDictionary()
        self._surveyed_at = -math.inf
        self._surveying = asyncio.Lock()
        self._observing = asyncio.Lock()
        labelled_gauge(
            registry,
            "kvrelay_predicted_hit_ratio",
            "The share of prompt tokens that the memory tier would have held with this much room.",
            "room",
            {room: partial(self._predictor.hit_ratio, factor) for room, factor in _ROOMS.items()},
        )

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            workers = [worker for worker in self._fleet.workers() if worker.state in (State.READY, State.DRAINING)]
            # Closing a worker's channel cancels the calls on it, which must not cancel this loop.
            if reads := [spawn(self._read_uses(worker), "reader of page uses") for worker in workers]:
                await asyncio.wait(reads)

    def note_room(self, survey: Survey) -> None:
        """A store that does not answer is expected back, so it does not make the room smaller."""
        self._surveyed_at = time.monotonic()
        room_bytes = sum(store.stats.memory.capacity_bytes for store in survey.found.values())
        if survey.missing or survey.skipped_workers:
            room_bytes = max(room_bytes, self._predictor.room_bytes)
        self._predictor.set_room(room_bytes)

    async def report(self) -> pb.CacheSizing:
        async with self._observing:
            return self._predictions()

    def _predictions(self) -> pb.CacheSizing:
        predictor = self._predictor
        sizing = pb.CacheSizing(prompt_tokens=predictor.prompt_tokens)
        for room, factor in _ROOMS.items():
            if factor == math.inf:
                sizing.predictions.add(room=room, hit_ratio=predictor.hit_ratio(factor))
            elif capacity_bytes := int(factor * predictor.room_bytes):
                sizing.predictions.add(room=room, capacity_bytes=capacity_bytes, hit_ratio=predictor.hit_ratio(factor))
        return sizing

    async def _read_uses(self, worker: RemoteWorker) -> None:
        """A call that fails is made again in the next round. The heartbeats judge the worker's health."""
        with contextlib.suppress(grpc.aio.AioRpcError, grpc.aio.UsageError):
            while True:
                request = self._next_reads.get(worker, ReadPageUsesRequest())
                reply = await worker.stub.ReadPageUses(request, metadata=worker.metadata, timeout=_CALL_SECONDS)
                self._next_reads[worker] = ReadPageUsesRequest(cursor=reply.cursor)
                if reply.uses:
                    await self._refresh_room()
                    async with self._observing:
                        await asyncio.to_thread(self._observe, reply.uses)
                if not reply.has_more:
                    return

    async def _refresh_room(self) -> None:
        """This comes before uses are observed, since the predictor chooses its samples by the room."""
        async with self._surveying:
            if time.monotonic() > self._surveyed_at + _SURVEY_INTERVAL_SECONDS:
                self.note_room(await self._stores.survey(_CALL_SECONDS))

    def _observe(self, uses: Iterable[PageUse]) -> None:
        """Runs on a thread, since thinning out the samples takes tens of milliseconds."""
        for use in uses:
            self._predictor.observe(use)
