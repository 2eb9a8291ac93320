"""Latent attention's Triton kernels against the reference, in the interpreter."""

import pytest
import torch

if torch.cuda.is_available():
    pytest.skip("tests/gpu checks the compiled kernels, and a process cannot have both kinds", allow_module_level=True)
pytest.importorskip("triton")

from kvrelay.shared.kernels.reference import latent_expanded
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


@pytest.mark.parametrize(("key", "value"), [(128, 128), (192, 256)])
def test_long_spans_of_the_published_sizes_a_few_heads_at_a_time(key, value, monkeypatch):
    monkeypatch.setattr(latent_expanded, "EXPANDED_KEYS", 150)
    monkeypatch.setattr(latent_expanded, "attend_expanded", None)  # Triton's own kernel must serve these.
    sizes = latent.Sizes(heads=3, latent=64, key=key, rope=64, value=value)
    latent.check_attention("cpu", torch.float16, [(5, 1), (70, 131)], sizes)
