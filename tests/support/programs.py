"""Outside programs, ports and waiting: what tests with real processes share."""

import contextlib
import fcntl
import functools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.checkout import REPOSITORY


class Program:
    """A process that a test can kill and freeze. Subclasses set `popen` when they start it."""

    popen = None

    @property
    def running(self):
        return self.popen is not None and self.popen.poll() is None

    def kill(self):
        if self.popen:
            self.popen.kill()
            self.popen.wait()

    def freeze(self):
        self.popen.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.popen.send_signal(signal.SIGCONT)


def require_program(name):
    """The program's path."""
    return shutil.which(name) or skip_without(name)


def skip_without(name):
    """Skips the test, except in CI, which must run everything."""
    if os.environ.get("CI"):
        pytest.fail(f"{name} is not installed, and CI may not skip its tests")
    pytest.skip(f"{name} is not installed")


@functools.cache
def find_compose():
    """Its command, or None. Debian's version 1 cannot read the files, so .ci/run puts a current one in .tools."""
    for name, *words in (["docker", "compose"], [REPOSITORY / ".tools/conda/bin/docker-compose"], ["docker-compose"]):
        command = [shutil.which(name) or name, *words]
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            version = subprocess.check_output([*command, "version", "--short"], text=True, stderr=subprocess.DEVNULL)
            if not version.startswith("1."):
                return command
    return None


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
    while True:
        asked_at = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now < deadline, f"waited {seconds} s for {what}"
        # A slow condition, such as one that reads metrics, would otherwise keep a core busy.
        time.sleep(min(max(0.02, 4 * (now - asked_at)), 0.1))
