"""The compiled kernels for experts against the reference, at the shapes of real models."""

from functools import partial

import pytest
import torch

pytest.importorskip("triton")

import triton

from kvrelay.shared.kernels.batch import PADDING_ROW
from kvrelay.shared.kernels.routing import ExpertGroups, RouterArgs, Scoring, SwigluClamp
from kvrelay.shared.kernels.triton.experts import layer as cuda
from kvrelay.shared.kernels.triton.launch import compile_only
from tests.support import experts
from tests.support.experts import ODD, Layer, Shape, fp8, int4, mxfp4

pytestmark = pytest.mark.gpu
QWEN3 = Shape(experts=128, top_k=8, hidden=2048, inner=768)
QWEN3_5 = Shape(experts=256, top_k=8, hidden=2048, inner=512)
GPT_OSS = Shape(experts=32, top_k=4, hidden=2880, inner=2880)
SMALL = Shape(experts=8, top_k=2, hidden=416, inner=288)
LAYERS = {
    "qwen3-30b-a3b": partial(Layer, "cuda", torch.bfloat16, QWEN3),
    "qwen3-30b-a3b in int4": partial(Layer, "cuda", torch.bfloat16, QWEN3, int4),
    "qwen3.5-35b-a3b in fp8": partial(
        Layer, "cuda", torch.bfloat16, QWEN3_5, partial(fp8, rounds_inputs=True), num_shared=1, gates_shared=True
    ),
    "gpt-oss-20b": partial(Layer, "cuda", torch.bfloat16, GPT_OSS, mxfp4, bias=True, clamp=SwigluClamp(7.0, 1.702)),
    "odd float32": partial(Layer, "cuda", torch.float32, ODD, activation="gelu_tanh"),
}
# These are checked at two sizes only, since compiling is what a test costs.
RARER_LAYERS = {
    "odd": partial(Layer, "cuda", torch.bfloat16, ODD, part=range(2, 4)),
    "fp8 unrounded": partial(Layer, "cuda", torch.bfloat16, SMALL, fp8),
    "fp8 by channel": partial(Layer, "cuda", torch.float16, SMALL, partial(fp8, by_block=False, rounds_inputs=True)),
    "int4 act-order": partial(Layer, "cuda", torch.float16, SMALL, partial(int4, group_size=32, act_order=True)),
    "mxfp4 in float16": partial(Layer, "cuda", torch.float16, SMALL, mxfp4),
}
MAX_TOKENS = 8192


def compiled_for(layer, token_counts):
    with compile_only():
        for tokens in token_counts:
            layer.run(cuda, *layer.inputs(tokens))
    return layer


@pytest.fixture(scope="module", params=LAYERS)
def layer(request):
    """A layer whose kernels are compiled as the engine compiles them: for each power of two of tokens."""
    return compiled_for(LAYERS[request.param](), [1 << bits for bits in range(MAX_TOKENS.bit_length())])


@pytest.mark.parametrize("name", RARER_LAYERS)
def test_rarer_formats(name):
    layer = compiled_for(RARER_LAYERS[name](), (1, 100))
    experts.check_layer(layer, 1)
    experts.check_layer(layer, 100)


def test_router_logits():
    experts.check_router_logits("cuda", torch.bfloat16, torch.bfloat16, tokens=100, experts=32, hidden=2880)
    experts.check_router_logits("cuda", torch.bfloat16, torch.float32, tokens=3, experts=64, hidden=2048)


def test_route():
    experts.check_route("cuda", torch.float32, 4, RouterArgs(num_experts=128, top_k=8, renormalize=True))
    experts.check_route("cuda", torch.bfloat16, 1, RouterArgs(num_experts=6, top_k=3, renormalize=False))


def test_deepseek_s_routing():
    bias, groups = torch.linspace(-0.2, 0.2, 64, device="cuda"), ExpertGroups(number=8, kept=3, ranked_by=2)
    routing = {"scoring": Scoring.SIGMOID, "choice_bias": bias, "groups": groups, "scale": 2.5, "num_shared": 1}
    layer = compiled_for(Layer("cuda", torch.bfloat16, Shape(64, 6, 256, 128), **routing), (1, 16))
    experts.check_layer(layer, 1)
    experts.check_layer(layer, 16)


@pytest.mark.parametrize("tokens", [1, 5, 700])
def test_usage(tokens):
    experts.check_usage(Layer("cuda", torch.bfloat16, SMALL), tokens, padding=tokens // 4)


@pytest.mark.parametrize(("tokens", "padding"), [(17, 0), (40, 1), (1024, 0), (5000, 0.3)])
def test_group(tokens, padding):
    experts.check_group("cuda", tokens, 128, 8, 32, padding)


def test_any_token_count_matches_the_reference_and_compiles_nothing(layer, monkeypatch):
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    for tokens in (1, 2, 7, 16, 17, 100, 256, 1025, MAX_TOKENS):
        experts.check_layer(layer, tokens)
    for tokens in (5, 700):
        experts.check_layer(layer, tokens, same_experts=True)
    experts.check_no_tokens(layer)
    x, logits, rows = layer.inputs(4)
    layer.run(cuda, x[:3], logits[:, :3], rows[1:])  # A step's rows lie anywhere in its staging buffer.
    assert not compiled


@pytest.mark.parametrize("tokens", [4, 16, 200, 3000])
def test_garbage_stays_in_its_token(layer, tokens):
    experts.check_garbage_stays_in_its_token(layer, tokens)


@pytest.mark.parametrize("tokens", [1, 8, 96])
def test_a_graph_replays_with_other_routing_and_padding(layer, tokens):
    x, logits, rows = captured_inputs = layer.inputs(tokens)
    layer.run(cuda, *captured_inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # A capture fails if the host waits for the device.
        parts = layer.run(cuda, *captured_inputs)
    for real_tokens in (tokens, 1, (tokens + 1) // 2):
        for captured, fresh in zip(captured_inputs, layer.inputs(tokens), strict=True):
            captured.copy_(fresh)
        x[real_tokens:], logits[:, real_tokens:], rows[real_tokens:] = torch.nan, torch.nan, PADDING_ROW
        graph.replay()
        layer.assert_matches_reference(parts, *captured_inputs)
        assert torch.equal(parts[:, :real_tokens], layer.run(cuda, *captured_inputs)[:, :real_tokens])


@pytest.mark.parametrize("tokens", [1, MAX_TOKENS])
def test_no_host_sync_and_no_more_memory_than_scratch_bytes(layer, tokens):
    inputs = layer.inputs(tokens)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer.run(cuda, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert 0 < peak <= cuda.experts_scratch_bytes(tokens, layer.dtype.itemsize, layer.router, layer.experts)


def test_experts_beyond_32_bit_offsets():
    layer = Layer("cuda", torch.bfloat16, Shape(experts=128, top_k=8, hidden=4096, inner=2304))
    assert layer.experts.gate_up.values[: -layer.shape.top_k].numel() > 2**31
    experts.check_layer(layer, 2, same_experts=True)
