"""Puts sequences on workers: a stream to each decode worker, and a prefill call for each prompt that needs one."""

from kvrelay.services.tokenizer.fleet.admission import Ticket
from kvrelay.services.tokenizer.fleet.decode_stream import DecodeStream
from kvrelay.services.tokenizer.fleet.identity import Identity
from kvrelay.services.tokenizer.fleet.metrics import FleetMetrics
from kvrelay.services.tokenizer.fleet.prefill_call import PrefillCall, PrefillResult
from kvrelay.services.tokenizer.fleet.quarantine import Quarantine
from kvrelay.services.tokenizer.fleet.remote_worker import RemoteWorker
from kvrelay.services.tokenizer.fleet.roster import Roster
from kvrelay.services.tokenizer.fleet.router import Router, RoutingDecision
from kvrelay.services.tokenizer.fleet.settings import FleetSettings
from kvrelay.services.tokenizer.fleet.waiting_room import WaitingRoom
from kvrelay.shared.cache.history import KeyHistory
from kvrelay.shared.cache.keys import reusable_pages
from kvrelay.shared.request import Request
from kvrelay.shared.role import Role


class Dispatcher:
    """Owns what all sequences share on their way to the workers. It lives on the front door's event loop."""

    def __init__(self, settings: FleetSettings, roster: Roster, metrics: FleetMetrics) -> None:
        self.settings = settings
        self.roster = roster
        self.metrics = metrics
        self.router = Router(settings)
        self.waiting_room = WaitingRoom(roster)
        self.quarantine = Quarantine()
        self.history = KeyHistory()  # The pages that any worker has computed for this front door.
        self.prefill_calls: set[PrefillCall] = set()
        # The call that is computing each page that an index lists already, but that does not exist yet.
        self._pending_pages: dict[bytes, PrefillCall] = {}
        self._streams: set[DecodeStream] = set()

    def stream_to(self, worker: RemoteWorker) -> DecodeStream:
        for stream in self._streams:
            if stream.worker is worker and stream.is_open:
                return stream
        stream = DecodeStream(worker)
        self._streams.add(stream)
        stream.task.add_done_callback(lambda _: self._streams.discard(stream))
        return stream

    def make_room(self, worker: RemoteWorker, ticket: Ticket, priority: int, count: int = 1) -> bool:
        """Displaces up to `count` sequences that hold room on `worker` that is due to the job. Returns if any did."""
        wanted = worker.occupancy.size_of(ticket) + count
        num_displaced = 0
        while num_displaced < count and (occupant := worker.occupancy.find_surplus(ticket, priority, wanted)):
            occupant.displace()
            num_displaced += 1
        if num_displaced:
            self.stream_to(worker).end_message()
        return num_displaced > 0

    def start_prefill(
        self, request: Request, keys: list[bytes], decode: RemoteWorker, identity: Identity
    ) -> PrefillCall | None:
        """The call that `request` should wait for on `decode`, or None if `decode` should compute the prompt."""
        page_size, num_tokens = identity.page_size, len(request.prompt.token_ids)
        keys = keys[: reusable_pages(num_tokens, page_size)]
        listed = keys[: decode.index.match(keys)]
        cached = next((count for count, key in enumerate(listed) if key in self._pending_pages), len(listed))
        is_long = cached < len(keys) and num_tokens - cached * page_size >= self.settings.prefill_threshold
        can_reuse = request.sampling.prompt_logprobs is None and decode.info and decode.info.prefix_cache
        decision, worker = RoutingDecision.SHORT, None
        if is_long and can_reuse:
            decision, worker = self.router.choose_prefill(self._prefill_workers(num_tokens), decode, keys, page_size)
        self.metrics.routes[decision].inc()
        if worker is None:
            return None
        durable = worker.load.store_id != decode.load.store_id
        running = self._pending_pages.get(keys[-1])
        if running and (running.worker, len(running.keys), running.durable) == (worker, len(keys), durable):
            return running
        call = PrefillCall(worker, request, keys, page_size, durable=durable, on_end=self._forget)
        self.prefill_calls.add(call)
        for key in keys[cached:]:
            self._pending_pages.setdefault(key, call)
        return call

    def close(self) -> None:
        for stream in self._streams:
            stream.task.cancel()

    def _prefill_workers(self, num_tokens: int) -> list[RemoteWorker]:
        workers = self.roster.usable(Role.PREFILL)
        return [worker for worker in workers if worker.fits(num_tokens) and not self.quarantine.is_reserved(worker)]

    def _forget(self, call: PrefillCall, result: PrefillResult) -> None:
        self.prefill_calls.remove(call)
        self.metrics.handoffs[result].inc()
        for key in call.keys:
            if self._pending_pages.get(key) is call:
                del self._pending_pages[key]
