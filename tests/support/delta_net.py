"""A delta net's layer and steps with random values, for holding the Triton kernels to the reference."""

from typing import NamedTuple

import numpy as np
import torch

from kvrelay.shared.kernels.batch import NO_STATE, DeltaArgs, LayerState
from kvrelay.shared.kernels.reference import delta_net as reference
from kvrelay.shared.kernels.spans import Spans
from kvrelay.shared.kernels.state_steps import StateStepsInput
from kvrelay.shared.kernels.step_input import HostStep, SpanStates, StepShape
from tests.support.kernels import TOLERANCE, assert_close

CELLS_PER_SLAB = 3


class Shape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int = 4


class Span(NamedTuple):
    count: int
    source: int
    target: int
    stops: dict[int, int] = {}  # noqa: RUF012 (it is never changed)


ODD = Shape(key_heads=1, value_heads=2, key_dim=12, value_dim=72)
EVERY_KIND_OF_SPAN = [
    Span(1, source=0, target=0),
    Span(1, source=NO_STATE, target=1),
    Span(1, source=2, target=3),
    Span(1, source=2, target=NO_STATE),
    Span(2, source=2, target=4),  # It is shorter than the convolution.
    Span(4, source=5, target=6, stops={1: 5, 2: 7}),  # As with drafts: its source is overwritten early.
    Span(150, source=8, target=8, stops={70: 9}),
    Span(64, source=NO_STATE, target=10),
]


class Layer:
    def __init__(self, device, dtype, shape, num_states):
        torch.manual_seed(0)
        self.device, self.dtype = device, dtype
        key_heads, heads, key_dim, value_dim, taps = shape
        keys, values, channels = key_heads * key_dim, heads * value_dim, 2 * key_dim + value_dim
        self.widths = 2 * keys + 2 * values, 2 * heads
        head = torch.arange(heads)
        q_at, v_at = head // (heads // key_heads) * key_dim, 2 * keys + head * value_dim
        self.args = DeltaArgs(
            key_dim=key_dim,
            value_dim=value_dim,
            columns=torch.stack([q_at, keys + q_at, v_at, values + v_at, head, heads + head], 1).int().to(device),
            conv=torch.randn(heads, taps, channels, device=device) / 2,
            decay_rate=-torch.logspace(-3, 0.5, heads, device=device),
            dt_bias=torch.randn(heads, device=device),
            norm=1 + torch.randn(value_dim, device=device) / 4,
            norm_eps=1e-6,
        )
        slabs_per_state, cell_size = (heads + 1) // CELLS_PER_SLAB + 1, key_dim * value_dim + (taps - 1) * channels
        slabs = torch.randn(num_states * slabs_per_state, CELLS_PER_SLAB * cell_size + 16, device=device)
        table = torch.randperm(len(slabs)).view(num_states, slabs_per_state)
        cells = slabs[:, :-16].unflatten(1, (CELLS_PER_SLAB, cell_size))
        self.state = LayerState(cells, table.int().to(device), (head + 1).int().to(device))

    def steps(self, spans, padded_to=None):
        counts, sources, targets = (np.array(column) for column in list(zip(*spans, strict=True))[:3])
        stops = [(index, *stop) for index, span in enumerate(spans) for stop in span.stops.items()]
        states = SpanStates(sources, targets, np.array(stops, np.int64).reshape(-1, 3))
        step = HostStep(None, Spans(None, None, counts, counts.cumsum() - counts), None, None, None, states)
        step_input = StateStepsInput(max_rows=256)
        staged = step_input.stage(step, padded_to and StepShape(padded_to, len(spans), decodes_only=False))
        views = [np.pad(values.ravel(), (0, size - values.size), constant_values=-1) for values, size, _ in staged[0]]
        return step_input.bind(staged, [torch.tensor(view).int().to(self.device) for view in views]).all_tokens

    def inputs(self, tokens, parts=1):
        dtype = torch.float32 if parts > 1 else self.dtype
        return [torch.randn(parts, tokens, width, device=self.device).to(dtype) for width in self.widths]


def check(kernels, device, dtype, shape, spans, *, parts=1, padded_to=None, alike=False):
    """With `alike`, all tokens have nearly one key, which is the hard case for a chunk's triangular solve."""
    layer = Layer(device, dtype, shape, num_states=1 + max(max(s.source, s.target, *s.stops.values()) for s in spans))
    steps, tokens = layer.steps(spans, padded_to), sum(span.count for span in spans)
    qkvz, ba = layer.inputs(padded_to or tokens, parts)
    if alike:
        qkvz = qkvz[:, :1] + qkvz / 4
    cells, before = layer.state.cells, layer.state.cells.clone()
    expected, expected_cells = reference.gated_delta(qkvz, ba, steps, layer.args, layer.state, dtype), cells.clone()
    cells.copy_(before)
    found = kernels.gated_delta(qkvz, ba, steps, layer.args, layer.state, dtype)
    assert_close(found[:tokens], expected[:tokens], 4 * TOLERANCE[dtype])
    assert_close(cells, expected_cells, 4 * TOLERANCE[dtype])
