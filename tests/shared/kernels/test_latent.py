"""Latent attention's Triton kernels against the reference, in the interpreter."""

import pytest
import torch

if torch.cuda.is_available():
    pytest.skip("tests/gpu checks the compiled kernels, and a process cannot have both kinds", allow_module_level=True)
pytest.importorskip("triton")

from tests.support import latent
from tests.support.kernels import FP8

pytestmark = pytest.mark.usefixtures("interpreted")
CASES = {
    "plain": (torch.float16, latent.Sizes()),
    "fp8, small pages": (torch.float16, latent.Sizes(kv_dtype=FP8, page=4, query=0)),
    "two blocks of heads": (torch.float32, latent.Sizes(heads=18, interleaved=False)),
}


@pytest.mark.parametrize("case", CASES)
def test_store_latents(case):
    latent.check_store("cpu", *CASES[case])


@pytest.mark.parametrize("case", CASES)
def test_both_forms_of_attention(case):
    dtype, sizes = CASES[case]
    assert min(latent.check_attention("cpu", dtype, [(0, 1), (63, 1), (200, 1), (0, 3), (290, 2)], sizes)) > 1
