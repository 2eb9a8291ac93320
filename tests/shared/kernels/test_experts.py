"""The reference for experts against a plain loop, and the Triton kernels against the reference, in the interpreter."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

if torch.cuda.is_available():
    pytest.skip("tests/gpu checks the compiled kernels, and a process cannot have both kinds", allow_module_level=True)
pytest.importorskip("triton")

from kvrelay.shared.kernels.batch import PADDING_ROW
from kvrelay.shared.kernels.expert_usage import STEPS, TOUCHED_IF_UNIFORM, by_expert, new_usage
from kvrelay.shared.kernels.reference import experts as reference
from kvrelay.shared.kernels.routing import RouterArgs, SwigluClamp
from kvrelay.shared.kernels.triton import fp8 as dense_fp8
from kvrelay.shared.kernels.triton.experts import dense, grouping, routing
from kvrelay.shared.kernels.triton.experts import layer as cuda
from kvrelay.shared.kernels.triton.launch import GpuTraits
from tests.support import experts
from tests.support.experts import ODD, Layer, Shape, fp8, int4, mxfp4

# The interpreter computes with NumPy, which warns of the NaNs that these tests feed it.
pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
ACTIVATIONS = {"silu": F.silu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}
# The interpreter's time goes by the number of programs, so these shapes make one program for each tile.
SPARSE = Shape(experts=11, top_k=2, hidden=32, inner=16)
DENSE = Shape(experts=3, top_k=2, hidden=32, inner=16)
# Its inputs fill one run of 128 and part of another.
RAGGED = Shape(experts=2, top_k=1, hidden=160, inner=32)


@pytest.mark.parametrize(("activation", "renormalize"), [("silu", True), ("gelu_tanh", False)])
def test_reference_matches_a_loop_over_tokens(activation, renormalize):
    layer = Layer("cpu", torch.float32, ODD, activation=activation, renormalize=renormalize)
    x, logit_parts = torch.randn(11, ODD.hidden), torch.randn(2, 11, ODD.experts)
    expected, gate_up, down = torch.zeros_like(x), layer.experts.gate_up.values, layer.experts.down.values
    for token, logits in enumerate(logit_parts.sum(0)):
        weights, chosen = logits.softmax(0).topk(ODD.top_k)
        for weight, expert in zip(weights / weights.sum() if renormalize else weights, chosen, strict=True):
            gate, up = (gate_up[expert] @ x[token]).chunk(2)
            expected[token] += weight * (down[expert] @ (ACTIVATIONS[activation](gate) * up))
    torch.testing.assert_close(layer.run(reference, x, logit_parts, None)[0], expected)


def test_reference_routes_ties_nan_and_padding():
    logits = torch.tensor([[[0.0, 1, 1, 1], [0, torch.nan, 0, 0], [torch.nan] * 4]])
    router = RouterArgs(num_experts=4, top_k=2, renormalize=True)
    expert_ids, weights = reference.route(logits, torch.tensor([3, 0, PADDING_ROW]), router)
    assert expert_ids.tolist() == [[1, 2], [0, 1], [-1, -1]]
    torch.testing.assert_close(weights[:2], torch.tensor([[0.5, 0.5], [torch.nan, torch.nan]]), equal_nan=True)


def test_reference_runs_and_counts_each_expert_in_use_once(monkeypatch):
    layer, calls = Layer("cpu", torch.float32, SPARSE, usage=new_usage(SPARSE.experts, "cpu")), []
    project = reference.project

    def counted(x, matrices, expert):
        calls.append((expert, len(x)))
        return project(x, matrices, expert)

    monkeypatch.setattr(reference, "project", counted)
    x, logits, rows = layer.inputs(3)
    logits[0, 0, [7, 2]], logits[0, 2, [10, 7]], rows[1] = 20, 20, PADDING_ROW
    layer.run(reference, x, logits, rows)
    assert calls[::2] == calls[1::2] == [(2, 1), (7, 2), (10, 1)]
    tokens, steps = by_expert(usage := layer.router.usage)
    assert (tokens[[2, 7, 10]].tolist(), tokens.sum(), steps.sum(), usage[STEPS]) == ([1, 2, 1], 4, 3, 1)
    assert usage[TOUCHED_IF_UNIFORM] == pytest.approx(2 + 2 * 9 / 11)


@pytest.mark.parametrize("weight_dtype", [torch.float16, torch.float32])
def test_router_logits(weight_dtype):
    experts.check_router_logits("cpu", torch.float16, weight_dtype, tokens=18, experts=20, hidden=600)


@pytest.mark.parametrize(
    ("dtype", "parts", "router"),
    [
        (torch.float32, 4, RouterArgs(num_experts=128, top_k=8, renormalize=True)),
        (torch.float16, 1, RouterArgs(num_experts=6, top_k=3, renormalize=False, num_shared=2, gates_shared=True)),
        (torch.float32, 2, RouterArgs(num_experts=5, top_k=5, renormalize=True, expert_scales=torch.arange(5.0))),
    ],
)
def test_route(dtype, parts, router):
    experts.check_route("cpu", dtype, parts, router)


@pytest.mark.parametrize(
    ("tokens", "num_experts", "top_k", "padding"),
    [(17, 9, 1, 0), (64, 3, 3, 0), (40, 4, 2, 1), (1100, 6, 3, 0.3)],
)
def test_group(tokens, num_experts, top_k, padding):
    experts.check_group("cpu", tokens, num_experts, top_k, 32, padding)


@pytest.mark.parametrize(
    ("dtype", "shape", "activation", "tokens"),
    [
        (torch.float32, ODD, "silu", 1),
        (torch.float32, ODD, "gelu_tanh", 2),
        (torch.float32, ODD, "silu", 17),
        (torch.float16, DENSE, "silu", 16),
        (torch.float16, DENSE, "gelu_tanh", 33),
        (torch.float16, DENSE, "silu", 130),
        (torch.float16, SPARSE, "silu", 5),
        (torch.float16, Shape(experts=2, top_k=1, hidden=256, inner=128), "silu", 20),
    ],
)
def test_layer(dtype, shape, activation, tokens):
    experts.check_layer(Layer("cpu", dtype, shape, activation=activation), tokens)


FORMATS = {
    "fp8 by block": fp8,
    "fp8 by channel": partial(fp8, by_block=False),
    "fp8 by block, rounded": partial(fp8, rounds_inputs=True),
    "fp8 by channel, rounded": partial(fp8, by_block=False, rounds_inputs=True),
    "fp8 with static rounding": partial(fp8, by_block=False, rounds_inputs=True, has_input_scale=True),
    "int4": int4,
    "int4 in small groups, act-order": partial(int4, group_size=16, act_order=True),
    "mxfp4": mxfp4,
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats(name):
    layer = Layer("cpu", torch.float16, RAGGED, FORMATS[name], bias=True, clamp=SwigluClamp(1.5, 1.702))
    experts.check_layer(layer, 3)


@pytest.mark.parametrize("name", ["int4 in small groups, act-order", "mxfp4"])
def test_one_token_takes_several_runs_at_a_time(name):
    experts.check_layer(Layer("cpu", torch.float16, Shape(experts=2, top_k=2, hidden=96, inner=32), FORMATS[name]), 1)
    experts.check_layer(Layer("cpu", torch.float16, Shape(experts=1, top_k=1, hidden=608, inner=32), FORMATS[name]), 1)


def test_many_pairs_by_whole_blocks_of_fp8():
    shape = Shape(experts=2, top_k=1, hidden=256, inner=256)
    experts.check_layer(Layer("cpu", torch.float16, shape, FORMATS["fp8 by block, rounded"]), 40)


@pytest.mark.parametrize("make", [fp8, int4, mxfp4])
def test_formats_in_float32(make):
    experts.check_layer(Layer("cpu", torch.float32, RAGGED, make), 1)


@pytest.mark.parametrize("tokens", [1, 3, 17])
@pytest.mark.parametrize("options", [{"num_shared": 2, "gates_shared": True}, {"part": range(1, 3)}], ids=str)
def test_shared_experts_and_a_rank_s_part(options, tokens):
    experts.check_layer(Layer("cpu", torch.float16, DENSE, **options), tokens, same_experts=tokens == 1)


@pytest.mark.parametrize(("tokens", "padding"), [(1, 0), (1, 1), (4, 1), (70, 3)])
def test_usage(tokens, padding):
    experts.check_usage(Layer("cpu", torch.float16, DENSE, num_shared=1), tokens, padding)


@pytest.mark.parametrize(("shape", "tokens"), [(SPARSE, 5), (DENSE, 40)])
def test_all_tokens_choose_the_same_experts(shape, tokens):
    experts.check_layer(Layer("cpu", torch.float32, shape), tokens, same_experts=True)


@pytest.mark.parametrize("tokens", [3, 17])
def test_tilings_of_smaller_cards(monkeypatch, tokens):
    traits = GpuTraits(num_sms=40, hopper=False, chains=False, shared_bytes=99 << 10)
    monkeypatch.setattr(cuda, "gpu_traits", lambda device: traits)
    experts.check_layer(Layer("cpu", torch.float16, DENSE), tokens)


@pytest.mark.parametrize(("shape", "tokens"), [(SPARSE, 4), (DENSE, 4), (DENSE, 17)])
def test_garbage_stays_in_its_token(shape, tokens):
    experts.check_garbage_stays_in_its_token(Layer("cpu", torch.float16, shape), tokens)


def test_no_tokens():
    experts.check_no_tokens(Layer("cpu", torch.float32, ODD))


@pytest.mark.parametrize(("tokens", "real_tokens"), [(2, 0), (5, 3), (8, 3), (17, 0), (17, 3)])
def test_only_the_experts_of_real_tokens_are_read_and_each_once(monkeypatch, tokens, real_tokens):
    layer, read, multiply = Layer("cpu", torch.float16, SPARSE), [], dense.multiply

    def counted(operands, x_rows, num_x_rows, has_pair, expert, *arguments):
        read.append(expert.handle.data.item())
        return multiply(operands, x_rows, num_x_rows, has_pair, expert, *arguments)

    monkeypatch.setattr(dense, "multiply", counted)
    x, logits, rows = layer.inputs(tokens)
    rows[real_tokens:] = PADDING_ROW
    logits[..., 4] += 20  # All tokens share this expert.
    layer.run(cuda, x, logits, rows)
    in_use = reference.route(logits, rows, layer.router)[0][:real_tokens].unique().tolist()
    assert sorted(read) == sorted(2 * in_use)


@pytest.mark.parametrize("tokens", [1, 17, 4096])
@pytest.mark.parametrize("make", [experts.dense, partial(fp8, rounds_inputs=True), int4, mxfp4])
@pytest.mark.parametrize("ops", [reference, cuda], ids=["reference", "triton"])
def test_scratch_bytes_bounds_the_peak(monkeypatch, ops, make, tokens):
    for module in (cuda, routing, grouping, dense_fp8):  # Only allocations matter, and the interpreter is slow.
        monkeypatch.setattr(module, "launch", lambda *arguments, **options: None)
    layer = Layer("cpu", torch.float32, Shape(experts=8, top_k=4, hidden=256, inner=96), make)
    x, logits, rows = layer.inputs(tokens)
    logits[..., 0] += 20  # The reference needs most when one expert has every token.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        layer.run(ops, x, logits, rows)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    peak = torch.tensor([event.nbytes() for event in events]).cumsum(0).max()
    assert x.nbytes <= peak <= ops.experts_scratch_bytes(tokens, x.itemsize, layer.router, layer.experts)
