"""Checks of the Triton kernels for experts against the reference. They run in the interpreter, and again on a GPU."""

import dataclasses
import math
from typing import NamedTuple

import torch

from kvrelay.shared.kernels.batch import PADDING_ROW
from kvrelay.shared.kernels.expert_formats.dense import DenseMatrices
from kvrelay.shared.kernels.expert_formats.fp8 import Fp8Matrices
from kvrelay.shared.kernels.expert_formats.int4 import Int4Matrices
from kvrelay.shared.kernels.expert_formats.matrices import ExpertWeights, StackShape
from kvrelay.shared.kernels.expert_formats.mxfp4 import Mxfp4Matrices
from kvrelay.shared.kernels.expert_usage import new_usage
from kvrelay.shared.kernels.reference import experts as reference
from kvrelay.shared.kernels.routing import RouterArgs
from kvrelay.shared.kernels.triton.experts import grouping, routing
from kvrelay.shared.kernels.triton.experts import layer as cuda
from tests.support.kernels import TOLERANCE, assert_close, randn

# A rounded activation that falls on the other side of an edge is 6% off, and a few do.
ROUNDING_TOLERANCE = 5e-2


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int


ODD = Shape(experts=6, top_k=3, hidden=96, inner=40)


def dense(shape, device, dtype):
    matrices = DenseMatrices(shape, device, dtype)
    matrices.values.normal_(std=shape.inputs**-0.5)
    return matrices


def fp8(shape, device, dtype, *, by_block=True, **options):
    blocks = (math.gcd(shape.outputs, 128), 128) if by_block else (1, shape.inputs)
    matrices = Fp8Matrices(shape, device, block_outputs=blocks[0], block_inputs=blocks[1], **options)
    for values in matrices.values:
        values.copy_(torch.randn(values.shape, device=device) * 50)
    matrices.scales.uniform_(0.2, 2).mul_(shape.inputs**-0.5 / 50)
    if matrices.input_scale is not None:
        matrices.input_scale.fill_(0.02)
    return matrices


def int4(shape, device, dtype, *, group_size=128, act_order=False):
    matrices = Int4Matrices(shape, device, group_size=group_size, act_order=act_order)
    matrices.values.view(torch.uint8).random_()
    scales = torch.empty(matrices.groups.shape, device=device).uniform_(0.1, 0.3) * shape.inputs**-0.5
    zeros = torch.empty_like(matrices.groups).random_(5, 11)
    matrices.groups.copy_(scales.bfloat16().float().view(torch.int32) | zeros)
    if act_order:
        matrices.order.copy_(torch.rand(matrices.order.shape).argsort())
    return matrices


def mxfp4(shape, device, dtype):
    matrices = Mxfp4Matrices(shape, device)
    matrices.values.view(torch.uint8).random_()
    matrices.exponents.view(torch.uint8).random_(251, 255)
    matrices.row_scales.uniform_(0.2, 0.4).mul_(shape.inputs**-0.5)
    return matrices


class Layer:
    """The random weights of one layer's experts. `make` is one of the functions above."""

    def __init__(self, device, dtype, shape, make=dense, *, activation="silu", clamp=None, bias=False, **routing):
        torch.manual_seed(0)
        self.device, self.dtype, self.shape = torch.device(device), dtype, shape
        self.router = RouterArgs(num_experts=shape.experts, top_k=shape.top_k, **{"renormalize": True, **routing})
        count = self.router.num_own + self.router.num_shared
        gate_up = make(StackShape(count, 2 * shape.inner, shape.hidden), self.device, dtype)
        down = make(StackShape(count, shape.hidden, shape.inner), self.device, dtype)
        if bias:
            for matrices in (gate_up, down):
                matrices.bias = randn(device, dtype, *matrices.shape[:2])
        self.experts = ExpertWeights(gate_up=gate_up, down=down, activation=activation, clamp=clamp)
        # Both sides round to the layer's dtype, so the tolerance is doubled.
        self.tolerance = ROUNDING_TOLERANCE if getattr(down, "rounds_inputs", False) else 2 * TOLERANCE[dtype]

    def inputs(self, tokens):
        """Random activations and router logits, and the rows of a step without padding."""
        x = randn(self.device, self.dtype, tokens, self.shape.hidden)
        # Coarse logits either tie or differ clearly, so the rounding of a softmax cannot change the routing.
        logits = randn(self.device, torch.bfloat16, 1, tokens, self.shape.experts + self.router.gates_shared).float()
        return x, logits, torch.arange(tokens, dtype=torch.int32, device=self.device)

    def run(self, ops, x, logits, rows):
        return ops.run_experts(x, logits, rows, self.router, self.experts)

    def assert_matches_reference(self, parts, x, logits, rows):
        """Compares the real tokens. One with no expert on this rank is all zeros, so a tiny column is added."""
        sums = parts.float().sum(0), self.run(reference, x, logits, rows)[0]
        found, expected = (torch.nn.functional.pad(each[rows >= 0], (0, 1), value=1e-9) for each in sums)
        assert_close(found, expected, self.tolerance)


