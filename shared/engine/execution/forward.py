"""Runs a step's plan through the decoder, without ever waiting for the device."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from itertools import islice, product

import numpy as np
import torch
from torch import Tensor

from kvrelay.shared.engine.execution.graphs import (
    Graph,
    GraphKey,
    GraphShapes,
    capture,
    graph_bytes,
    most_padded_tokens,
)
from kvrelay.shared.engine.execution.pool import Pool
from kvrelay.shared.engine.execution.staging import Staging
from kvrelay.shared.engine.execution.threads import ThreadShare
from kvrelay.shared.engine.scheduling.plan import LAST_SAMPLED, StepPlan, drafted_token
from kvrelay.shared.kernels.batch import PADDING_ROW, STATE_STEPS, Batch, PrefixSharing
from kvrelay.shared.kernels.spans import NO_PREFIXES, Prefixes, Spans, integers, ranges
from kvrelay.shared.kernels.state_steps import StateStepsInput
from kvrelay.shared.kernels.step_input import NOTHING, HostStep, Section, SpanStates, Staged, StepInput, StepShape
from kvrelay.shared.models.model import Model

_NUM_TOKEN_SECTIONS = 4
_LARGEST_LOGITS_TILING = 256  # For more rows than this, an output layer of a real vocabulary needs no other kernel.


class Forward:
    """Owns the step inputs, the CUDA graphs, and `last_tokens`: what was last sampled for each row.

    Only the thread that runs the steps may use it. A step's buffer holds its tokens' own sections, then those of each
    input, then the changes to the page tables, which come last so that their number moves nothing else.
    """

    def __init__(
        self, decoder: Model, pool: Pool, max_batch_tokens: int, inputs: Mapping[Hashable, StepInput] | None = None
    ) -> None:
        """`inputs` are those of features, beside what the decoder's own blocks need."""
        self._decoder, self._page_tables, self._chain = decoder, pool.page_tables, pool.layout.chain
        self._max_rows = pool.page_tables.shape[1]
        self._max_tokens = max(max_batch_tokens, self._max_rows)
        self.last_tokens = torch.zeros(self._max_rows, dtype=torch.int32, device=pool.device)
        self.drafts: Tensor | None = None  # A drafter's table. With one, a plan's tokens may name its cells.
        self._states, self._state_table = pool.layer_states(), pool.state_table
        self._kv = {index: pool.layer(index) for index in range(decoder.config.num_layers) if index not in self._states}
        self._inputs = decoder.step_inputs(self._kv, self._max_rows)
        if self._states:
            self._inputs[STATE_STEPS] = StateStepsInput(self._max_rows)
        self._inputs |= inputs or {}
        padded = most_padded_tokens(self._max_tokens)
        input_words = sum(each.reserve(padded) for each in self._inputs.values())
        # Each row may bring a snapshot that others have too, and all other new states have slabs of their own.
        table_words = 2 * pool.page_tables.numel() + self._max_rows * pool.layout.state_slabs + len(pool.slabs)
        self._staging = Staging(_NUM_TOKEN_SECTIONS * padded + input_words + table_words, pool.device)
        self._shapes = GraphShapes(self._max_rows, self._max_tokens, decoder.config.hidden_size)
        self._graphs: dict[GraphKey, Graph] = {}
        self._threads = ThreadShare() if pool.device.type == "cpu" else None

    @property
    def prefix_sharing(self) -> PrefixSharing | None:
        """When a plan should name groups of streams that share a prefix; None if no kernel would make use of them."""
        sharing = next((each.prefix_sharing for each in self._inputs.values() if each.prefix_sharing), None)
        if sharing is None or self._chain is None:
            return None
        # Only the layers of full attention gain, but all pay for a step that is no longer of the simplest kind.
        factor = self._decoder.config.num_layers // len(self._chain.layers)
        return sharing._replace(
            min_saved_tokens=factor * sharing.min_saved_tokens,
            min_saved_per_stream=factor * sharing.min_saved_per_stream,
        )

    def warm_up(self, *, graphs: bool = True) -> None:
        """Compiles and captures all that any step can need. Writes no page."""
        if not self._decoder.kernels.IS_COMPILED:
            return
        # Kernels differ by the next power of two of the token count, and by nothing else that a step can change.
        counts = [*(1 << bits for bits in range(self._max_tokens.bit_length())), self._max_tokens]
        stages = self.idle_steps([StepShape(count, count, decodes_only=False) for count in counts]).values()
        with self._decoder.kernels.compile_only():
            for stage in stages:
                launch = stage()
                launch()
        for stage in stages:
            launch = stage()
            hidden = launch()
        if self._decoder.can_generate:
            # Drafts and prompt logprobs can give a step more rows of logits than it has sequences.
            beyond_rows = [count for count in counts if self._max_rows < count <= _LARGEST_LOGITS_TILING]
            for rows in (*beyond_rows, *range(self._max_rows, 0, -1)):
                self._decoder.logits(hidden[:rows])  # cuBLAS takes milliseconds to choose a kernel for a new shape.
        self._change_tables(self._page_tables.new_zeros(1), self._page_tables[0, 0, :1].clone())
        if self._states:
            self._learn_states(self._state_table[0].clone())
        if graphs:
            self._graphs = capture(self.idle_steps(sorted(self._shapes.all, reverse=True)))

    def idle_steps(self, shapes: list[StepShape]) -> dict[GraphKey, Callable[[], Callable[[], Tensor]]]:
        """Steps of nothing but padding, one for each shape and each combination of the inputs' keys; see `capture`."""

        def stage(shape: StepShape, staged: list[Staged]) -> Callable[[], Tensor]:
            sections = _token_sections(shape, NOTHING, NOTHING, NOTHING, NOTHING) + _sections_of(staged)
            return partial(self._decoder.forward, self._bind(shape, staged, self._staging.send(sections)))

        return {
            _graph_key(shape, list(staged)): partial(stage, shape, list(staged))
            for shape in shapes
            for staged in product(*(each.idle(shape) for each in self._inputs.values()))
        }

    @torch.inference_mode()
    def run(self, plan: StepPlan) -> Tensor:
        """The final hidden states that the plan asks for, in span order. They last until the next run."""
        if self._threads:
            self._threads.adjust()
        step = _host_step(plan)
        shape, staged, graph = self._stage(step)
        spans = step.spans
        positions = spans.starts if shape.decodes_only else ranges(spans.starts, spans.counts)
        token_ids = integers(plan.token_ids)
        sections = _token_sections(shape, step.rows, token_ids, positions, step.outputs)
        changes = self._change_sections(plan)
        new_states = [Section(integers(plan.new_states), len(plan.new_states))] if plan.new_states else []
        slices = self._staging.send(sections + _sections_of(staged) + changes + new_states)
        if new_states:
            self._learn_states(*self._staging.views([slices.pop()]))
        if changes:
            self._change_tables(*self._staging.views(slices[-len(changes) :]))
        if not plan.rows:
            return self.last_tokens.new_empty(0, self._decoder.config.hidden_size, dtype=self._decoder.dtype)
        if self.drafts is not None and token_ids.min() < LAST_SAMPLED:
            _, staged_ids = self._staging.views(slices[:2])
            fill_in_drafts(staged_ids, self.drafts, out=staged_ids)
        if graph:
            graph.replay()
            return graph.result[: step.shape.num_tokens if shape.decodes_only else step.shape.num_outputs]
        return self._decoder.forward(self._bind(shape, staged, slices))

    def _stage(self, step: HostStep) -> tuple[StepShape, list[Staged], Graph | None]:
        if self._graphs and (shape := self._shapes.fit(step.shape)):
            staged = [each.stage(step, shape) for each in self._inputs.values()]
            if graph := self._graphs.get(_graph_key(shape, staged)):
                return shape, staged, graph
        return step.shape, [each.stage(step, None) for each in self._inputs.values()], None

    def _bind(self, shape: StepShape, staged: list[Staged], slices: list[slice]) -> Batch:
        views: Iterator[Tensor] = iter(self._staging.views(slices))
        rows, token_ids, positions, outputs = islice(views, _NUM_TOKEN_SECTIONS)
        inputs = {}
        for (key, each), own in zip(self._inputs.items(), staged, strict=True):
            if bound := each.bind(own, list(islice(views, len(own.sections)))):
                inputs[key] = bound
        return Batch(
            token_ids=token_ids,
            positions=positions,
            rows=rows,
            outputs=None if shape.decodes_only else outputs,
            last_tokens=self.last_tokens,
            kv=self._kv,
            states=self._states,
            inputs=inputs,
            before_layer=self._threads.adjust if self._threads else None,
        )

    def _change_sections(self, plan: StepPlan) -> list[Section]:
        if not plan.table_changes:
            return []
        tables, rows, pages, slabs = integers(plan.table_changes).reshape(-1, 4).T
        cells = (tables * self._max_rows + rows) * self._page_tables.shape[2] + pages
        return [Section(cells, len(slabs)), Section(slabs, len(slabs))]

    def _change_tables(self, cells: Tensor, slabs: Tensor) -> None:
        self._page_tables.view(-1).index_put_((cells,), slabs)

    def _learn_states(self, slabs: Tensor) -> None:
        states = slabs.view(-1, self._state_table.shape[1])
        self._state_table.index_put_((states[:, 0],), states)


