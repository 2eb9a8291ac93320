"""A request's tokens, as its client is told them."""

from dataclasses import fields

from kvrelay.shared.request import MissReason, TokenSources

TIERS = tuple(field.name for field in fields(TokenSources))


class Usage:
    """Running totals, since a stream may report them with every chunk.

    A prompt counts once for all its choices, as the choice with the fewest cached tokens saw it.
    """

    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.completion_tokens = 0
        self.reasoning_tokens = 0  # These are among the completion tokens.
        self.sources = TokenSources()
        self.miss_reasons: dict[int, MissReason] = {}  # The keys are as in `_counted`.
        self._counted: dict[int, TokenSources] = {}  # The keys are the prompts' places in their batch.

    @property
    def miss_reason(self) -> MissReason | None:
        """That of the first prompt in the batch that has one."""
        return self.miss_reasons[min(self.miss_reasons)] if self.miss_reasons else None

    def count_prompt(self, place: int, num_tokens: int, sources: TokenSources, miss_reason: MissReason | None) -> None:
        """Takes one choice's account of its prompt."""
        if (before := self._counted.get(place)) is None:
            self.prompt_tokens += num_tokens
            before = TokenSources()
        elif before.cached <= sources.cached:
            return
        self._counted[place] = sources
        if miss_reason:
            self.miss_reasons[place] = miss_reason
        for tier in TIERS:
            setattr(self.sources, tier, getattr(self.sources, tier) + getattr(sources, tier) - getattr(before, tier))
