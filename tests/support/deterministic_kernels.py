"""Checks of the deterministic Triton kernels. They run in Triton's interpreter, and again on a GPU."""

import numpy as np
import torch

from kvrelay.shared.kernels.batch import Activation, AttentionArgs
from kvrelay.shared.kernels.deterministic.cuda import attention, kernels, tiles
from kvrelay.shared.kernels.reference import kernels as reference
from kvrelay.shared.kernels.reference.attention import Queries
from kvrelay.shared.kernels.spans import Spans
from tests.support.kernels import TOLERANCE, assert_close, make_batch, randn

_NEVER_SPLIT, _ALWAYS_SPLIT = 0, 1 << 20  # Values of `TileShape.enough`.


def check_matmuls(device, dtype, token_counts, outputs, inputs):
    """Only a GPU is held to the same bits: the interpreter multiplies with NumPy, whose order depends on the shape."""
    torch.manual_seed(0)
    x, weight = randn(device, dtype, max(token_counts), inputs), randn(device, dtype, outputs, inputs) / inputs**0.5
    bias = randn(device, dtype, outputs)
    exact = reference.linear(x.float(), weight.float(), bias.float())
    gated = reference.gate(exact, Activation.GELU_TANH, torch.float32)
    plainly_gated = reference.gate(exact - bias, Activation.SILU, torch.float32)
    for multiply, expected in (
        (lambda x: kernels.linear(x, weight, bias)[0], exact[0]),
        (lambda x: kernels.gated_linear(x, weight, bias, Activation.GELU_TANH), gated),
        (lambda x: kernels.gated_linear(x, weight, None, Activation.SILU), plainly_gated),
        (lambda x: kernels.logits(x, weight[:-3]), (exact[0] - bias)[:, :-3]),
        (lambda x: kernels.router_logits(x, weight.float() * 1.001, None)[0], (exact[0] - bias) * 1.001),
    ):
        results = [multiply(x[-count:].clone()) for count in token_counts]
        for result in results:
            assert_close(result, expected[-len(result) :], TOLERANCE[dtype])
            assert device == "cpu" or torch.equal(result, results[-1][-len(result) :])


def check_attention(
    device, dtype, *, length, kv_dtype=None, group=4, head_dim=32, page_size=64, window=0, sinks=False, score_cap=0.0,
    kv_heads=2, num_tokens=None,
):  # fmt: skip
    """Holds the last `num_tokens` of a sequence to the reference, and then spans among them to those very bits."""
    first = length - (num_tokens or length)
    _, batch = make_batch(
        device, [(first, length - first)], kv_heads, page_size, head_dim, kv_dtype or dtype, 3, window
    )
    [kv] = batch.kv
    q = randn(device, dtype, length - first, kv_heads * group, head_dim)
    sinks = 3 * randn(device, torch.float32, kv_heads * group) if sinks else None
    args = AttentionArgs(
        scale=2 * head_dim**-0.5, window=window, sinks=sinks, score_cap=score_cap, fp8_scales=(0.5, 3.0)
    )

    def span(start, count):
        return Spans(*np.array([[0], [start], [count], [0]]))

    def attend(start, count, enough):
        shape = attention.tile_shape(group, kv, window)._replace(enough=enough)
        table = np.pad(tiles.cut(span(start, count), shape), ((0, 1), (0, 0)))  # with an unused tile, as in a graph
        queries = tiles.Tiles(shape, torch.from_numpy(table).to(device), tiles.count_split(table))
        return kernels.attend(q[start - first :][:count].clone(), queries, args, kv)

    whole = attend(first, len(q), _NEVER_SPLIT)
    assert_close(whole, reference.attend(q.float(), Queries(span(first, len(q))), args, kv), TOLERANCE[dtype])
    for start in range(length - 5, first, -197):
        for count, enough in ((1, _NEVER_SPLIT), (1, _ALWAYS_SPLIT), (5, _ALWAYS_SPLIT)):
            assert torch.equal(attend(start, count, enough), whole[start - first :][:count]), (start, count, enough)
