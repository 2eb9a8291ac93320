"""How a service tells the launcher that it is ready: it keeps writing to a pipe that it has inherited.

Unlike /health, this needs no client certificate, and cannot come from a stranger that has taken the port.
"""

import contextlib
import os

_VARIABLE = "_KVRELAY_READY_FD"


class ReadySender:
    """The service's end. Without a launcher it does nothing."""

    def __init__(self) -> None:
        self._fd = os.environ.pop(_VARIABLE, None)

    def send(self) -> None:
        if self._fd:
            with contextlib.suppress(OSError):  # The launcher may be suspended, or have gone.
                os.write(int(self._fd), b".")


class ReadyPipe:
    """The launcher's end. Start the service with `environment` and with `writing` among Popen's `pass_fds`."""

    def __init__(self) -> None:
        self._reading, self.writing = os.pipe()
        self.environment = {_VARIABLE: str(self.writing)}
        os.set_blocking(self._reading, False)
        os.set_blocking(self.writing, False)

    def take(self) -> bool:
        """Whether the service has been ready since the last call."""
        try:
            return bool(os.read(self._reading, 1 << 20))
        except BlockingIOError:
            return False

    def close(self) -> None:
        os.close(self._reading)
        os.close(self.writing)
