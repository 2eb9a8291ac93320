"""From a step's logits to each sequence's next tokens.

A sample depends only on its logits, its request, and the tokens before it: never on the batch, the device or drafts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.shared.engine.sampling.grammar import Grammar, TokenBits, advance_all, preview_all
from kvrelay.shared.engine.sampling.logprobs import score_tokens
from kvrelay.shared.engine.sampling.penalties import InitialTables, Penalties, needs_penalties
from kvrelay.shared.engine.sampling.repetition import SeenTokens, seen_bytes
from kvrelay.shared.engine.sampling.token_masks import TokenMask, TokenMasker, TokenMaskers
from kvrelay.shared.errors import Code, RequestError, invalid
from kvrelay.shared.kernels.pinned_copy import to_device, to_host
from kvrelay.shared.kernels.reference import sampling
from kvrelay.shared.kernels.reference.sampling import FAILED, SAMPLING_RECORD, SCRATCH_ROWS, Edit, sampling_record
from kvrelay.shared.packed_logprobs import token_logprob
from kvrelay.shared.request import MAX_TOP_LOGPROBS, Request, SamplingParams, TokenLogprob

GREEDY_BELOW = 1e-5  # At lower temperatures the noise is lost in the logits' rounding.
MAX_TEMPERATURE = 1e6  # This is as good as uniform, and safe from overflow.
MAX_REPETITION_PENALTY = 1e12  # This and its inverse keep a logit finite in float32.

_ANY_TOKEN = TokenMask(None)


class RunningSequence(Protocol):
    """What the sampler needs of a sequence. `token_ids` has the prompt and all confirmed output."""

    @property
    def row(self) -> int: ...
    @property
    def request(self) -> Request: ...
    @property
    def sampling(self) -> SamplingParams: ...
    @property
    def token_ids(self) -> list[int]: ...
    @property
    def num_prompt_tokens(self) -> int: ...
    @property
    def draft_ids(self) -> list[int]: ...
    @property
    def grammar(self) -> Grammar | None: ...


@dataclass(slots=True)
class Sample:
    """What one step gives one sequence."""

    # The accepted drafts and one more token. It is empty with an error, and if the grammar had ended before the step.
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None = None
    error: RequestError | None = None
    ended: bool = False  # The grammar is complete, and allows nothing more.


@dataclass(slots=True)
class _Extras:
    """What `result` needs for a sequence with drafts, a grammar or logprobs, or with no token left to sample."""

    index: int  # Its place among the step's sequences.
    first_record: int
    draft_ids: list[int]
    grammar: Grammar | None
    top_logprobs: int | None
    first_score: int  # Its first row of the scores.
    is_stuck: bool  # Its masks allow no token, so its sample means nothing.


@dataclass(slots=True)
class PendingSamples:
    """One step's samples, which the device may still be computing. It belongs to the step loop."""

    _tokens: Tensor  # On the host, a token for each record.
    _first_records: list[int] | None = None  # Where each sequence's records start. It is None if each has one.
    _extras: list[_Extras] = field(default_factory=list)
    _scores: Tensor | None = None  # On the host, what `_score` returned.
    _copied: torch.cuda.Event | None = None
    _mask_patience_seconds: float | None = None
    on_device: Tensor | None = None  # The tokens, where a draft head can read them without waiting for the host.

    @classmethod
    def without_extras(cls, tokens: Tensor, *, on_device: Tensor) -> "PendingSamples":
        """One token for each sequence, whose copy to the host has just been queued on CUDA."""
        return cls(tokens, _copied=torch.cuda.current_stream(on_device.device).record_event(), on_device=on_device)

    def is_done(self) -> bool:
        return self._copied is None or self._copied.query()

    def wait(self) -> None:
        if self._copied is not None:
            self._copied.synchronize()

    def result(self) -> list[Sample]:
        """Waits, without the GIL, and advances the grammars. Call it once."""
        self.wait()
        tokens = self._tokens.tolist()
        first_tokens = tokens if self._first_records is None else [tokens[first] for first in self._first_records]
        samples = [broken_logits() if token == FAILED else Sample([token]) for token in first_tokens]
        if self._extras:
            scores = self._read_scores()
            for extras in self._extras:
                samples[extras.index] = _verify_drafts(extras, tokens, scores)
            self._advance_grammars(samples)
        return samples

    def _read_scores(self) -> list[tuple[list[int], list[float]]]:
        if self._scores is None:
            return []
        token_ids, logprobs = self._scores
        return list(zip(token_ids.tolist(), logprobs.view(torch.float32).tolist(), strict=True))

    def _advance_grammars(self, samples: list[Sample]) -> None:
        grammars = {each.index: each.grammar for each in self._extras if each.grammar and samples[each.index].token_ids}
        if not grammars:
            return
        moves = [(grammar, samples[index].token_ids) for index, grammar in grammars.items()]
        advance_all(moves, self._mask_patience_seconds)
        for index, grammar in grammars.items():
            if grammar.error:
                samples[index] = Sample([], error=grammar.error)
            else:
                samples[index].ended = grammar.ended


