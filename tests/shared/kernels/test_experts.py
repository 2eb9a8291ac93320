"""The reference for experts against a plain loop, and the Triton kernels against the reference, in the interpreter."""

import pytest
import torch
import torch.nn.functional as F

if torch.cuda.is_available():
    pytest.skip("tests/gpu checks the compiled kernels, and a process cannot have both kinds", allow_module_level=True)
pytest.importorskip("triton")

from kvrelay.shared.kernels.batch import PADDING_ROW
from kvrelay.shared.kernels.reference import experts as reference
from kvrelay.shared.kernels.routing import RouterArgs
from kvrelay.shared.kernels.triton import experts as cuda
from kvrelay.shared.kernels.triton import routing
from kvrelay.shared.kernels.triton.launch import GpuTraits
from tests.support import experts
from tests.support.experts import ODD, Layer, Shape

# The interpreter computes with NumPy, which warns of the NaNs that these tests feed it.
pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
ACTIVATIONS = {"silu": F.silu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}
# The interpreter's time goes by the number of programs, so these shapes make one program for each tile.
SPARSE = Shape(experts=11, top_k=2, hidden=32, inner=16)
DENSE = Shape(experts=3, top_k=2, hidden=32, inner=16)


@pytest.mark.parametrize(("activation", "renormalize"), [("silu", True), ("gelu_tanh", False)])
def test_reference_matches_a_loop_over_tokens(activation, renormalize):
    layer = Layer("cpu", torch.float32, ODD)
    x, logit_parts = torch.randn(11, ODD.hidden), torch.randn(2, 11, ODD.experts)
    expected = torch.zeros_like(x)
    for token, logits in enumerate(logit_parts.sum(0)):
        weights, chosen = logits.softmax(0).topk(ODD.top_k)
        for weight, expert in zip(weights / weights.sum() if renormalize else weights, chosen, strict=True):
            gate, up = (layer.gate_up[expert] @ x[token]).chunk(2)
            expected[token] += weight * (layer.down[expert] @ (ACTIVATIONS[activation](gate) * up))
    routed = reference.route(logit_parts, None, RouterArgs(top_k=ODD.top_k, renormalize=renormalize))
    torch.testing.assert_close(reference.run_experts(x, *routed, layer.gate_up, layer.down, activation)[0], expected)


def test_reference_routes_ties_nan_and_padding():
    logits = torch.tensor([[[0.0, 1, 1, 1], [0, torch.nan, 0, 0], [torch.nan] * 4]])
    expert_ids, weights = reference.route(
        logits, torch.tensor([3, 0, PADDING_ROW]), RouterArgs(top_k=2, renormalize=True)
    )
    assert expert_ids.tolist() == [[1, 2], [0, 1], [-1, -1]]
    torch.testing.assert_close(weights, torch.tensor([[0.5, 0.5], [torch.nan, torch.nan], [0, 0]]), equal_nan=True)


def test_reference_runs_each_expert_in_use_once(monkeypatch):
    layer, tokens_by_call, gated_linear = Layer("cpu", torch.float32, SPARSE), [], reference.gated_linear

    def counted(x, *arguments):
        tokens_by_call.append(len(x))
        return gated_linear(x, *arguments)

    monkeypatch.setattr(reference, "gated_linear", counted)
    expert_ids = torch.tensor([[7, 2], [-1, -1], [10, 7]], dtype=torch.int32)
    x = torch.randn(3, SPARSE.hidden)
    reference.run_experts(x, expert_ids, torch.ones(3, 2), layer.gate_up, layer.down, "silu")
    assert tokens_by_call == [1, 2, 1]


@pytest.mark.parametrize(
    ("dtype", "num_experts", "top_k", "parts", "renormalize"),
    [(torch.float32, 128, 8, 4, True), (torch.float16, 6, 3, 1, False), (torch.float32, 5, 5, 2, True)],
)
def test_route(dtype, num_experts, top_k, parts, renormalize):
    experts.check_route("cpu", dtype, num_experts, top_k, parts, renormalize)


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
        (torch.float16, SPARSE, "silu", 5),
        (torch.float16, Shape(experts=2, top_k=1, hidden=256, inner=128), "silu", 20),
    ],
)
def test_layer(dtype, shape, activation, tokens):
    experts.check_layer(Layer("cpu", dtype, shape, activation), tokens)


@pytest.mark.parametrize(("shape", "tokens"), [(SPARSE, 5), (DENSE, 40)])
def test_all_tokens_choose_the_same_experts(shape, tokens):
    experts.check_layer(Layer("cpu", torch.float32, shape), tokens, same_experts=True)


@pytest.mark.parametrize("tokens", [3, 17])
def test_tilings_of_smaller_cards(monkeypatch, tokens):
    traits = GpuTraits(num_sms=40, hopper=False, chains=False, shared_bytes=64 << 10)
    monkeypatch.setattr(cuda, "gpu_traits", lambda device: traits)
    experts.check_layer(Layer("cpu", torch.float16, DENSE), tokens)


@pytest.mark.parametrize(("shape", "tokens"), [(SPARSE, 4), (DENSE, 4), (DENSE, 17)])
def test_garbage_stays_in_its_token(shape, tokens):
    experts.check_garbage_stays_in_its_token(Layer("cpu", torch.float16, shape), tokens)


def test_no_tokens():
    experts.check_no_tokens(Layer("cpu", torch.float32, ODD))


@pytest.mark.parametrize(("tokens", "real_tokens"), [(2, 0), (5, 3), (8, 3), (17, 0), (17, 3)])
def test_only_the_experts_of_real_tokens_are_read_and_each_once(monkeypatch, tokens, real_tokens):
    layer, matrices_read, multiply = Layer("cpu", torch.float16, SPARSE), [], cuda._multiply

    def counted(x, x_rows, has_pair, matrix, *arguments):
        matrices_read.append(matrix.handle.data.item())
        return multiply(x, x_rows, has_pair, matrix, *arguments)

    monkeypatch.setattr(cuda, "_multiply", counted)
    x, logits, rows = layer.inputs(tokens)
    rows[real_tokens:] = PADDING_ROW
    logits[..., 4] += 20  # All tokens share this expert.
    layer.run(cuda, x, logits, rows)
    in_use = reference.route(logits, rows, RouterArgs(top_k=SPARSE.top_k, renormalize=True))[0][:real_tokens].unique()
    expected = [matrices[expert].data_ptr() for matrices in (layer.gate_up, layer.down) for expert in in_use]
    assert sorted(matrices_read) == sorted(expected)


@pytest.mark.parametrize("tokens", [1, 16, 17, 300, 8192])
@pytest.mark.parametrize("ops", [reference, cuda], ids=["reference", "triton"])
def test_scratch_bytes_bounds_the_peak(monkeypatch, ops, tokens):
    for module in (cuda, routing):  # Only the allocations matter here, and the interpreter would take minutes.
        monkeypatch.setattr(module, "launch", lambda *arguments, **options: None)
    shape = Shape(experts=16, top_k=4, hidden=256, inner=96)
    layer = Layer("cpu", torch.float32, shape)
    x, logits, rows = layer.inputs(tokens)
    logits[..., 0] += 20  # The reference needs most when one expert has every token.
    routed = reference.route(logits, rows, RouterArgs(top_k=shape.top_k, renormalize=True))
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        ops.run_experts(x, *routed, layer.gate_up, layer.down, "silu")
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    peak = torch.tensor([event.nbytes() for event in events]).cumsum(0).max()
    assert x.nbytes <= peak <= reference.scratch_bytes(tokens, shape.top_k, shape.hidden, shape.inner, x.itemsize)
