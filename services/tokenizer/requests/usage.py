"""A request's tokens, as its client is told them."""

from dataclasses import fields

from kvrelay.shared.request import TokenSources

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
        self._counted: dict[int, TokenSources] = {}  # The keys are the prompts' places in their batch.

    def count_prompt(self, place: int, num_tokens: int, sources: TokenSources) -> None:
        """Takes one choice's account of its prompt."""
        if (before := self._counted.get(place)) is None:
            self.prompt_tokens += num_tokens
            before = TokenSources()
        elif before.cached <= sources.cached:
            return
        self._counted[place] = sources
        for tier in TIERS:
            setattr(self.sources, tier, getattr(self.sources, tier) + getattr(sources, tier) - getattr(before, tier))