def fill_in_drafts(token_ids: Tensor, drafts: Tensor, out: Tensor | None = None) -> Tensor:
    """The tokens, with the draft from the table in the place of each `drafted_token`."""
    cells = drafted_token(0) - token_ids
    return torch.where(cells >= 0, drafts.index_select(0, cells.clamp(min=0)), token_ids, out=out)


def _host_step(plan: StepPlan) -> HostStep:
    counts, num_tokens = integers(plan.counts), len(plan.token_ids)
    spans = Spans(integers(plan.rows), integers(plan.starts), counts, counts.cumsum() - counts)
    states = SpanStates()
    if plan.state_sources:
        stops = integers(plan.state_stops).reshape(-1, 3)
        states = SpanStates(integers(plan.state_sources), integers(plan.state_targets), stops)
    # Most steps only decode, so it pays to skip the general arithmetic.
    if plan.num_decodes == num_tokens and not plan.prefix_groups:
        return HostStep(StepShape(num_tokens, 0, decodes_only=True), spans, spans, spans.rows, NOTHING, states)
    wanted = spans.tails(integers(plan.num_outputs))
    outputs = ranges(wanted.offsets, wanted.counts)
    shape = StepShape(num_tokens, len(outputs), decodes_only=False)
    prefixes = Prefixes(*integers(plan.prefix_groups).reshape(-1, 3).T) if plan.prefix_groups else NO_PREFIXES
    runs = _bidirectional_runs(plan, spans) if plan.bidirectional_runs else None
    return HostStep(shape, spans, wanted, spans.rows.repeat(counts), outputs, states, prefixes, runs)


