"""Whole steps on the GPU, through graphs and eagerly, against transformers."""

import pytest
import torch

from tests.support.models import FAMILIES, reference_logprobs, tiny_model
from tests.support.steps import Stepper, grouped_steps, load, random_tokens

pytest.importorskip("triton")

from tests.support.kernels import forbid_compiling_and_waiting

pytestmark = pytest.mark.gpu
# Wide enough for the tuned matmuls and attention tiles.
WIDE = {
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
}


def errors(folder, dtype, monkeypatch, **options):
    """Each output's mean logprob error, over steps of all kinds, none of which may compile or wait for the device."""
    stepper = Stepper(load(folder, "cuda", dtype), num_pages=512, max_rows=160, max_batch_tokens=8192, **options)
    stepper.forward.warm_up()
    assert stepper.pool.slabs.float().isnan().all()
    forbid_compiling_and_waiting(stepper, monkeypatch)
    found = []
    for lengths, chunks in [([1, 63, 64, 65, 2000, 700], (1, 1, 5, 64, 600)), ([*range(1, 40)] + [3] * 110, (1,))]:
        stepper.reset()
        sequences = random_tokens(lengths)
        references = [reference_logprobs(folder, tokens) for tokens in sequences]
        results = stepper.ragged(sequences, chunks=chunks)
        found += [(logprobs - references[row][at]).abs().mean() for (row, at), logprobs in results.items()]
    return torch.stack(found)


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_matches_transformers(family, monkeypatch):
    assert errors(tiny_model(family), torch.float32, monkeypatch).max() < 1e-3


@pytest.mark.parametrize(
    ("family", "dtype", "kv_dtype", "tolerance"),
    [
        ("qwen3", torch.float16, None, 0.02),
        ("gemma3", torch.bfloat16, None, 0.15),
        ("mistral", torch.float16, None, 0.05),  # without normed Q and K, its scores are larger
        ("qwen3", torch.bfloat16, "fp8", 0.6),
    ],
    ids=str,
)
def test_half_precision_is_close(family, dtype, kv_dtype, tolerance, monkeypatch):
    assert errors(tiny_model(family, **WIDE), dtype, monkeypatch, page_size=64, kv_dtype=kv_dtype).max() < tolerance


@pytest.mark.parametrize("graphs", [True, False])
def test_shared_prefixes_are_close(graphs, monkeypatch):
    folder = tiny_model("qwen3", **WIDE)
    stepper = Stepper(load(folder, "cuda", torch.float16), page_size=64, num_pages=512, max_rows=160)
    stepper.forward.warm_up(graphs=graphs)
    forbid_compiling_and_waiting(stepper, monkeypatch)
    if graphs:
        monkeypatch.setattr(stepper.decoder, "forward", lambda _: pytest.fail("a step had no graph"))
    sequences, results = grouped_steps(stepper, [(34, 256), (2, 512), (3, 320)])
    references = [reference_logprobs(folder, tokens) for tokens in sequences]
    assert all((found - references[row][at]).abs().mean() < 0.02 for (row, at), found in results.items())


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "qwen3_5_moe"])
def test_a_narrow_models_prefill_worker_replays_a_graph_for_a_full_step(family, monkeypatch):
    folder, sequences = tiny_model(family), random_tokens([2001, 1400, 500, 130])
    stepper = Stepper(load(folder, "cuda"), num_pages=512, max_batch_tokens=4096)
    stepper.forward.warm_up()
    forbid_compiling_and_waiting(stepper, monkeypatch)
    monkeypatch.setattr(stepper.decoder, "forward", lambda _: pytest.fail("a step had no graph"))
    stepper.step([(row, tokens[:-1], 0) for row, tokens in enumerate(sequences)])
    found = stepper.step([(row, tokens[-1:], 1) for row, tokens in enumerate(sequences)])
    expected = torch.stack([reference_logprobs(folder, tokens)[-1] for tokens in sequences])
    assert (found - expected).abs().mean(-1).max() < 1e-3


def test_dummy_weights_are_the_same_on_every_device():
    on_gpu, on_cpu = (load(tiny_model(), device, torch.bfloat16, dummy=True) for device in ("cuda", "cpu"))
    weights = [decoder.layers[1].feed_forward.linears["down"].weight.cpu() for decoder in (on_gpu, on_cpu)]
    assert torch.equal(*weights)
