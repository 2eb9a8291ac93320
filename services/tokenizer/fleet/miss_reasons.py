"""Settles why a prompt's hit ended, from what its workers say and what this front door has seen of the others."""

from kvrelay.services.tokenizer.fleet.prefill_call import PrefillCall
from kvrelay.shared.cache.history import KeyHistory
from kvrelay.shared.request import MissReason, Output


class PromptPast:
    """How much of one prompt had been computed before it came. Its choices share it, so none counts another's work."""

    def __init__(self, history: KeyHistory) -> None:
        self._history = history
        self._known_tokens: int | None = None

    def recall(self, keys: list[bytes], page_size: int) -> None:
        """Call it before a choice goes to a worker. Only the first call counts."""
        if self._known_tokens is None:
            self._known_tokens = self._history.depth(keys) * page_size

    def miss_reason(self, first: Output, prefill: PrefillCall | None) -> MissReason | None:
        """`first` is a choice's first output, which has the decode worker's own reason."""
        if not (first.sources and first.miss_reason):
            return None
        reason, num_cached = first.miss_reason, first.sources.cached
        # If fewer tokens hit than the prefill worker found, it is the decode worker that lost them.
        if prefill and prefill.miss_reason and prefill.cached_tokens == num_cached:
            reason = prefill.miss_reason
        if reason is MissReason.NEW and (self._known_tokens or 0) > num_cached:
            return MissReason.EVICTED  # Another worker computed the page.
        return reason