def _bidirectional_runs(plan: StepPlan, spans: Spans) -> Spans:
    owners, starts, stops = integers(plan.bidirectional_runs).reshape(-1, 3).T
    return Spans(spans.rows[owners], starts, stops - starts, spans.offsets[owners] + starts - spans.starts[owners])


def _token_sections(
    shape: StepShape, rows: np.ndarray, token_ids: np.ndarray, positions: np.ndarray, outputs: np.ndarray
) -> list[Section]:
    return [
        Section(rows, shape.num_tokens, PADDING_ROW),
        Section(token_ids, shape.num_tokens),
        Section(positions, shape.num_tokens),
        Section(outputs, shape.num_outputs),
    ]


def _sections_of(staged: list[Staged]) -> list[Section]:
    return [section for each in staged for section in each.sections]


def _graph_key(shape: StepShape, staged: list[Staged]) -> GraphKey:
    return shape, tuple(each.key for each in staged)


def working_bytes(decoder: Model, max_batch_tokens: int, max_rows: int, graph_sets: int) -> int:
    """An upper estimate of the memory that steps, graphs and `max_rows` logits take, besides weights and pool."""
    config, itemsize, tokens = decoder.config, decoder.dtype.itemsize, max(max_batch_tokens, max_rows)
    graphs = graph_sets * graph_bytes(decoder.scratch_bytes, config.hidden_size, itemsize, config.num_layers, tokens)
    # Half again a step's peak, as the allocator keeps blocks of sizes that later steps cannot use.
    return decoder.scratch_bytes(tokens) * 3 // 2 + graphs + 2 * itemsize * max_rows * config.vocab_size
