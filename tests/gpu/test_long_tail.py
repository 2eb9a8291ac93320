"""Models that transformers' classes run, over the Triton attention kernels."""

import pytest
import torch

from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.worker.long_tail import load_checked
from tests.support.models import reference_logprobs, tiny_model
from tests.support.steps import Stepper, random_tokens, worst_error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"), [("gemma2", torch.float32, 1e-3), ("gpt2", torch.float16, 0.1)], ids=str
)
def test_ragged_batches_are_close_to_transformers(family, dtype, tolerance):
    folder, sequences = tiny_model(family), random_tokens([150, 3, 70])
    stepper = Stepper(load_checked(folder, load_config(folder), torch.device("cuda"), dtype, Mesh()))
    stepper.forward.warm_up(graphs=False)
    results = stepper.ragged(sequences)
    assert worst_error(results, [reference_logprobs(folder, tokens) for tokens in sequences]) < tolerance
