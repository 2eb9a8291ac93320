import contextlib
import itertools

import pytest

from tests.support.peers import lift_other_time_limits, running_host, set_time_limits


@pytest.fixture
async def start_host(tmp_path, monkeypatch):
    """Hosts that are patient with their peers, since the machine may be loaded. Each has a backend of its own."""
    set_time_limits(monkeypatch, 20)
    lift_other_time_limits(monkeypatch)
    numbers = itertools.count()
    async with contextlib.AsyncExitStack() as exits:
        yield lambda **options: exits.enter_async_context(running_host(tmp_path / str(next(numbers)), **options))
