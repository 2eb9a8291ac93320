"""The delta net's compiled kernels against the reference, at Qwen3.5's shape."""

import pytest
import torch

pytest.importorskip("triton")

from kvrelay.shared.kernels.triton import kernels
from tests.support.delta_net import EVERY_KIND_OF_SPAN, Shape, Span, check

pytestmark = pytest.mark.gpu
QWEN = Shape(key_heads=16, value_heads=32, key_dim=128, value_dim=128)


@pytest.mark.parametrize(("dtype", "shape"), [(torch.bfloat16, QWEN), (torch.float32, Shape(1, 2, 12, 24))], ids=str)
def test_every_kind_of_span(dtype, shape):
    check(kernels, "cuda", dtype, shape, EVERY_KIND_OF_SPAN, padded_to=256)


@pytest.mark.parametrize("alike", [False, True])
def test_a_long_prompt(alike):
    check(kernels, "cuda", torch.bfloat16, QWEN, [Span(8192, 0, 0, stops={4096: 1})], alike=alike)
