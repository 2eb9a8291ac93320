"""The adapters' kernels, and whole steps through graphs and eagerly, against the reference that matches peft."""

import pytest
import torch

from benchmarks.adapters import write_adapter
from tests.support.adapters import adapted_stepper, check_kernels
from tests.support.models import tiny_model
from tests.support.steps import load, random_tokens

pytest.importorskip("triton")

from tests.support.kernels import forbid_compiling_and_waiting

pytestmark = pytest.mark.gpu
WIDE = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2}


@pytest.mark.parametrize("num_tokens", [3, 200, 2048])
@pytest.mark.parametrize(
    ("dtype", "inputs", "widths", "parts_dtype"),
    [
        (torch.bfloat16, 4096, [4096, 1024, 1024], torch.float32),
        (torch.bfloat16, 14336, [4096], torch.bfloat16),
        (torch.float16, 2100, [300, 300], torch.float16),
    ],
    ids=str,
)
def test_kernels_match_the_reference(num_tokens, dtype, inputs, widths, parts_dtype):
    check_kernels("cuda", dtype, num_tokens, inputs, widths, parts_dtype)


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"), [({}, torch.float32, 1e-3), ({**WIDE, "head_dim": 128}, torch.float16, 0.03)]
)
def test_steps_mix_adapters_without_compiling_or_waiting(shape, dtype, tolerance, tmp_path, monkeypatch):
    model = tiny_model("qwen3", **shape)
    folders = [*(write_adapter(model, tmp_path / str(rank), rank, rank) for rank in (16, 5, 40)), None]
    sizes = {"num_pages": 512, "max_rows": 160, "max_batch_tokens": 8192}
    on_cpu, on_gpu = (adapted_stepper(each, folders, **sizes) for each in (load(model), load(model, "cuda", dtype)))
    on_gpu.forward.warm_up()
    forbid_compiling_and_waiting(on_gpu, monkeypatch)
    # The longest sequence has no adapter, so the last steps take the base model's graphs.
    for lengths, chunks in [([700, 63, 900, 2000, 1, 65], (1, 1, 5, 64, 600)), ([*range(1, 21)] + [3] * 130, (1,))]:
        results = []
        for stepper in (on_cpu, on_gpu):
            stepper.reset()
            results.append(stepper.ragged(random_tokens(lengths), chunks=chunks))
        expected, found = results
        assert torch.stack([(found[key] - expected[key]).abs().mean() for key in expected]).max() < tolerance
