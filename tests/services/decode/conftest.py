import contextlib

import pytest

from kvrelay.shared.grammar.fork_server import ForkServer
from tests.support.models import tiny_model


@pytest.fixture
def fork_server():
    with contextlib.closing(ForkServer(str(tiny_model()), None)) as server:
        yield server
