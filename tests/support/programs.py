"""Outside programs, ports and waiting: what tests with real processes share."""

import fcntl
import os
import shutil
import socket
import tempfile
import time
from pathlib import Path

import pytest


def require_program(name):
    """The program's path. Without it the test is skipped, except in CI, which must run everything."""
    if path := shutil.which(name):
        return path
    if os.environ.get("CI"):
        pytest.fail(f"{name} is not installed, and CI may not skip its tests")
    pytest.skip(f"{name} is not installed")


def free_port():
    """A port that no other test process is handed, below the range that outgoing connections take theirs from."""
    with open(Path(tempfile.gettempdir()) / f"kvrelay-test-ports-{os.getuid()}", "a+") as counter:
        fcntl.flock(counter, fcntl.LOCK_EX)
        counter.seek(0)
        turn = int(counter.read() or 0)
        while True:
            turn += 1
            port = 12000 + turn % 9000
            try:
                socket.create_server(("127.0.0.1", port)).close()
            except OSError:
                continue
            counter.truncate(0)
            counter.write(str(turn))
            return port


def wait_until(condition, what, seconds=60):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return value
