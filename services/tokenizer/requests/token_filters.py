"""From `allowed_token_ids`, `bad_words` and a thinking budget to the TokenFilter that a worker applies."""

import weakref

import numpy as np

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.job import Options
from kvrelay.services.tokenizer.requests.model import ServedModel
from kvrelay.services.tokenizer.requests.totals import Totals
from kvrelay.services.tokenizer.steps import Steps
from kvrelay.services.tokenizer.text.thinking_markers import ThinkingMarkers
from kvrelay.services.tokenizer.text.vocabulary import Vocabulary
from kvrelay.shared.errors import invalid
from kvrelay.shared.token_filter import FOUND, MarkerSteps, ThinkingBudget, TokenFilter, pack_steps

_WORD_SIZE = 64
_TOKENS_PER_STEP = 4096
_SIZE_PER_TOKEN = 16

# An automaton takes a pass over the vocabulary, and a model has only a few markers.
_automata = weakref.WeakKeyDictionary[Vocabulary, dict[tuple[str, bool], MarkerSteps]]()


class FilterBuilder:
    """Builds the filters of one request. Jobs with the same options and markers get the same object."""

    def __init__(self, model: ServedModel, totals: Totals) -> None:
        self._vocabulary = model.vocabulary
        self._vocab_size = model.vocab_size
        self._totals = totals
        self._built: dict[tuple[int, ThinkingMarkers | None], TokenFilter] = {}  # The keys have the id of Options.

    def build(self, options: Options, markers: ThinkingMarkers | None) -> Steps[TokenFilter | None]:
        """The options have been checked, and the caller keeps them alive. Without markers the turn cannot think."""
        if options.thinking_budget is None:
            markers = None
        if not (options.allowed_token_ids or options.bad_words or markers):
            return None
        key = (id(options), markers)
        if key not in self._built:
            bad_words = yield from self._bad_words(options.bad_words)
            thinking = (yield from self._budget(options.thinking_budget or 0, markers)) if markers else None
            yield len(options.allowed_token_ids) + self._vocab_size // 256
            self._built[key] = TokenFilter(self._bits(options.allowed_token_ids), bad_words, thinking)
            self._totals.add_token_filter(self._built[key])
        return self._built[key]

    def _bits(self, token_ids: list[int]) -> bytes:
        if not token_ids:
            return b""
        is_allowed = np.zeros(self._vocab_size, np.bool_)
        is_allowed[token_ids] = True
        return np.packbits(is_allowed, bitorder="little").tobytes()

    def _bad_words(self, words: list[str]) -> Steps[tuple[tuple[int, ...], ...]]:
        """Each word's tokens at the start of a text, after a space, and after other text."""
        if not words:
            return ()
        yield 3 * sum(_WORD_SIZE + len(word) for word in words)
        bare = [word.lstrip(" ") or word for word in words]
        spellings = self._vocabulary.encode([*bare, *(f" {word}" for word in bare)], add_special_tokens=False)
        # SentencePiece puts a space before every text, so only after other text does it give a word without one.
        newline, *lines = self._vocabulary.encode(["\n", *(f"\n{word}" for word in bare)], add_special_tokens=False)
        spellings += [ids[len(newline) :] for ids in lines if ids[: len(newline)] == newline]
        distinct = dict.fromkeys(tuple(ids) for ids in spellings if ids and max(ids) < self._vocab_size)
        if (count := sum(map(len, distinct))) > limits.MAX_BAD_WORD_TOKENS:
            raise invalid(f"bad_words has {count} tokens; the limit is {limits.MAX_BAD_WORD_TOKENS}", "bad_words")
        return tuple(distinct)

    def _budget(self, max_tokens: int, markers: ThinkingMarkers) -> Steps[ThinkingBudget]:
        opener = b"" if markers.is_open else (yield from self._automaton(markers.opener, at_start=True))
        closer = yield from self._automaton(markers.closer, at_start=False)
        [ending] = self._vocabulary.encode([markers.ending], add_special_tokens=False)
        if " " not in markers.ending:  # SentencePiece adds one before each piece of text.
            ending = [token_id for token_id in ending if self._vocabulary.token_bytes[token_id] != b" "]
        return ThinkingBudget(max_tokens, opener, closer, tuple(ending))

    def _automaton(self, marker: str, *, at_start: bool) -> Steps[MarkerSteps]:
        known = _automata.setdefault(self._vocabulary, {})
        if (marker, at_start) not in known:
            steps: dict[tuple[int, int], int] = {}
            for token_id in range(self._vocab_size):
                if token_id % _TOKENS_PER_STEP == 0:
                    yield _TOKENS_PER_STEP * _SIZE_PER_TOKEN
                moves = _moves(marker.encode(), self._vocabulary.token_bytes[token_id], at_start)
                steps.update({(state, token_id): after for state, after in moves.items()})
            known[marker, at_start] = pack_steps(steps)
        return known[marker, at_start]


def _moves(marker: bytes, token: bytes, at_start: bool) -> dict[int, int]:
    """The next state for each state from which the token brings the marker nearer.

    A marker that must come `at_start` may have only white space before it. Any other may begin inside a token.
    """
    moves = {}
    state = marker.find(token[:1], 1) if token else -1
    while state > 0:
        if (after := _after(marker, marker[:state] + token)) is not None:
            moves[state] = after
        state = marker.find(token[:1], state + 1)
    if at_start:
        beginnings = [token.lstrip()]
    else:
        beginnings = [token[place:] for place, byte in enumerate(token) if byte == marker[0]]
    for beginning in beginnings:
        if (after := _after(marker, beginning)) is not None:
            moves.setdefault(0, after)
    return moves


def _after(marker: bytes, text: bytes) -> int | None:
    """The state after text that began where the marker would, or None if it is something else."""
    if text.startswith(marker):
        return FOUND
    return len(text) if marker.startswith(text) else None
