"""Which tokens a sequence may sample, its grammar aside: the allowed ids, bad words, and the end of its thinking."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass

MarkerSteps = bytes
"""An automaton that finds a marker in tokens, however they cut it. A state is how many of its bytes have come.

It is packed as unsigned 32-bit triples of a state, a token and the next state, because workers know no token's text.
"""

FOUND = 2**32 - 1
"""The state once the whole marker has come."""


def pack_steps(steps: Mapping[tuple[int, int], int]) -> MarkerSteps:
    return array("I", [number for key, after in steps.items() for number in (*key, after)]).tobytes()


def unpack_steps(packed: MarkerSteps) -> dict[tuple[int, int], int]:
    numbers = array("I", packed)
    return dict(zip(zip(numbers[::3], numbers[1::3], strict=True), numbers[2::3], strict=True))


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    max_tokens: int  # The tokens of the opener and of the forced ending do not count.
    opener: MarkerSteps  # Thinking begins only if the output begins with this. Empty means that it has begun.
    closer: MarkerSteps
    ending: tuple[int, ...]  # These tokens are forced when the budget is spent.


@dataclass(frozen=True, eq=False)
class TokenFilter:
    """A request's sequences share one object, and workers keep what they derive from it by its identity."""

    allowed: bytes = b""  # There is a bit for each token, lowest first. Empty allows every token.
    bad_words: tuple[tuple[int, ...], ...] = ()  # The last token of each may not follow its others in the output.
    thinking: ThinkingBudget | None = None

    @property
    def size(self) -> int:
        """About how many bytes it takes on a worker."""
        automata = len(self.thinking.opener) + len(self.thinking.closer) if self.thinking else 0
        return len(self.allowed) + 64 * sum(map(len, self.bad_words)) + automata
