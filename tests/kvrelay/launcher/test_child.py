import contextlib
import sys
import time

import pytest

from kvrelay.launcher.child import Child
from kvrelay.launcher.group import doomed_group
from kvrelay.launcher.plan import Service
from kvrelay.shared.errors import StartupError
from kvrelay.shared.rpc import ready_pipe
from kvrelay.shared.rpc.settings import ServerSettings
from kvrelay.shared.worker.settings import WorkerSettings
from tests.support.programs import wait_until

READY_THEN_HANGS = (
    f"import runpy, time; runpy.run_path({ready_pipe.__file__!r})['ReadySender']().send(); time.sleep(600)"
)


@pytest.fixture
def child_running(monkeypatch):
    """Makes a child that runs some Python, and a list of the times at which it is started."""
    starts = {}

    def invocation(service):
        starts[service.command].append(time.monotonic())
        return [sys.executable, "-S", "-c", service.name], {}

    def make(code, command="decode", settings=None):
        starts[command] = []
        child = Child(Service(code, command, settings or ServerSettings()), group, None)
        return children.enter_context(contextlib.closing(child)), starts[command]

    monkeypatch.setattr(Service, "invocation", invocation)
    with doomed_group() as group, contextlib.ExitStack() as children:
        yield make


@pytest.mark.parametrize(("status", "tries"), [(2, 1), (1, 3)])
def test_a_child_that_never_gets_ready_ends_the_launcher(child_running, status, tries):
    child, starts = child_running(f"raise SystemExit({status})")
    with pytest.raises(StartupError, match=rf"could not start \(status {status}\)"):
        wait_until(child.tend, "the launcher to give up")
    assert len(starts) == tries


def test_a_child_that_has_been_ready_is_restarted_with_growing_delays(child_running):
    child, starts = child_running("raise SystemExit(2)")
    child.has_been_ready = True
    wait_until(lambda: child.tend() or len(starts) == 4, "three restarts")
    assert starts[3] - starts[2] >= 1


def test_a_worker_that_stays_unready_is_replaced_and_a_front_door_is_not(child_running):
    door, door_starts = child_running(READY_THEN_HANGS, "tokenizer", ServerSettings(drain_seconds=0))
    wait_until(lambda: door.tend() or door.has_been_ready, "the front door to be ready")
    worker, starts = child_running(READY_THEN_HANGS, "decode", WorkerSettings(stuck_seconds=0.1, drain_seconds=0))
    wait_until(lambda: door.tend() or worker.tend() or len(starts) == 2, "the worker to be replaced")
    assert door.is_running and len(door_starts) == 1