def _verify_drafts(extras: _Extras, tokens: list[int], scores: list[tuple[list[int], list[float]]]) -> Sample:
    """The sequence's sample: the drafts that the model agreed with, and the token after them."""
    grammar, top = extras.grammar, extras.top_logprobs
    if grammar is not None and grammar.error:
        return Sample([], error=grammar.error)
    if grammar is not None and grammar.ended:
        return Sample([], None if top is None else [], ended=True)
    if extras.is_stuck:
        message = "No token can follow: allowed_token_ids or bad_words rules out all that the other options allow."
        return Sample([], error=invalid(message))
    sampled = tokens[extras.first_record : extras.first_record + 1 + len(extras.draft_ids)]
    num_accepted = 0
    while num_accepted < len(extras.draft_ids) and sampled[num_accepted] == extras.draft_ids[num_accepted]:
        num_accepted += 1
    if sampled[num_accepted] == FAILED:
        return broken_logits()
    sample = Sample(sampled[: num_accepted + 1])
    if top is not None:
        rows = scores[extras.first_score : extras.first_score + num_accepted + 1]
        sample.logprobs = [token_logprob(ids[: 1 + top], values[: 1 + top]) for ids, values in rows]
    return sample


def broken_logits() -> Sample:
    """The engine drops the cached pages of a sequence that gets this, since any of them may hold NaN."""
    return Sample([], error=RequestError(Code.INTERNAL, "The model's logits are NaN or infinite for this request."))


