import shutil
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from kvrelay.shared.kernels.batch import AttentionArgs, LayerKv
from kvrelay.shared.kernels.cpu import kernels as cpu_kernels
from kvrelay.shared.kernels.reference import kernels as reference_kernels
from kvrelay.shared.kernels.reference.attention import Queries
from kvrelay.shared.kernels.reference.float16 import Float16Matrix, narrowed
from kvrelay.shared.kernels.spans import Spans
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


@needs_fbgemm
def test_a_matrix_in_blocks_of_rows_is_the_same_matrix():
    dense, bias, x = weight().half().float(), torch.randn(1100), torch.randn(7, 72)
    matrix = narrowed(dense, block_rows=256)
    torch.testing.assert_close(matrix.linear(x, bias), F.linear(x, dense, bias), rtol=0, atol=2e-6)
    assert torch.equal(matrix.to_dense(), dense)


def decoding(lengths):
    """The spans, a layer's KV and the Q of a step that decodes one token after each length."""
    torch.manual_seed(0)
    rows, num_pages = np.arange(len(lengths)), max(lengths) // 16 + 1
    table = torch.randperm(len(rows) * num_pages, dtype=torch.int32).view(len(rows), num_pages)
    kv = LayerKv(torch.randn(table.numel(), 2, 2, 2, 16, 32), table, layer=1)
    spans = Spans(rows=rows, starts=np.array(lengths), counts=np.ones_like(rows), offsets=rows)
    return spans, kv, torch.randn(len(rows), 6, 32)


@pytest.mark.parametrize(("window", "sizes"), [(0, [1, 9, 2]), (100, [12])])
def test_single_tokens_are_bundled_by_length_and_attend_as_in_the_reference(window, sizes):
    spans, kv, q = decoding([0, *range(600, 609), 2000, 40])
    queries, args = Queries(spans), AttentionArgs(scale=0.2, window=window)
    found = cpu_kernels.attend(q, queries, args, kv)
    torch.testing.assert_close(found, reference_kernels.attend(q, Queries(spans), args, kv))
    assert [len(bundle.tokens) for bundle in queries.bundles(window, kv, q.dtype)] == sizes


def test_attention_leaves_nothing_in_its_buffers_for_the_next_layer():
    spans, kv, q = decoding([5, 30])
    queries, args = Queries(spans), AttentionArgs(scale=0.2)
    first = cpu_kernels.attend(q, queries, args, kv)
    assert cpu_kernels.attend(q * torch.nan, queries, args, kv).isnan().all()
    assert torch.equal(cpu_kernels.attend(q, queries, args, kv), first)


def test_attention_does_not_keep_a_pool_alive():
    spans, kv, q = decoding([5])
    cpu_kernels.attend(q, Queries(spans), AttentionArgs(scale=0.2), kv)
    slabs = weakref.ref(kv.slabs)
    del kv
    assert slabs() is None
