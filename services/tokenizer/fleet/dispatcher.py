"""Puts sequences on workers: a stream to each decode worker, and a prefill call for each prompt that needs one."""

from kvrelay.services.tokenizer.fleet.decode_stream import DecodeStream
from kvrelay.services.tokenizer.fleet.metrics import FleetMetrics
from kvrelay.services.tokenizer.fleet.prefill_call import PrefillCall
from kvrelay.services.tokenizer.fleet.remote_worker import RemoteWorker
from kvrelay.services.tokenizer.fleet.roster import Identity, Roster
from kvrelay.services.tokenizer.fleet.router import Router, RoutingDecision
from kvrelay.services.tokenizer.fleet.settings import FleetSettings
from kvrelay.shared.cache.keys import reusable_pages
from kvrelay.shared.request import Request


class Dispatcher:
    def __init__(self, settings: FleetSettings, roster: Roster, metrics: FleetMetrics) -> None:
        self.settings = settings
        self.roster = roster
        self.metrics = metrics
        self.router = Router(settings)
        self.handoffs: set[PrefillCall] = set()
        self._makers: dict[bytes, PrefillCall] = {}  # of pages that an index lists already, but that do not exist yet
        self._links: set[DecodeStream] = set()

    def link_to(self, worker: RemoteWorker) -> DecodeStream:
        for link in self._links:
            if link.worker is worker and link.is_open:
                return link
        link = DecodeStream(worker)
        self._links.add(link)
        link.task.add_done_callback(lambda _: self._links.discard(link))
        return link

    def start_prefill(
        self, request: Request, keys: list[bytes], decode: RemoteWorker, identity: Identity
    ) -> PrefillCall | None:
        """The hand-off that `request` should wait for on `decode`, or None if `decode` should compute it."""
        page_size, num_tokens = identity.page_size, len(request.prompt.token_ids)
        keys = keys[: reusable_pages(num_tokens, page_size)]
        listed = keys[: decode.index.match(keys)]
        cached = next((count for count, key in enumerate(listed) if key in self._makers), len(listed))
        is_long = cached < len(keys) and num_tokens - cached * page_size >= self.settings.prefill_threshold
        route, worker = RoutingDecision.SHORT, None
        can_reuse = request.sampling.prompt_logprobs is None and decode.info and decode.info.prefix_cache
        if is_long and can_reuse:
            workers = [worker for worker in self.roster.usable("prefill") if worker.fits(num_tokens)]
            route, worker = self.router.choose_prefill(workers, decode, keys, page_size)
        self.metrics.routes[route].inc()
        if worker is None:
            return None
        durable = worker.load.store_id != decode.load.store_id
        twin = self._makers.get(keys[-1])
        if twin and (twin.worker, len(twin.keys), twin.durable) == (worker, len(keys), durable):
            return twin
        handoff = PrefillCall(worker, request, keys, page_size, durable=durable, on_end=self._forget)
        self.handoffs.add(handoff)
        for key in keys[cached:]:
            self._makers.setdefault(key, handoff)
        return handoff

    def close(self) -> None:
        for link in self._links:
            link.task.cancel()

    def _forget(self, handoff: PrefillCall, result: str) -> None:
        self.handoffs.remove(handoff)
        self.metrics.handoffs[result].inc()
        for key in handoff.keys:
            if self._makers.get(key) is handoff:
                del self._makers[key]
