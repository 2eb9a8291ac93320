"""From a step's logits to each sequence's next tokens.

A draw depends only on its logits, its request, and the tokens before it: never on the batch, the device or drafts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.shared.engine.sampling.grammar import Grammar
from kvrelay.shared.engine.sampling.logprobs import score_tokens
from kvrelay.shared.engine.sampling.penalties import Penalties, needs_penalties
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.kernels.pinned_copy import to_device, to_host
from kvrelay.shared.kernels.reference import sampling
from kvrelay.shared.kernels.reference.sampling import DRAW, FAILED, NO_DRAFT, SCRATCH_ROWS, Edit
from kvrelay.shared.packed_logprobs import token_logprob
from kvrelay.shared.request import MAX_TOP_LOGPROBS, SamplingParams, TokenLogprob

GREEDY_BELOW = 1e-5  # at lower temperatures the noise is lost in the logits' rounding
MAX_TEMPERATURE = 1e6  # as good as uniform, and safe from overflow


class Drawable(Protocol):
    """A running sequence, as the sampler sees it."""

    @property
    def row(self) -> int: ...
    @property
    def sampling(self) -> SamplingParams: ...
    @property
    def token_ids(self) -> list[int]: ...  # the prompt and all confirmed output
    @property
    def num_prompt_tokens(self) -> int: ...
    @property
    def draft_ids(self) -> list[int]: ...
    @property
    def grammar(self) -> Grammar | None: ...


@dataclass(slots=True)
class Sample:
    """What one step gives one sequence."""

    # The accepted drafts and one more. Empty with an error, and for a grammar that had ended before the step.
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None = None
    error: RequestError | None = None
    ended: bool = False  # the grammar is complete and allows nothing more


@dataclass(slots=True)
class _Extras:
    """What `result` needs for a sequence with drafts, a grammar or logprobs."""

    index: int  # among the step's sequences
    draft_ids: list[int]
    grammar: Grammar | None
    top_logprobs: int | None
    first_score: int  # its first row of the scores


@dataclass(slots=True)
class PendingSamples:
    """Draws that the device may still be making."""

    _tokens: Tensor  # on the host, one for each draw
    _first_draws: list[int] | None = None  # of each sequence; None if each has one
    _extras: list[_Extras] = field(default_factory=list)
    _scores: Sequence[Tensor] = ()  # on the host, as from score_tokens
    _copied: torch.cuda.Event | None = None

    def is_done(self) -> bool:
        return self._copied is None or self._copied.query()

    def result(self) -> list[Sample]:
        """Waits, without the GIL, and advances the grammars. Call it once."""
        if self._copied is not None:
            self._copied.synchronize()
        tokens = self._tokens.tolist()
        firsts = tokens if self._first_draws is None else [tokens[first] for first in self._first_draws]
        samples = [_failure() if token == FAILED else Sample([token]) for token in firsts]
        scores = list(zip(*(part.tolist() for part in self._scores), strict=True))
        for extras in self._extras:
            first = extras.index if self._first_draws is None else self._first_draws[extras.index]
            samples[extras.index] = _conclude(extras, tokens[first : first + 1 + len(extras.draft_ids)], scores)
        return samples


def _conclude(extras: _Extras, drawn: list[int], scores: list[tuple[list[int], list[float]]]) -> Sample:
    grammar, top = extras.grammar, extras.top_logprobs
    if grammar is not None and grammar.ended:
        return Sample([], None if top is None else [], ended=True)
    accepted = 0
    while accepted < len(extras.draft_ids) and drawn[accepted] == extras.draft_ids[accepted]:
        accepted += 1
    if drawn[accepted] == FAILED:
        return _failure()
    sample = Sample(drawn[: accepted + 1])
    if top is not None:
        rows = scores[extras.first_score : extras.first_score + accepted + 1]
        sample.logprobs = [token_logprob(ids[: 1 + top], values[: 1 + top]) for ids, values in rows]
    if grammar is not None:
        try:
            grammar.advance(sample.token_ids)
        except RequestError as error:
            return Sample([], error=error)
        sample.ended = grammar.ended
    return sample


def _failure() -> Sample:
    return Sample([], error=RequestError(Code.INTERNAL, "The model's logits are NaN or infinite for this request."))


def memory_bytes(vocab_size: int, max_rows: int) -> int:
    """The most device memory that sampling or prompt logprobs take, beyond the step's logits."""
    scratch = SCRATCH_ROWS * vocab_size * 4 * 5  # edited logits, candidates, and three words for each adjustment
    return scratch + max_rows * 16 * 1024  # records, winners and scores, with room for drafts


