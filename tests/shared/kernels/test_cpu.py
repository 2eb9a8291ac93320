import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from kvrelay.shared.kernels.reference import kernels as reference_kernels
from kvrelay.shared.kernels.reference.float16 import Float16Matrix, narrowed
from tests.support.models import reference_logprobs, tiny_model
from tests.support.steps import Stepper, load, random_tokens, worst_error

needs_fbgemm = pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="needs AVX2")


def weight(scale=0.02):
    return torch.randn(1100, 72, generator=torch.Generator().manual_seed(0)) * scale


@needs_fbgemm
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("num_tokens", [0, 1, 7, 300])
def test_sixteen_bit_weights_are_narrowed_and_multiply_as_in_float32(stored, num_tokens):
    dense, bias, x = weight().to(stored).float(), torch.randn(1100), torch.randn(num_tokens, 2, 72)[:, 0]
    matrix = narrowed(dense)
    assert isinstance(matrix, Float16Matrix)
    torch.testing.assert_close(matrix.linear(x, bias), F.linear(x, dense, bias), rtol=0, atol=2e-6)
    torch.testing.assert_close(matrix.to_dense(), dense, rtol=0, atol=2**-25)


@pytest.mark.parametrize("odd_value", [0.0123456789, 2.0**16, torch.inf, torch.nan])
def test_one_weight_that_float16_would_change_keeps_all_in_float32(odd_value):
    dense = weight().bfloat16().float()
    dense[-1, -1] = odd_value
    assert narrowed(dense) is dense


def test_bfloat16_weights_that_are_too_small_for_float16_stay_in_float32():
    dense = weight(scale=1e-6).bfloat16().float()
    assert narrowed(dense) is dense


@needs_fbgemm
@pytest.mark.parametrize("family", ["qwen2", "gemma3"])
def test_a_bfloat16_checkpoint_is_narrowed_and_matches_transformers_in_float32(tmp_path, family):
    folder = shutil.copytree(tiny_model(family), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / "model.safetensors")
    decoder, sequences = load(folder), random_tokens((1, 17, 90))
    assert isinstance(decoder.layers[0].feed_forward.linears["down"].weight, Float16Matrix)
    references = [reference_logprobs(folder, tokens) for tokens in sequences]
    assert worst_error(Stepper(decoder).ragged(sequences), references) < 5e-4


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_steps_that_only_decode_match_the_reference(family):
    sequences = random_tokens((3, 33, 70))
    found, expected = (
        Stepper(load(tiny_model(family), kernels=kernels)).ragged(sequences, chunks=(1,))
        for kernels in (None, reference_kernels)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
