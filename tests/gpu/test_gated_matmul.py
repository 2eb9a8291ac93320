import pytest
import torch

from kvrelay.shared.kernels.batch import Activation
from tests.support.gated_matmul import check_gated_matmul

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("dtype", "activation"), list(zip((torch.bfloat16, torch.float16), Activation, strict=True)))
def test_ragged_tiles_and_a_short_last_band(dtype, activation):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("it needs the tensor memory accelerator")
    check_gated_matmul("cuda", dtype, tokens=2200, outputs=3080, inputs=520, activation=activation)
