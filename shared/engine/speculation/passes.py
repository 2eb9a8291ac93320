"""The drafter's passes on the device: each writes KV, and may sample drafts, in one CUDA graph.

Drafts stay on the device, in the numbered *cells* of one table. A later pass, or the target's step, names a cell in
place of a token; see `plan.drafted_token`. So the host launches a whole round without waiting for any of it.
"""

import dataclasses
from collections.abc import Hashable
from enum import Enum, auto
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.shared.cache.groups import CacheGroup
from kvrelay.shared.engine.execution.forward import Forward, fill_in_drafts, working_bytes
from kvrelay.shared.engine.execution.pool import Pool
from kvrelay.shared.engine.execution.single_tokens import as_single_tokens
from kvrelay.shared.engine.scheduling.plan import StepPlan, drafted_token
from kvrelay.shared.engine.settings import MAX_DRAFT_TOKENS
from kvrelay.shared.engine.speculation.drafter import Drafter
from kvrelay.shared.engine.speculation.lengths import MAX_STREAMS
from kvrelay.shared.kernels.batch import Batch, Bound, LayerKv
from kvrelay.shared.kernels.pinned_copy import copy_on_device, to_device
from kvrelay.shared.kernels.reference import sampling
from kvrelay.shared.kernels.reference.sampling import RECORD_WORDS, SAMPLING_RECORD, SCRATCH_ROWS, sampling_record
from kvrelay.shared.kernels.step_input import HostStep, Section, Staged, StepInput, StepShape
from kvrelay.shared.models.heads.head import Head
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.model import Model

MAX_SAMPLES = MAX_STREAMS * (1 + MAX_DRAFT_TOKENS)  # A pass samples at most once for each row of the target's logits.
# The table's cells. Padding writes to cell 0. A head's first drafts follow, then all other drafts, and then a copy of
# what the target has sampled.
FIRST_DRAFTS = 1
LATER_DRAFTS = FIRST_DRAFTS + MAX_SAMPLES
TARGET_SAMPLES = LATER_DRAFTS + MAX_STREAMS * MAX_DRAFT_TOKENS

NO_RECORDS = np.empty(0, SAMPLING_RECORD)
_PADDING_RECORD = sampling_record(key=0, row=0)
_CELL_WORD = SAMPLING_RECORD.fields["row"][1] // 4  # type: ignore[index]
_INPUT_KEY = "draft pass"


def cell_of(stand_in: int) -> int:
    """The inverse of `drafted_token`."""
    return drafted_token(0) - stand_in


class PassKind(Enum):
    KV_ONLY = auto()  # It writes the KV of confirmed tokens, and skips the rest of the last layer.
    FIRST = auto()  # It computes confirmed tokens, and samples drafts.
    LATER = auto()  # It computes one draft of each stream, and samples the next.


class _Pass(NamedTuple):
    """What `_PassInput` gives the network."""

    kind: PassKind
    records: Tensor  # int32 [samples, words of a record], on the device. A record's row is the cell for its sample.


class _PassInput(StepInput):
    """Stages the kind of the next pass, and a sampling record for each of its outputs."""

    def __init__(self, *, is_head: bool) -> None:
        self.kind, self.records = PassKind.KV_ONLY, NO_RECORDS
        self._is_head = is_head

    def reserve(self, max_tokens: int) -> int:
        return max_tokens * RECORD_WORDS

    def stage(self, step: HostStep, graph: StepShape | None) -> Staged:
        return self._padded(self.kind, self.records, graph or step.shape)

    def idle(self, shape: StepShape) -> list[Staged]:
        kinds = []
        if self._is_head or not shape.decodes_only:  # A model that drafts nothing computes whole pages.
            kinds.append(PassKind.KV_ONLY)
        if shape.num_tokens <= (MAX_STREAMS if shape.decodes_only else MAX_SAMPLES):
            kinds.append(PassKind.FIRST)
            if self._is_head and shape.decodes_only:
                kinds.append(PassKind.LATER)
        return [self._padded(kind, NO_RECORDS, shape) for kind in kinds]

    def bind(self, staged: Staged, views: list[Tensor]) -> Bound:
        bound = _Pass(cast(PassKind, staged.key), views[0].view(-1, RECORD_WORDS))
        return Bound(bound, bound)

    def _padded(self, kind: PassKind, records: NDArray[np.void], shape: StepShape) -> Staged:
        count = shape.num_tokens if shape.decodes_only else shape.num_outputs
        padded = _PADDING_RECORD.repeat(0 if kind is PassKind.KV_ONLY else count)
        padded[: len(records)] = records
        return Staged([Section(padded.view(np.int32), len(padded) * RECORD_WORDS)], key=kind)


