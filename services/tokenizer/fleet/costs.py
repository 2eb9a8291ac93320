"""What it costs a worker to get a prompt's pages from each place, by the rates that workers and stores measure.

The unit of cost is the time that the worker takes to compute one page.
"""

import math
from enum import StrEnum
from typing import NamedTuple

from kvrelay.services.tokenizer.fleet.remote_worker import RemoteWorker
from kvrelay.services.tokenizer.fleet.store_map import Holdings


class Source(StrEnum):
    DEVICE = "device"
    STORE = "store"  # The arena of the worker's own store.
    PEER = "peer"
    BACKEND = "backend"
    COMPUTE = "compute"


class Span(NamedTuple):
    """Consecutive pages of a prompt that come from one place."""

    source: Source
    num_pages: int
    cost: float

    @property
    def saving(self) -> float:
        return self.num_pages - self.cost


def cheapest_spans(worker: RemoteWorker, holdings: Holdings) -> list[Span]:
    """Where the worker is expected to get each page of a chain, from its head to its tail. No span is empty."""
    load = worker.load
    edge = worker.index.match(holdings.keys)
    spans = [Span(Source.DEVICE, edge, 0.0)]

    arena_rate = load.arena_read_tokens_per_second or math.inf
    own = [(Source.STORE, holdings.by_store.get(load.store_id, 0), arena_rate)]
    # Pages from further away pass through the arena too.
    remote = [
        (Source.PEER, depth, min(worker.links.rate(address), arena_rate))
        for address, depth in holdings.by_peer.items()
        if load.peer_address and address != load.peer_address
    ]
    if backend_rate := load.backend_read_tokens_per_second or load.backend_write_tokens_per_second:
        remote.append((Source.BACKEND, holdings.by_backend.get(load.backend_id, 0), min(backend_rate, arena_rate)))

    for places in (own, remote):
        options = [
            Span(source, depth - edge, transfer_cost(worker, depth - edge, rate))
            for source, depth, rate in places
            if depth > edge
        ]
        if options and (best := max(options, key=lambda span: span.saving)).saving > 0:
            spans.append(best)
            edge += best.num_pages

    num_left = len(holdings.keys) - edge
    spans.append(Span(Source.COMPUTE, num_left, num_left))
    return [span for span in spans if span.num_pages]


def transfer_cost(worker: RemoteWorker, num_pages: int, tokens_per_second: float) -> float:
    """Of moving pages, and the snapshot at their end if the model has recurrent state. A rate of zero never ends."""
    if not tokens_per_second:
        return math.inf
    snapshot_pages = worker.info.snapshot_pages if worker.info else 0
    return (num_pages + snapshot_pages) * worker.load.compute_tokens_per_second / tokens_per_second


def cost_of_seconds(worker: RemoteWorker, seconds: float) -> float:
    return seconds * worker.load.compute_tokens_per_second / worker.info.page_size if worker.info else 0.0