def check_router_logits(device, dtype, weight_dtype, tokens, experts, hidden):
    torch.manual_seed(0)
    x, weight = randn(device, dtype, tokens, hidden), randn(device, weight_dtype, experts, hidden)
    bias = randn(device, weight_dtype, experts)
    assert_close(routing.router_logits(x, weight, bias).sum(0), x.float() @ weight.float().T + bias, 2e-5)


def check_route(device, dtype, parts, router):
    torch.manual_seed(0)
    # Quarters add up exactly and often tie, so both sides must make the same choice.
    logits = (randn(device, dtype, parts, 9, router.num_experts + router.gates_shared) * 4).round() / 4
    logits[:, 1] = 0
    logits[0, 2, router.num_experts - 1] = 50
    logits[0, 3, 0] = -torch.inf
    logits[0, 4, 1] = torch.nan
    logits[0, 5, 1] = torch.inf
    logits[:, 6:8] = torch.nan
    padded = torch.tensor([0] * 7 + [PADDING_ROW] * 2, dtype=torch.int32, device=device)
    for rows in (None, padded):
        expert_ids, weights = routing.route(logits, rows, router)
        expected_ids, expected_weights = reference.route(logits, rows, router)
        torch.testing.assert_close(weights, expected_weights, rtol=1e-5, atol=1e-7, equal_nan=True)
        has_order = ~weights.isnan().any(1) | (expected_ids[:, 0] == reference.NO_EXPERT)
        torch.testing.assert_close(expert_ids[has_order], expected_ids[has_order])
        for ids in expert_ids[~has_order].tolist():
            assert len(set(ids) & set(range(router.num_experts))) == router.top_k


def check_group(device, tokens, experts, top_k, tile_size, padding):
    """Every real pair is in exactly one tile, which is its expert's, and no expert has more tiles than it needs."""
    torch.manual_seed(tokens)
    skewed = randn(device, torch.float32, 1, tokens, experts) + 2 * randn(device, torch.float32, experts)
    rows = torch.where(torch.rand(tokens, device=device) < padding, PADDING_ROW, 0)
    expert_ids, _ = reference.route(skewed, rows, RouterArgs(num_experts=experts, top_k=top_k, renormalize=True))
    tiles = grouping.group(expert_ids.T.contiguous().T, experts, tile_size)
    assert set(tiles.experts.tolist()) <= {reference.NO_EXPERT, *range(experts)}
    for expert in range(experts):
        expected = (expert_ids.flatten() == expert).nonzero().flatten().tolist()
        filling = [grouping.NO_PAIR.value] * (-len(expected) % tile_size)
        assert tiles.pairs[tiles.experts == expert].flatten().tolist() == expected + filling


def check_layer(layer, tokens, *, same_experts=False):
    x, logits, rows = layer.inputs(tokens)
    if same_experts:
        logits[..., layer.shape.experts - layer.shape.top_k :] += 20
    layer.assert_matches_reference(layer.run(cuda, x, logits, rows), x, logits, rows)


def check_usage(layer, tokens, padding):
    x, logits, rows = layer.inputs(tokens)
    logits[..., 0] += 20  # This expert has several tiles in a large step.
    rows[tokens - padding :] = PADDING_ROW
    found, expected = (new_usage(layer.router.num_own, layer.device) for _ in range(2))
    for ops, usage in ((cuda, found), (reference, expected)):
        ops.run_experts(x, logits, rows, dataclasses.replace(layer.router, usage=usage), layer.experts)
    assert expected.any() == (padding < tokens)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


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
