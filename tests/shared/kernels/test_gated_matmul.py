import pytest
import torch

from kvrelay.shared.kernels.batch import Activation
from tests.support.gated_matmul import check_gated_matmul


@pytest.mark.parametrize("activation", Activation)
def test_ragged_tiles_and_a_short_last_band(activation, monkeypatch, interpreted):
    from kvrelay.shared.kernels.triton import gated_matmul

    for name, size in {"_TILE_TOKENS": 16, "_TILE_OUTPUTS": 16, "_BAND": 4}.items():
        monkeypatch.setattr(gated_matmul, name, size)
    check_gated_matmul("cpu", torch.float16, tokens=90, outputs=56, inputs=72, activation=activation)


@pytest.mark.parametrize(
    ("tokens", "outputs", "dtype", "pays"),
    [
        (513, 2048, torch.bfloat16, True),
        (512, 8192, torch.bfloat16, False),
        (513, 1024, torch.bfloat16, False),
        (513, 2052, torch.bfloat16, False),
        (513, 2048, torch.float32, False),
    ],
)
def test_it_takes_only_large_aligned_matmuls_in_half_precision(tokens, outputs, dtype, pays, interpreted):
    from kvrelay.shared.kernels.triton.gated_matmul import fusing_pays

    assert fusing_pays(torch.empty(tokens, 64, dtype=dtype), torch.empty(2 * outputs, 64, dtype=dtype)) == pays
