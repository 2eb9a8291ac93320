"""The kernels for logprobs: the reference, and Triton's in its interpreter."""

import pytest
import torch

from kvrelay.shared.kernels.reference.logprobs import score_rows
from tests.support.logprobs import check_score_rows


def test_the_reference_gives_ties_to_the_lowest_id():
    check_score_rows(score_rows, "cpu", torch.bfloat16, vocab=1003)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy warns of the NaN.
def test_triton_gives_ties_to_the_lowest_id(interpreted):
    from kvrelay.shared.kernels.triton import logprobs

    check_score_rows(logprobs.score_rows, "cpu", torch.float16, vocab=2 * logprobs.BLOCK + 3)