def memory_bytes(vocab_size: int, max_rows: int) -> int:
    """The most device memory that sampling or prompt logprobs take, beyond the step's logits."""
    # For each logit there are four words: its edited copy, a candidate, and two for an adjustment.
    scratch = SCRATCH_ROWS * vocab_size * 4 * 4
    rest = max_rows * (16 * 1024 + vocab_size // 8)  # Records, winners and scores, with room for drafts, and a mask.
    return scratch + seen_bytes(vocab_size, max_rows) + rest


class Sampler:
    """Samples for the sequences in the rows of `last_tokens` (int32 [max_rows]), on its device.

    It owns each row's sampling record, penalties and masker, and belongs to the step loop.
    """

    def __init__(self, vocab_size: int, last_tokens: Tensor, mask_patience_seconds: float | None = None) -> None:
        """Given a patience, a grammar may fall behind. Its sequence may not be sampled until it has caught up."""
        self._mask_patience_seconds = mask_patience_seconds
        self._vocab_size = vocab_size
        self._last_tokens = last_tokens
        self._records = np.zeros(len(last_tokens), SAMPLING_RECORD)  # One for each row. Its key lacks the position.
        self._initial_tables = InitialTables(vocab_size)
        self._penalties: dict[int, Penalties] = {}
        self._seen = SeenTokens(vocab_size, len(last_tokens), last_tokens.device)
        self._unfilled_rows: set[int] = set()  # These rows have a repetition penalty, and have yet to be sampled.
        self._masker_maker = TokenMaskers(vocab_size)
        self._maskers: dict[int, TokenMasker] = {}
        self._special_rows: set[int] = set()  # These rows have penalties, a masker, a grammar or logprobs.
        self._sample_tokens = sampling.sample_tokens
        if last_tokens.is_cuda:
            from kvrelay.shared.kernels.triton import sampling as triton_sampling

            self._sample_tokens = triton_sampling.sample_tokens

    def warm_up(self, dtype: torch.dtype) -> None:
        """Compiles and loads every kernel, for logits of `dtype`."""
        if not self._last_tokens.is_cuda:
            return
        for count in (1, 16, SCRATCH_ROWS + 1):  # torch picks its kernels by shape.
            logits = self._last_tokens.new_zeros((count, self._vocab_size), dtype=dtype)
            records = self._record(SamplingParams(temperature=1, top_p=0.5), 0).repeat(count)
            edits = {0: Edit(np.ones((1, 2), np.float32), None)}
            tokens = self._sample_tokens(logits, records, edits, self._last_tokens.new_empty(1), self._seen.bits)
            _score(logits, tokens, list(range(count)), MAX_TOP_LOGPROBS)
        torch.cuda.synchronize(self._last_tokens.device)

    def bind(self, seq: RunningSequence) -> None:
        """Gives `seq.row` to the sequence, which may already have output."""
        params, row = seq.sampling, seq.row
        self._records[row] = self._record(params, row)
        self._penalties.pop(row, None)
        self._maskers.pop(row, None)
        self._special_rows.discard(row)
        self._unfilled_rows.discard(row)
        if params.repetition_penalty != 1:
            self._unfilled_rows.add(row)
        if needs_penalties(params):
            self._penalties[row] = Penalties(params, seq.num_prompt_tokens, self._initial_tables.get(params))
        if params.token_filter:
            self._maskers[row] = self._masker_maker.new(params, seq.num_prompt_tokens)
        if row in self._penalties or row in self._maskers or seq.grammar is not None or params.logprobs is not None:
            self._special_rows.add(row)

    def sample(
        self, logits: Tensor, seqs: Sequence[RunningSequence], processed: Tensor | None = None
    ) -> PendingSamples:
        """Launches the sampling, and leaves each sequence's last token in `last_tokens`. Does not change `logits`.

        Each sequence has 1 + len(draft_ids) rows of `logits`, the first for position len(token_ids). If there are
        `processed` logits, tokens are sampled from those, and `logits` give only the logprobs.
        """
        if not seqs:
            return PendingSamples(torch.empty(0))
        rows = [seq.row for seq in seqs]
        records, first_records = self._step_records(seqs, rows, len(logits))
        if self._unfilled_rows:
            self._fill_seen_tokens(seqs)

        edits: dict[int, Edit] = {}
        extras: list[_Extras] = []
        scored: list[int] = []  # These records want logprobs.
        if first_records or not self._special_rows.isdisjoint(rows):
            drafts = [(seq.grammar, seq.draft_ids) for seq in seqs if seq.grammar is not None]
            allowed = preview_all(drafts, self._mask_patience_seconds)
            for index, seq in enumerate(seqs):
                if seq.draft_ids or seq.row in self._special_rows:
                    first = first_records[index] if first_records else index
                    masks = self._masks(seq, allowed[seq.grammar] if seq.grammar is not None else None)
                    draft_ids = self._add_drafts_and_edits(seq, masks, first, records, edits)
                    top = seq.sampling.logprobs
                    if draft_ids or seq.grammar is not None or top is not None or not masks:
                        extras.append(
                            _Extras(
                                index=index,
                                first_record=first,
                                draft_ids=draft_ids,
                                grammar=seq.grammar,
                                top_logprobs=top,
                                first_score=len(scored),
                                is_stuck=not masks,
                            )
                        )
                    if top is not None:
                        scored += range(first, first + 1 + len(draft_ids))

        source = logits if processed is None else processed
        sampled = self._sample_tokens(source, records, edits, self._last_tokens, self._seen.bits)
        scores = _score(logits, sampled, scored, max(each.top_logprobs or 0 for each in extras)) if scored else None
        tokens = to_host(sampled)
        copied = torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None
        return PendingSamples(
            tokens, first_records, extras, scores, copied, self._mask_patience_seconds, on_device=sampled
        )

    def records_if_sufficient(self, seqs: Sequence[RunningSequence]) -> NDArray[np.void] | None:
        """How to sample each sequence's next token, or None if any of them needs more than its record says."""
        if any(seq.draft_ids or seq.row in self._special_rows or seq.sampling.repetition_penalty != 1 for seq in seqs):
            return None
        records, _ = self._step_records(seqs, [seq.row for seq in seqs], len(seqs))
        return records

    def draft_records(self, rows: list[int], positions: list[int], cells: list[int]) -> NDArray[np.void]:
        """How a drafter samples for these rows' tokens at these positions, and where it leaves each sample.

        It gets the target's noise, temperature and filters, so the two agree wherever their logits nearly do.
        """
        records = self._records.take(rows)
        records["key"] = _noise_keys(records["key"], np.array(positions))
        records["row"] = cells
        records["repetition_penalty"] = 1
        return records

    def _fill_seen_tokens(self, seqs: Sequence[RunningSequence]) -> None:
        for seq in seqs:
            if seq.row in self._unfilled_rows:
                self._unfilled_rows.remove(seq.row)
                prompt = seq.request.prompt
                prompt_ids = [] if prompt.is_embeddings else prompt.token_ids
                self._seen.fill(seq.row, prompt_ids, seq.token_ids[seq.num_prompt_tokens :])

    def _record(self, params: SamplingParams, row: int) -> NDArray[np.void]:
        key = xxhash.xxh64_intdigest(params.choice.to_bytes(8, "little"), seed=params.seed)
        penalty = min(max(params.repetition_penalty, 1 / MAX_REPETITION_PENALTY), MAX_REPETITION_PENALTY)
        if params.temperature < GREEDY_BELOW or params.top_k == 1:
            return sampling_record(key=key, row=row, repetition_penalty=penalty)
        return sampling_record(
            key=key,
            row=row,
            temperature=min(params.temperature, MAX_TEMPERATURE),
            top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=penalty,
        )

    def _step_records(
        self, seqs: Sequence[RunningSequence], rows: list[int], num_records: int
    ) -> tuple[NDArray[np.void], list[int] | None]:
        """A record for each row of logits, and where each sequence's records start if some have drafts."""
        records = self._records.take(rows)
        positions = np.array([len(seq.token_ids) for seq in seqs])
        first_records = None
        if num_records != len(seqs):
            counts = np.array([1 + len(seq.draft_ids) for seq in seqs])
            if counts.sum() != num_records:
                raise ValueError(f"{num_records} rows of logits for {counts.sum()} samples")
            firsts = counts.cumsum() - counts
            records = records.repeat(counts)
            records["count"] = 0
            records["count"][firsts] = counts
            positions = (positions - firsts).repeat(counts) + np.arange(num_records)
            first_records = firsts.tolist()
        records["key"] = _noise_keys(records["key"], positions)
        return records, first_records

    def _masks(self, seq: RunningSequence, grammar: list[TokenBits] | None) -> list[TokenMask]:
        """A mask for the next token and after each draft, for as long as some token could follow."""
        if masker := self._maskers.get(seq.row):
            return masker.masks(seq.token_ids, seq.draft_ids[: len(grammar) - 1] if grammar else seq.draft_ids, grammar)
        return list(map(TokenMask, grammar)) if grammar else [_ANY_TOKEN] * (1 + len(seq.draft_ids))

    def _add_drafts_and_edits(
        self,
        seq: RunningSequence,
        masks: list[TokenMask],
        first: int,
        records: NDArray[np.void],
        edits: dict[int, Edit],
    ) -> list[int]:
        """Fills in the sequence's records, which start at `first`. Returns the drafts that its masks let pass."""
        draft_ids = seq.draft_ids[: max(0, len(masks) - 1)]
        if draft_ids:
            records["draft"][first : first + len(draft_ids)] = draft_ids
        penalties = self._penalties.get(seq.row)
        tables = penalties.adjustments(seq.token_ids, draft_ids) if penalties else None
        for index, mask in enumerate(masks):
            table = tables[index] if tables and not mask.is_forced else None
            if mask.allowed is not None or table is not None:
                edits[first + index] = Edit(table, mask.allowed)
        return draft_ids


def _noise_keys(sequence_keys: NDArray[np.uint64], positions: NDArray[np.int64]) -> NDArray[np.uint64]:
    """The outputs at `positions` of SplitMix64 generators."""
    keys = sequence_keys + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> 31)


def _score(logits: Tensor, tokens: Tensor, scored_rows: list[int], top: int) -> Tensor:
    """Launches the scoring, and its copy to the host: int32 [2, rows, 1 + top], ids and then the bits of logprobs."""
    index = to_device([np.array(scored_rows, np.int32)], logits.device)
    sampled = tokens.index_select(0, index).clamp(min=0)
    ids, logprobs = score_tokens(lambda rows: logits.index_select(0, index[rows]), sampled, top)
    scores = torch.stack([ids.int(), logprobs.view(torch.int32)])
    return to_host(scores.view(-1)).view(scores.shape)