class _SamplingNetwork(Model):
    """Owns the table of drafts and a head's states. To `Forward`, a whole pass looks like one model's step."""

    def __init__(self, drafter: Drafter, target: Model, max_tokens: int) -> None:
        network = drafter.network
        super().__init__(network.config, Mesh(), network.kernels, target.device, target.dtype)
        self._drafter, self._vocab_size = drafter, target.config.vocab_size
        self.drafts = torch.zeros(TARGET_SAMPLES + max_tokens, dtype=torch.int32, device=self.device)
        # For each cell, the state that the head had when it sampled that draft.
        num_states = TARGET_SAMPLES if drafter.is_head else 0
        self._head_states = torch.zeros(num_states, self.config.hidden_size, dtype=self.dtype, device=self.device)

    def forward(self, batch: Batch) -> Tensor:
        """Its results are in the table, so what it returns means nothing."""
        kind, records = batch.input(_INPUT_KEY)
        planned_ids = batch.token_ids  # Some are stand-ins for drafts.
        # A failed sample is negative, and the target's vocabulary may be padded further than the drafter's.
        vocab_size = self._vocab_size if self._drafter.is_head else self.config.vocab_size
        token_ids = fill_in_drafts(planned_ids, self.drafts).clamp_(0, vocab_size - 1)
        outputs = planned_ids[:0] if kind is PassKind.KV_ONLY else batch.outputs
        batch = dataclasses.replace(batch, token_ids=token_ids, outputs=outputs)
        if isinstance(network := self._drafter.network, Head):
            logits = self._run_head(network, batch, planned_ids)
        else:
            logits = self._run_model(network, batch)
        if logits is not None:
            self._sample(logits, records)
        return self.drafts

    def step_inputs(self, kv: dict[int, LayerKv], max_rows: int) -> dict[Hashable, StepInput]:
        return self._drafter.network.step_inputs(kv, max_rows)

    @property
    def can_generate(self) -> bool:
        return False

    def scratch_bytes(self, num_tokens: int) -> int:
        return self._drafter.network.scratch_bytes(num_tokens)

    def _project_to_vocabulary(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError("a pass samples its own logits")

    def _run_model(self, model: Model, batch: Batch) -> Tensor | None:
        hidden = model.forward(batch)
        if not len(hidden):
            return None
        logits = model.logits(hidden)
        missing = self._vocab_size - logits.shape[1]
        return F.pad(logits, (0, missing), value=-torch.inf) if missing else logits  # Negative padding crops.

    def _run_head(self, head: Head, batch: Batch, planned_ids: Tensor) -> Tensor | None:
        kind, records = batch.input(_INPUT_KEY)
        if kind is PassKind.LATER:
            cells = (drafted_token(0) - planned_ids).clamp_(min=0)  # Padding names no cell, and gets cell 0.
            states = self._head_states.index_select(0, cells)
        else:
            states = head.combine(head.tapped[: len(planned_ids)], batch)
        next_states, hidden = head.advance(states, batch)
        if kind is PassKind.KV_ONLY:
            return None
        self._head_states.index_copy_(0, records[:, _CELL_WORD].long(), next_states)
        return head.full_logits(hidden)

    def _sample(self, logits: Tensor, records: Tensor) -> None:
        if self.kernels.IS_COMPILED:
            from kvrelay.shared.kernels.triton.sampling import sample_staged

            sample_staged(logits, records, self.drafts)
        else:
            host_records = records.numpy().reshape(-1).view(SAMPLING_RECORD)
            sampling.sample_tokens(logits, host_records, {}, self.drafts, seen=self.drafts[:0])


class DraftPasses:
    """Owns the drafter's pool, its page table and its graphs. Only the step loop uses it, and it never waits.

    The pool has a slab for each of the target's. A drafter's page lies in the slab whose number is that of the first
    slab of the target's page of full attention for the same tokens, so it is allocated, shared and evicted with that.
    """

    def __init__(self, drafter: Drafter, target: Model, pool: Pool, chain: CacheGroup, max_tokens: int) -> None:
        """`pool` is the drafter's, and `chain` is the target's group of full attention."""
        self.drafter, self.pool, self.max_tokens = drafter, pool, max_tokens
        self.target_table = chain.tables[0]
        # A copy between the pool and the store must wait for this. See `HeadProposer.collected`.
        self.fence: torch.cuda.Event | None = None
        network = _SamplingNetwork(drafter, target, max_tokens)
        self.drafts = network.drafts
        self._input = _PassInput(is_head=drafter.is_head)
        self._forward = Forward(network, pool, max_tokens, {_INPUT_KEY: self._input})
        self._unmapped: dict[tuple[int, int], int] = {}  # The slab for each (row, page) that the device has to learn.

    def warm_up(self, *, graphs: bool) -> None:
        self._forward.warm_up(graphs=graphs)
        # torch loads a kernel when it is first used.
        fill_in_drafts(self.drafts[:1], self.drafts)
        self.keep_target_samples(self.drafts[:1])
        self.clear([0])

    def map_pages(self, target_plan: StepPlan) -> None:
        """Call it for each step of the target, before that step's passes."""
        changes = target_plan.table_changes
        for index in range(0, len(changes), 4):
            table, row, page, slab = changes[index : index + 4]
            if table == self.target_table:
                self._unmapped[row, page] = slab

    def run(self, plan: StepPlan, kind: PassKind, records: NDArray[np.void] = NO_RECORDS) -> None:
        """Launches a pass. There is a record for each output, whose row is the cell that gets the sample."""
        for (row, page), slab in self._unmapped.items():
            plan.map_page(0, row, page, slab)
        self._unmapped.clear()
        if kind is PassKind.LATER and not self.drafter.is_head:
            kind = PassKind.FIRST  # To a model, a draft is a token like any other.
        if kind is PassKind.FIRST and self.pool.device.type == "cuda":
            plan = as_single_tokens(plan, min(MAX_STREAMS, len(self._forward.last_tokens)))
        self._input.kind, self._input.records = kind, records
        self._forward.run(plan)

    def keep_target_samples(self, token_ids: Tensor) -> None:
        """Copies them to the cells from `TARGET_SAMPLES` on."""
        copy_on_device(token_ids, self.drafts[TARGET_SAMPLES:])

    def clear(self, slabs: list[int]) -> None:
        """Fills these slabs with zeros."""
        indices = to_device([np.array(slabs, np.int32)], self.pool.device)
        self.pool.slabs.view(torch.int32).index_fill_(0, indices.long(), 0)


def pass_bytes(drafter: Drafter, target: Model, max_tokens: int, *, has_graphs: bool) -> int:
    """An upper estimate of the memory that passes and their graphs take, besides the weights and the pool."""
    network = _SamplingNetwork(drafter, target, max_tokens)
    vocab_size, itemsize = target.config.vocab_size, target.dtype.itemsize
    # Logits, their padded copy and the filters' candidates: once for the graphs, and once for passes without one.
    sampling_bytes = 2 * vocab_size * (2 * itemsize * MAX_SAMPLES + 4 * SCRATCH_ROWS)
    state_bytes = TARGET_SAMPLES * network.config.hidden_size * itemsize
    steps = working_bytes(network, max_tokens, max_rows=0, graph_sets=int(has_graphs))
    return steps + state_bytes + (sampling_bytes if target.device.type == "cuda" else sampling_bytes // 4)
