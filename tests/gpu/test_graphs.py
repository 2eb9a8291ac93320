import gc

import pytest
import torch

from kvrelay.shared.engine.execution.graphs import capture
from kvrelay.shared.kernels.step_input import StepShape

pytestmark = pytest.mark.gpu
KEY = StepShape(1, 0, decodes_only=True), ()


def test_graphs_that_become_garbage_during_a_capture_do_not_break_it():
    ones = torch.ones(4, device="cuda")
    earlier = [capture({KEY: lambda: lambda: ones + 1})]

    def launch():
        if torch.cuda.is_current_stream_capturing():
            circle = [earlier.pop()]
            circle.append(circle)
            del circle
            _enough_for_a_collection = [[] for _ in range(3 * gc.get_threshold()[0])]
        return ones * 3

    assert capture({KEY: lambda: launch})[KEY].result.tolist() == [3] * 4
    assert gc.isenabled()
