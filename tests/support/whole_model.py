"""One short prompt through a loaded model, on one rank or several, against transformers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from tests.support.models import reference_logprobs
from tests.support.steps import Stepper

TOKENS = list(range(10, 80))  # They are more than the tiny models' windows.


def outputs(decoder):
    return Stepper(decoder).step([(0, TOKENS, len(TOKENS))])


def on_ranks(decoders):
    """Ranks are threads here, so that no process group is needed."""
    barrier, terms = threading.Barrier(len(decoders), timeout=60), {}

    def all_reduce(tensor):
        terms[threading.get_ident()] = tensor.clone()
        barrier.wait()
        tensor.copy_(sum(terms.values()))
        barrier.wait()

    with mock.patch.object(torch.distributed, "all_reduce", all_reduce), ThreadPoolExecutor(len(decoders)) as pool:
        return next(pool.map(outputs, decoders))


def assert_matches(found, folder):
    torch.testing.assert_close(found, reference_logprobs(folder, TOKENS), atol=5e-4, rtol=0)
