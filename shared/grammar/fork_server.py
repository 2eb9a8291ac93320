"""The worker's handle on its fork server."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import psutil

from kvrelay.shared.runtime.children import same_imports
from kvrelay.shared.runtime.logs import Logger

log = Logger(__name__)


def kill_children(pid: int) -> None:
    """Ends a fork server's matcher processes. One that the worker has stopped would never see its socket close."""
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()


class ForkServer:
    """Starts the server at once, so that it loads the tokenizer while the worker loads the model.

    It starts another if that one has died. It belongs to the event loop.
    """

    def __init__(self, model: str, revision: str | None) -> None:
        """`model` is the folder or hub id that has the tokenizer."""
        self._arguments = [model, revision] if revision else [model]
        self._start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def fork(self) -> socket.socket:
        """The socket to a new matcher process. It does not wait for the process, and raises OSError on failure."""
        if (status := self._process.poll()) is not None:
            log.warning("restarting the fork server for grammars", status=status)
            self._control.close()
            self._start()
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [b"f"], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return ours

    def close(self) -> None:
        if self._process.poll() is None:
            kill_children(self._process.pid)
        self._control.close()
        self._process.kill()
        self._process.wait()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        command = [sys.executable, "-m", "kvrelay.shared.grammar", str(theirs.fileno()), *self._arguments]
        environment = os.environ | same_imports() | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        # Terminals and service managers signal all of a worker's processes, but it needs its grammars while it drains.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        try:
            with theirs:
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=environment
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
