"""The compiled kernels for experts against the reference, at the shapes of real models."""

import pytest
import torch

pytest.importorskip("triton")

import triton

from kvrelay.shared.kernels.batch import PADDING_ROW
from kvrelay.shared.kernels.reference import experts as reference
from kvrelay.shared.kernels.triton import experts as cuda
from kvrelay.shared.kernels.triton.launch import compile_only
from tests.support import experts
from tests.support.experts import ODD, Layer, Shape

pytestmark = pytest.mark.gpu
LAYERS = {
    "qwen3-30b-a3b": (torch.bfloat16, Shape(experts=128, top_k=8, hidden=2048, inner=768), "silu"),
    "mixtral": (torch.bfloat16, Shape(experts=8, top_k=2, hidden=4096, inner=14336), "silu"),
    "granite": (torch.float16, Shape(experts=32, top_k=8, hidden=1024, inner=512), "silu"),
    "odd float32": (torch.float32, ODD, "gelu_tanh"),
    "odd bfloat16": (torch.bfloat16, ODD, "silu"),
}
MAX_TOKENS = 8192


@pytest.fixture(scope="module", params=LAYERS)
def layer(request):
    """A layer whose kernels are compiled as the engine compiles them: for each power of two of tokens."""
    layer = Layer("cuda", *LAYERS[request.param])
    with compile_only():
        for bits in range(MAX_TOKENS.bit_length()):
            layer.run(cuda, *layer.inputs(1 << bits))
    return layer


def test_route():
    experts.check_route("cuda", torch.float32, 128, 8, 4, True)
    experts.check_route("cuda", torch.bfloat16, 6, 3, 1, False)


@pytest.mark.parametrize(("tokens", "padding"), [(17, 0), (40, 1), (1024, 0), (5000, 0.3)])
def test_group(tokens, padding):
    experts.check_group("cuda", tokens, 128, 8, 32, padding)


def test_any_token_count_matches_the_reference_and_compiles_nothing(layer, monkeypatch):
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    for tokens in (1, 2, 3, 7, 15, 16, 17, 48, 100, 256, 300, 1025, MAX_TOKENS):
        experts.check_layer(layer, tokens)
    for tokens in (5, 16, 700):
        experts.check_layer(layer, tokens, same_experts=True)
    experts.check_no_tokens(layer)
    x, logits, rows = layer.inputs(4)
    layer.run(cuda, x[:3], logits[:, :3], rows[1:])  # A step's rows lie anywhere in its staging buffer.
    assert not compiled


@pytest.mark.parametrize("tokens", [4, 16, 200, 3000])
def test_garbage_stays_in_its_token(layer, tokens):
    experts.check_garbage_stays_in_its_token(layer, tokens)


@pytest.mark.parametrize("tokens", [1, 8, 16, 96, 2048])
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
    _, top_k, hidden, inner = layer.shape
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert 0 < peak <= reference.scratch_bytes(tokens, top_k, hidden, inner, layer.dtype.itemsize)


def test_experts_beyond_32_bit_offsets():
    layer = Layer("cuda", torch.bfloat16, Shape(experts=128, top_k=8, hidden=4096, inner=2304))
    assert layer.gate_up[: -layer.shape.top_k].numel() > 2**31
    experts.check_layer(layer, 2, same_experts=True)
