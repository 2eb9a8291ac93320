"""Answers what a worker would find cached of a prompt. It computes nothing, and neither uses nor moves a page."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.offload.forecast import forecast_stored_pages
from kvrelay.shared.request import Tier, TokenSources
from kvrelay.shared.worker.worker import Worker

_STORE_SECONDS = 10.0


class CacheLookups:
    """Owns threads that call the store, so that no request's own look-up queues behind these. For the event loop."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._threads = ThreadPoolExecutor(2, "cache-lookup")

    async def look_up(self, keys: list[bytes], peers: list[str]) -> TokenSources:
        """The cached tokens, by tier, of a prompt whose reusable pages have these keys."""
        loaded = self._worker.serving()
        settings, cache = loaded.settings, loaded.engine.cache
        if not settings.prefix_cache:
            return TokenSources()
        match = await self._worker.ask(partial(cache.match, keys))
        forecast = partial(
            forecast_stored_pages,
            loaded.store,
            cache.layout,
            keys,
            device_edge=match.edge,
            device_depth=match.chain_depth,
            peers=peers,
        )
        try:
            async with asyncio.timeout(_STORE_SECONDS):
                stored = await asyncio.get_running_loop().run_in_executor(self._threads, forecast)
        except TimeoutError:
            raise RequestError(Code.UNAVAILABLE, f"the store did not answer within {_STORE_SECONDS:g} s") from None
        if stored.total() < settings.prefetch_threshold:
            stored = Counter()
        return TokenSources(
            device=match.edge * settings.page_size,
            memory=stored[Tier.MEMORY] * settings.page_size,
            backend=stored[Tier.BACKEND] * settings.page_size,
        )
