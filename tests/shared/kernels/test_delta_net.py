"""The delta net's Triton kernels against the reference, in the interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from kvrelay.shared.kernels.triton import kernels
from tests.support.delta_net import EVERY_KIND_OF_SPAN, ODD, Shape, Span, check

pytestmark = pytest.mark.usefixtures("interpreted")


@pytest.mark.parametrize(("dtype", "parts", "padded_to"), [(torch.float32, 2, None), (torch.float16, 1, 256)], ids=str)
def test_every_kind_of_span(dtype, parts, padded_to):
    check(kernels, "cpu", dtype, ODD, EVERY_KIND_OF_SPAN, parts=parts, padded_to=padded_to)


def test_keys_that_are_alike_and_a_short_convolution():
    check(kernels, "cpu", torch.float32, Shape(2, 2, 16, 16, taps=3), [Span(1, 0, 0), Span(65, 1, 1)], alike=True)
