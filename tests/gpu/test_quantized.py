"""The quantized matmuls' compiled kernels against the weights that they stand for."""

import json

import pytest
import torch

pytest.importorskip("triton")

from kvrelay.shared.kernels.triton import kernels
from kvrelay.shared.models.footprint import weight_bytes
from tests.support.models import reference_logprobs, tiny_model
from tests.support.quantized_kernels import Case, check_fp8, check_int4
from tests.support.quantized_models import WIDE, quantized_model
from tests.support.steps import Stepper, load

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("dtype", "case", "options"),
    [
        (torch.bfloat16, Case(1, 4096, 14336), {}),
        (torch.bfloat16, Case(100, 1024, 1024, gated=True, biased=True), {"static": True}),
        (torch.bfloat16, Case(2000, 4096, 4096, gated=True, biased=True), {}),
        (torch.bfloat16, Case(3, 256, 512, group=128, gated=True), {"scale_rows": 128}),
        (torch.bfloat16, Case(2000, 256, 512, group=128), {"scale_rows": 128}),
        (torch.bfloat16, Case(5, 256, 200), {"rounds": False}),
        (torch.float16, Case(5, 72, 192, group=64), {"rounds": False}),
    ],
    ids=str,
)
def test_fp8(dtype, case, options):
    if options.get("rounds", True) and not kernels.has_fp8_units(torch.device("cuda")):
        pytest.skip("this GPU has no fp8 units")
    check_fp8(kernels, "cuda", dtype, case, **options)


@pytest.mark.parametrize(
    ("dtype", "case", "options"),
    [
        (torch.bfloat16, Case(1, 4096, 14336, group=128), {}),
        (torch.float16, Case(7, 1024, 1024, group=64, gated=True, biased=True), {}),
        (torch.bfloat16, Case(200, 1024, 1024, group=128, gated=True, biased=True), {}),
        (torch.bfloat16, Case(2000, 512, 512, group=128), {}),
        (torch.float16, Case(19, 200, 160, group=32, gated=True), {}),
        (torch.bfloat16, Case(3, 72, 96, group=32), {"shuffled": True}),
    ],
    ids=str,
)
def test_int4(dtype, case, options):
    check_int4(kernels, "cuda", dtype, case, **options)


@pytest.mark.parametrize("spelling", ["modelopt-block", "gptq-act-order"])
def test_a_checkpoint_in_half_precision_is_near_transformers(spelling):
    """Neither rounds its activations."""
    model, tokens = quantized_model(spelling, **WIDE), list(range(10, 26))
    found = Stepper(load(model.folder, "cuda", torch.float16)).step([(0, tokens, len(tokens))])
    assert (found - reference_logprobs(model.dequantized, tokens)).abs().mean() < 0.03


@pytest.mark.parametrize(
    "quantization", [{"quant_method": "fp8"}, {"quant_method": "gptq", "bits": 4}], ids=["fp8", "int4"]
)
def test_loading_takes_the_packed_size_and_at_most_a_layer_more(tmp_path, quantization):
    shape = {"hidden_size": 3072, "intermediate_size": 16384, "head_dim": 128, "quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tiny_model() / "config.json").read_text()) | shape))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    decoder = load(tmp_path, "cuda", torch.bfloat16, dummy=True)
    packed = torch.cuda.memory_allocated() - before
    assert packed < 1.03 * weight_bytes(decoder.config, 2, 1)
    assert torch.cuda.max_memory_allocated() - before < packed + packed / len(decoder.layers)
