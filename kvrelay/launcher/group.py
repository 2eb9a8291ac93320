"""Child processes that cannot outlive their parent."""

import contextlib
import subprocess
from collections.abc import Iterator


@contextlib.contextmanager
def doomed_group() -> Iterator[int]:
    """Yields a process group, for Popen's `process_group`, that is killed when the block or this process ends.

    Its leader is a shell that waits on a pipe, which the kernel closes however we die. Unlike a check inside each
    child, this also reaches frozen children and their own children. The terminal's Ctrl-C does not reach the group.
    """
    script = "trap '' HUP INT TERM; read -r line; kill -s KILL 0"
    with subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE, process_group=0) as leader:
        yield leader.pid
