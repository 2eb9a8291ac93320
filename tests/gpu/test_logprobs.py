"""The compiled kernels for logprobs."""

import pytest
import torch

pytest.importorskip("triton")

from kvrelay.shared.kernels.triton.logprobs import score_rows
from tests.support.logprobs import check_score_rows

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("dtype", "vocab"), [(torch.bfloat16, 128_256), (torch.float32, 49_155)], ids=str)
def test_ties_go_to_the_lowest_id_and_a_row_is_the_same_alone(dtype, vocab):
    check_score_rows(score_rows, "cuda", dtype, vocab)
