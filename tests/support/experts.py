"""Checks of the Triton kernels for experts against the reference. They run in the interpreter, and again on a GPU."""

from typing import NamedTuple

import torch

from kvrelay.shared.kernels.batch import PADDING_ROW
from kvrelay.shared.kernels.reference import experts as reference
from kvrelay.shared.kernels.routing import RouterArgs
from kvrelay.shared.kernels.triton import experts as cuda
from kvrelay.shared.kernels.triton import routing
from tests.support.kernels import TOLERANCE, assert_close, randn


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int


ODD = Shape(experts=6, top_k=3, hidden=96, inner=40)


class Layer:
    """The random weights of one layer's experts."""

    def __init__(self, device, dtype, shape, activation="silu"):
        torch.manual_seed(0)
        self.device, self.dtype, self.shape, self.activation = device, dtype, shape, activation
        experts, _, hidden, inner = shape
        self.gate_up = torch.empty(experts, 2 * inner, hidden, device=device, dtype=dtype).normal_(std=hidden**-0.5)
        self.down = torch.empty(experts, hidden, inner, device=device, dtype=dtype).normal_(std=inner**-0.5)

    def inputs(self, tokens):
        """Random activations and router logits, and the rows of a step without padding."""
        x = randn(self.device, self.dtype, tokens, self.shape.hidden)
        # Coarse logits either tie or differ clearly, so the rounding of a softmax cannot change the routing.
        logits = randn(self.device, torch.bfloat16, 1, tokens, self.shape.experts).float()
        return x, logits, torch.arange(tokens, dtype=torch.int32, device=self.device)

    def run(self, ops, x, logits, rows):
        expert_ids, weights = ops.route(logits, rows, RouterArgs(top_k=self.shape.top_k, renormalize=True))
        return ops.run_experts(x, expert_ids, weights, self.gate_up, self.down, self.activation)

    def assert_matches_reference(self, parts, x, logits, rows):
        """Compares the real tokens. Both sides round to the layer's dtype, so the tolerance is doubled."""
        expected = self.run(reference, x, logits, rows)[0]
        is_real = rows >= 0
        assert_close(parts.float().sum(0)[is_real], expected[is_real], 2 * TOLERANCE[self.dtype])


def check_route(device, dtype, experts, top_k, parts, renormalize):
    torch.manual_seed(0)
    # Quarters add up exactly and often tie, so both sides must make the same choice.
    logits = (randn(device, dtype, parts, 9, experts) * 4).round() / 4
    logits[:, 1] = 0
    logits[0, 2, -1] = 1e4  # All other probabilities are 0.
    logits[0, 3, 0] = -torch.inf
    logits[0, 4, 1] = torch.nan
    logits[0, 5, 1] = torch.inf
    logits[:, 6:8] = torch.nan
    padded = torch.tensor([0] * 7 + [PADDING_ROW] * 2, dtype=torch.int32, device=device)
    for rows in (None, padded):
        expert_ids, weights = cuda.route(logits, rows, RouterArgs(top_k=top_k, renormalize=renormalize))
        expected_ids, expected_weights = reference.route(logits, rows, RouterArgs(top_k=top_k, renormalize=renormalize))
        torch.testing.assert_close(weights, expected_weights, rtol=1e-5, atol=1e-7, equal_nan=True)
        has_order = ~weights.isnan().any(1)
        torch.testing.assert_close(expert_ids[has_order], expected_ids[has_order])
        for ids in expert_ids[~has_order].tolist():
            assert len(set(ids) & set(range(experts))) == top_k


def check_group(device, tokens, experts, top_k, tile_size, padding):
    """Every real pair is in exactly one tile, which is its expert's, and no expert has more tiles than it needs."""
    torch.manual_seed(tokens)
    skewed = randn(device, torch.float32, 1, tokens, experts) + 2 * randn(device, torch.float32, experts)
    rows = torch.where(torch.rand(tokens, device=device) < padding, PADDING_ROW, 0)
    expert_ids, _ = reference.route(skewed, rows, RouterArgs(top_k=top_k, renormalize=True))
    tiles = routing.group(expert_ids, experts, tile_size)
    assert set(tiles.experts.tolist()) <= {reference.NO_EXPERT, *range(experts)}
    for expert in range(experts):
        expected = (expert_ids.flatten() == expert).nonzero().flatten().tolist()
        filling = [routing.NO_PAIR.value] * (-len(expected) % tile_size)
        assert tiles.pairs[tiles.experts == expert].flatten().tolist() == expected + filling


def check_layer(layer, tokens, *, same_experts=False):
    x, logits, rows = layer.inputs(tokens)
    if same_experts:
        logits[..., -layer.shape.top_k :] += 20
    layer.assert_matches_reference(layer.run(cuda, x, logits, rows), x, logits, rows)


def check_garbage_stays_in_its_token(layer, tokens):
    """Token 1 is NaN, and token 0 and the last are padding. The others get the very bits that they get without that."""
    x, logits, rows = layer.inputs(tokens)
    clean = layer.run(cuda, x, logits, rows)
    for token in (0, 1, -1):
        x[token], logits[:, token] = torch.nan, torch.nan
    rows[0] = rows[-1] = PADDING_ROW
    parts = layer.run(cuda, x, logits, rows)
    assert parts[:, 1].sum(0).isnan().all()
    assert torch.equal(parts[:, 2:-1], clean[:, 2:-1])


def check_no_tokens(layer):
    for ops in (reference, cuda):
        assert layer.run(ops, *layer.inputs(0)).sum(0).shape == (0, layer.shape.hidden)
