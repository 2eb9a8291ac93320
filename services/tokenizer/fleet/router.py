"""Which decode worker gets a request, and whether a prefill worker goes first."""

import itertools
from collections.abc import Sequence
from enum import StrEnum

from kvrelay.services.tokenizer.fleet.remote_worker import RemoteWorker
from kvrelay.services.tokenizer.fleet.settings import CrossStoreHandoff, FleetSettings, Routing
from kvrelay.v1 import worker_pb2

_SHORT_PROMPT_TOKENS = 128  # A hit on a shorter prompt counts for less than a whole one.
_SLACK_REQUESTS = 4  # On an idle fleet, a whole hit is worth joining this many more requests.
_RECENT_CHOICES = 64


class RoutingDecision(StrEnum):
    """Through prefill, or the reason why not."""

    PREFILL = "prefill"
    SHORT = "short"  # It has too few uncached tokens, or none that could be reused.
    NO_WORKER = "no_worker"
    NO_STORE = "no_store"
    BACKLOG = "backlog"


class Router:
    """Chooses among the workers that it is given, by their load and by what they are thought to have cached."""

    def __init__(self, settings: FleetSettings) -> None:
        self._settings = settings
        self._turns = itertools.count()

    def choose_decode(self, workers: Sequence[RemoteWorker], keys: Sequence[bytes], page_size: int) -> RemoteWorker:
        """The worker of least cost, in units of one wholly cached prompt."""
        workers = [worker for worker in workers if not worker.is_quiet] or workers
        if self._settings.routing == Routing.ROUND_ROBIN:
            return workers[next(self._turns) % len(workers)]
        num_pages = max(len(keys), _SHORT_PROMPT_TOKENS / page_size)
        slack = _SLACK_REQUESTS + sum(worker.num_requests for worker in workers) / len(workers) / 4

        def cost(worker: RemoteWorker) -> float:
            # Without recent_share, a common system prompt would draw every chat of a quiet fleet into one pool.
            return worker.num_requests / slack + worker.recent_share - worker.index.match(keys) / num_pages

        chosen = min(workers, key=cost)
        for worker in workers:
            share = 1.0 if worker is chosen else 0.0
            worker.recent_share += (share - worker.recent_share) / _RECENT_CHOICES
        return chosen

    def choose_prefill(
        self, workers: Sequence[RemoteWorker], decode: RemoteWorker, keys: Sequence[bytes], page_size: int
    ) -> tuple[RoutingDecision, RemoteWorker | None]:
        """The worker that would be done soonest, among those whose pages `decode` can pull in time."""
        if not (workers := [worker for worker in workers if not worker.is_quiet]):
            return RoutingDecision.NO_WORKER, None
        local = [worker for worker in workers if decode.load.store_id and worker.load.store_id == decode.load.store_id]
        snapshot_pages = decode.info.snapshot_pages if decode.info else 0
        pages_moved_per_page = 1 + snapshot_pages / max(1, len(keys) - decode.index.match(keys))
        remote = [worker for worker in workers if self._crosses(worker.load, decode.load, pages_moved_per_page)]
        limit = decode.own_backlog_tokens + self._settings.max_prefill_backlog

        def tokens_to_go(worker: RemoteWorker) -> int:
            # Tokens to compute count twice: they also delay whatever comes next.
            return worker.backlog_tokens + 2 * (len(keys) - worker.index.match(keys)) * page_size

        for group in (local, remote):
            if timely := [worker for worker in group if worker.backlog_tokens <= limit]:
                return RoutingDecision.PREFILL, min(
                    timely, key=lambda worker: (tokens_to_go(worker), len(worker.index))
                )
        return (RoutingDecision.BACKLOG if local or remote else RoutingDecision.NO_STORE), None

    def _crosses(
        self, writer: worker_pb2.WorkerLoad, reader: worker_pb2.WorkerLoad, pages_moved_per_page: float
    ) -> bool:
        """Whether to hand over from one store to another, through the backend."""
        if not (writer.store_id and reader.store_id and writer.backend_id and writer.backend_id == reader.backend_id):
            return False
        if self._settings.cross_store_handoff != CrossStoreHandoff.AUTO:
            return self._settings.cross_store_handoff == CrossStoreHandoff.ALWAYS
        # Some rates are only measured once hand-offs cross, so the nearest that is known stands in.
        write = writer.backend_write_tokens_per_second or reader.backend_write_tokens_per_second
        read = reader.backend_read_tokens_per_second or write
        compute = reader.compute_tokens_per_second or writer.compute_tokens_per_second
        return bool(write and compute) and pages_moved_per_page * (1 / write + 1 / read) < 1 / compute
