"""Settles why a prompt's hit ended, from what its workers say and what this front door has seen of the others."""

from collections.abc import Collection

from kvrelay.services.tokenizer.fleet.prefill_call import PrefillCall
from kvrelay.services.tokenizer.fleet.remote_worker import RemoteWorker
from kvrelay.services.tokenizer.fleet.store_map import Holdings
from kvrelay.shared.cache.history import KeyHistory
from kvrelay.shared.request import MissReason, Output


def find_slow_peers(worker: RemoteWorker, holdings: Holdings, named: Collection[str]) -> set[str]:
    """The other stores that a worker will not read, because their links have failed or were too slow to be `named`."""
    if not (own := worker.load.peer_address):
        return set()
    return holdings.by_peer.keys() - {own, *(address for address in named if worker.links.rate(address))}


class PromptPast:
    """How much of one prompt had been computed before it came. Its choices share it, so none counts another's work."""

    def __init__(self, history: KeyHistory) -> None:
        self._history = history
        self._known_tokens: int | None = None
        self._tokens_by_peer: dict[str, int] = {}  # What each store was thought to hold.

    def recall(self, holdings: Holdings, page_size: int) -> None:
        """Call it before a choice goes to a worker. Only the first call counts."""
        if self._known_tokens is None:
            self._known_tokens = self._history.depth(holdings.keys) * page_size
            self._tokens_by_peer = {address: count * page_size for address, count in holdings.by_peer.items() if count}

    def miss_reason(self, first: Output, prefill: PrefillCall | None, slow_peers: Collection[str]) -> MissReason | None:
        """`first` is a choice's first output, which has the decode worker's own reason."""
        if not (first.sources and first.miss_reason):
            return None
        reason, num_cached = first.miss_reason, first.sources.cached
        # If fewer tokens hit than the prefill worker found, it is the decode worker that lost them.
        if prefill and prefill.miss_reason and prefill.cached_tokens == num_cached:
            reason = prefill.miss_reason
        is_absent = reason in (MissReason.NEW, MissReason.EVICTED)
        if is_absent and any(self._tokens_by_peer.get(address, 0) > num_cached for address in slow_peers):
            return MissReason.TOO_SLOW
        if reason is MissReason.NEW and (self._known_tokens or 0) > num_cached:
            return MissReason.EVICTED  # Another worker computed the page.
        return reason
