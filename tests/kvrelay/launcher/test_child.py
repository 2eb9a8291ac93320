import sys
import time

import pytest

from kvrelay.launcher.child import Child
from kvrelay.launcher.group import doomed_group
from kvrelay.launcher.plan import Service
from kvrelay.shared.errors import StartupError
from kvrelay.shared.rpc.settings import ServerSettings
from tests.support.programs import free_port, wait_until


@pytest.fixture
def child_that_exits(monkeypatch):
    """Makes a child that exits with a given status, and a list of the times at which it is started."""
    starts = []

    def make(status):
        def invocation(_):
            starts.append(time.monotonic())
            return [sys.executable, "-S", "-c", f"raise SystemExit({status})"], {}

        monkeypatch.setattr(Service, "invocation", invocation)
        return Child(Service("decode-0", "decode", ServerSettings(http_port=free_port())), group, None), starts

    with doomed_group() as group:
        yield make


@pytest.mark.parametrize(("status", "tries"), [(2, 1), (1, 3)])
def test_a_child_that_never_gets_ready_ends_the_launcher(child_that_exits, status, tries):
    child, starts = child_that_exits(status)
    with pytest.raises(StartupError, match=rf"decode-0 could not start \(status {status}\)"):
        wait_until(child.tend, "the launcher to give up")
    assert len(starts) == tries


def test_a_child_that_has_been_ready_is_restarted_with_growing_delays(child_that_exits):
    child, starts = child_that_exits(2)
    child.has_been_ready = True
    wait_until(lambda: child.tend() or len(starts) == 4, "three restarts")
    child.kill()
    assert starts[3] - starts[2] >= 1