class Sampler:
    """Draws for the sequences in the rows of `last_tokens` (int32 [max_rows]), on its device."""

    def __init__(self, vocab_size: int, last_tokens: Tensor) -> None:
        self._vocab_size = vocab_size
        self._last_tokens = last_tokens
        self._templates = np.zeros(len(last_tokens), DRAW)  # each row's draw, but for the position
        self._penalties: dict[int, Penalties] = {}
        self._special_rows: set[int] = set()  # those with penalties, a grammar or logprobs
        self._draw_tokens = sampling.draw_tokens
        if last_tokens.is_cuda:
            from kvrelay.shared.kernels.triton import sampling as triton_sampling

            self._draw_tokens = triton_sampling.draw_tokens

    def warm_up(self, dtype: torch.dtype) -> None:
        """Compiles and loads every kernel, for logits of `dtype`."""
        if not self._last_tokens.is_cuda:
            return
        for count in (1, 16, SCRATCH_ROWS):  # torch picks its top-k kernels by shape
            logits = self._last_tokens.new_zeros((count, self._vocab_size), dtype=dtype)
            draws = np.array([self._template(SamplingParams(temperature=1, top_p=0.5), 0)] * count, DRAW)
            edits = {0: Edit(np.ones((1, 3), np.float32), None)}
            tokens = self._draw_tokens(logits, draws, edits, self._last_tokens.new_empty(1))
            _score(logits, tokens, list(range(count)), MAX_TOP_LOGPROBS)
        torch.cuda.synchronize(self._last_tokens.device)

    def bind(self, seq: Drawable) -> None:
        """Gives `seq.row` to the sequence, which may already have output."""
        params, row = seq.sampling, seq.row
        self._templates[row] = self._template(params, row)
        self._penalties.pop(row, None)
        self._special_rows.discard(row)
        if needs_penalties(params):
            self._penalties[row] = Penalties(params, seq.token_ids[: seq.num_prompt_tokens], self._vocab_size)
        if row in self._penalties or seq.grammar is not None or params.logprobs is not None:
            self._special_rows.add(row)

    def sample(self, logits: Tensor, seqs: Sequence[Drawable]) -> PendingSamples:
        """Launches the draws, and leaves each sequence's last token in `last_tokens`. Does not change `logits`.

        Each sequence has 1 + len(draft_ids) rows of `logits`, the first for position len(token_ids).
        """
        if not seqs:
            return PendingSamples(torch.empty(0))
        rows = [seq.row for seq in seqs]
        draws = self._templates.take(rows)
        positions = np.array([len(seq.token_ids) for seq in seqs])
        first_draws = None
        if len(logits) != len(seqs):
            counts = np.array([1 + len(seq.draft_ids) for seq in seqs])
            if counts.sum() != len(logits):
                raise ValueError(f"{len(logits)} rows of logits for {counts.sum()} draws")
            firsts = counts.cumsum() - counts
            draws = draws.repeat(counts)
            draws["count"] = 0
            draws["count"][firsts] = counts
            positions = (positions - firsts).repeat(counts) + np.arange(len(draws))
            first_draws = firsts.tolist()
        draws["key"] = _noise_keys(draws["key"], positions)

        edits: dict[int, Edit] = {}
        extras: list[_Extras] = []
        scored: list[int] = []  # the draws that want logprobs
        if first_draws or not self._special_rows.isdisjoint(rows):
            for index, seq in enumerate(seqs):
                if seq.draft_ids or seq.row in self._special_rows:
                    first = first_draws[index] if first_draws else index
                    draft_ids = self._prepare(seq, first, draws, edits)
                    top = seq.sampling.logprobs
                    if draft_ids or seq.grammar is not None or top is not None:
                        extras.append(_Extras(index, draft_ids, seq.grammar, top, len(scored)))
                    if top is not None:
                        scored += range(first, first + 1 + len(draft_ids))

        drawn, scores = self._draw_tokens(logits, draws, edits, self._last_tokens), []
        if scored:
            top = max(each.top_logprobs or 0 for each in extras)
            scores = [part.to("cpu", non_blocking=True) for part in _score(logits, drawn, scored, top)]
        tokens = to_host(drawn)
        copied = torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None
        return PendingSamples(tokens, first_draws, extras, scores, copied)

    def _template(self, params: SamplingParams, row: int) -> tuple[float, ...]:
        """A DRAW record, whose key still lacks the position."""
        key = xxhash.xxh64_intdigest(params.choice.to_bytes(8, "little"), seed=params.seed)
        if params.temperature < GREEDY_BELOW or params.top_k == 1:
            shape = (0.0, 0, 1.0, 0.0)
        else:
            top_k = params.top_k if 0 < params.top_k < self._vocab_size else 0
            shape = (min(params.temperature, MAX_TEMPERATURE), top_k, params.top_p, params.min_p)
        return (key, *shape, row, 1, NO_DRAFT, 0, 0.0, 0)

    def _prepare(self, seq: Drawable, first: int, draws: NDArray[np.void], edits: dict[int, Edit]) -> list[int]:
        """Adds the drafts and edits of the sequence whose draws start at `first`. Returns the drafts that can pass."""
        masks = seq.grammar.preview(seq.draft_ids) if seq.grammar is not None else None
        draft_ids = seq.draft_ids[: len(masks) - 1 if masks else None]
        if draft_ids:
            draws["draft"][first : first + len(draft_ids)] = draft_ids
        penalties = self._penalties.get(seq.row)
        tables = penalties.adjustments(seq.token_ids, draft_ids) if penalties else None
        for i in range(1 + len(draft_ids)):
            table = tables[i] if tables else None
            if masks or table is not None:
                edits[first + i] = Edit(table, masks[i] if masks else None)
        return draft_ids


def _noise_keys(sequence_keys: NDArray[np.uint64], positions: NDArray[np.int64]) -> NDArray[np.uint64]:
    """The outputs at `positions` of SplitMix64 generators."""
    keys = sequence_keys + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> 31)


def _score(logits: Tensor, tokens: Tensor, draws: list[int], top: int) -> tuple[Tensor, Tensor]:
    index = to_device([np.array(draws, np.int32)], logits.device)
    drawn = tokens.index_select(0, index).clamp(min=0)
    return score_tokens(lambda rows: logits.index_select(0, index[rows]), drawn, top)
