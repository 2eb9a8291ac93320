"""A TCP connection between two stores, on which every wait has a deadline.

The sockets block, so that a whole page moves in one system call and without the GIL. A socket's own time-out would
restart with every byte, and so never catch a peer that trickles. A watchdog shuts the socket down instead, which ends
whatever call is waiting on it.
"""

import contextlib
import math
import os
import socket
import ssl
import sys
import threading
import time

from kvrelay.services.cache_store.arena import Arena
from kvrelay.shared.runtime.tasks import spawn_thread

_WATCH_SECONDS = 0.1
# Elsewhere, sendfile takes only files on a disk.
_CAN_SEND_FILE = sys.platform == "linux"


class Connection:
    """Owns a socket. One thread at a time uses it, and any thread may `cut` it. All failures are OSErrors."""

    def __init__(self, tcp: socket.socket, watchdog: "Watchdog", seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self.is_cut = False
        # Counts the bytes of pages, so that a transfer which fails can still be measured.
        self.received_bytes = 0
        self._socket = tcp
        self._watchdog = watchdog
        # Keeps `cut` from reaching a descriptor that has been closed and given to another socket.
        self._lock = threading.Lock()
        watchdog.watch(self)

    def prepare(self, tls: ssl.SSLContext | None, server_name: str | None = None) -> None:
        """Starts TLS if there is a context. Only the end that dialled gives the name that it expects."""
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            with self._lock:
                secured = self._socket = tls.wrap_socket(
                    self._socket,
                    server_side=not server_name,
                    server_hostname=server_name,
                    do_handshake_on_connect=False,
                )
            secured.do_handshake()

    def allow(self, seconds: float) -> None:
        """Sets the deadline for everything until the next call of this."""
        self.deadline = time.monotonic() + seconds

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self.deadline

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def send_from(self, arena: Arena, offset: int, size: int) -> None:
        """The kernel may refer to the arena's memory until the other end has read it all."""
        if self._is_tls or arena.fd < 0 or not _CAN_SEND_FILE:
            self._socket.sendall(arena.view(offset, size))
            return
        end = offset + size
        while offset < end:
            if not (count := os.sendfile(self._socket.fileno(), arena.fd, offset, end - offset)):
                raise ConnectionResetError("the connection was closed")
            offset += count

    def receive(self, size: int) -> bytes:
        buffer = bytearray(size)
        self.receive_into(memoryview(buffer))
        return bytes(buffer)

    def receive_into(self, target: memoryview) -> None:
        flags = 0 if self._is_tls else socket.MSG_WAITALL
        while target:
            if not (count := self._socket.recv_into(target, 0, flags)):
                raise ConnectionResetError("the connection was closed")
            self.received_bytes += count
            target = target[count:]

    def cut(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self.is_cut = True
            # SSLSocket's own method would first turn TLS off, under the thread that is sending.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._watchdog.forget(self)
        with self._lock:
            self._socket.close()

    @property
    def _is_tls(self) -> bool:
        return isinstance(self._socket, ssl.SSLSocket)


class Watchdog:
    """Owns the thread that cuts connections which are overdue. Any thread may call it."""

    def __init__(self) -> None:
        self._connections: set[Connection] = set()
        self._stopped = threading.Event()
        spawn_thread(self._run, "peer-watchdog")

    def watch(self, connection: Connection) -> None:
        self._connections.add(connection)

    def forget(self, connection: Connection) -> None:
        self._connections.discard(connection)

    def stop(self) -> None:
        """Cuts every connection."""
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(_WATCH_SECONDS):
            self._cut_those_due_by(time.monotonic())
        self._cut_those_due_by(math.inf)

    def _cut_those_due_by(self, when: float) -> None:
        for connection in self._connections.copy():
            if connection.deadline <= when and not connection.is_cut:
                connection.cut()
