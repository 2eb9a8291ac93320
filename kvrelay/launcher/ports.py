"""Loopback ports for the services behind the front door."""

import contextlib
import socket
from collections.abc import Iterable

from kvrelay.shared.errors import StartupError

LOOPBACK = "127.0.0.1"
_STRIDE = 10  # A moved port skips the other services' default ports.


class Ports(contextlib.ExitStack):
    """Hands out free ports. Until it is closed, no other launcher takes them, even while their service is down."""

    def __init__(self, avoid: Iterable[int]) -> None:
        super().__init__()
        self._avoid = set(avoid)

    def take(self, preferred: int) -> int:
        for port in range(preferred, 65536, _STRIDE):
            if port not in self._avoid and self._claim(port):
                return port
        raise StartupError(f"no free port on {LOOPBACK} from {preferred} up")

    def _claim(self, port: int) -> bool:
        # The UDP port of the same number serves as the lock: it is not in the service's way, and goes when we do.
        lock = socket.socket(type=socket.SOCK_DGRAM)
        try:
            lock.bind((LOOPBACK, port))
            socket.create_server((LOOPBACK, port)).close()
        except OSError:
            lock.close()
            return False
        self.enter_context(lock)
        return True
