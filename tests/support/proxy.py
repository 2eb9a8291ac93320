"""A TCP proxy on loopback that a test can slow down or unplug, and whose open connections it can cut or silence."""

import contextlib
import enum
import socket
import threading
import time
from dataclasses import dataclass

from kvrelay.shared.settings import split_address
from tests.support.programs import free_port

_PACKET_BYTES = 4096


class Direction(enum.Flag):
    REQUESTS = enum.auto()
    REPLIES = enum.auto()
    BOTH = REQUESTS | REPLIES


@dataclass(eq=False)
class _Connection:
    caller: socket.socket
    server: socket.socket
    silenced: Direction = Direction(0)  # noqa: RUF009
    ended: Direction = Direction(0)  # noqa: RUF009


class Proxy:
    """Listens on `address` inside the `with` block."""

    def __init__(self, server_address):
        self._server_address = split_address(server_address)
        self._listener = socket.create_server(("127.0.0.1", free_port()))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.num_accepted = 0
        self.bytes_per_second = None  # If set, all connections and both directions share this rate.
        self._is_unplugged = False
        self._busy_until = 0.0
        self._connections = set()
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()

    def cut(self):
        """Closes both ends of each open connection."""
        with self._lock:
            for connection in self._connections:
                for end in (connection.caller, connection.server):
                    with contextlib.suppress(OSError):
                        end.shutdown(socket.SHUT_RDWR)

    def silence(self, direction=Direction.BOTH):
        """Each open connection loses all that is sent in that direction from now on, even the news of its end."""
        with self._lock:
            for connection in self._connections:
                connection.silenced |= direction

    @contextlib.contextmanager
    def unplugged(self):
        """Silences the open connections, and those that are opened inside the block."""
        self._is_unplugged = True
        self.silence()
        try:
            yield
        finally:
            self._is_unplugged = False

    def _send(self, target, data):
        while data and (rate := self.bytes_per_second):
            packet, data = data[:_PACKET_BYTES], data[_PACKET_BYTES:]
            with self._lock:
                self._busy_until = due = max(self._busy_until, time.monotonic()) + len(packet) / rate
            time.sleep(max(0, due - time.monotonic()))
            target.sendall(packet)
        if data:
            target.sendall(data)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                self.num_accepted += 1
                try:
                    connection = _Connection(caller, socket.create_connection(self._server_address))
                except OSError:
                    caller.close()
                    continue
                with self._lock:
                    if self._is_unplugged:
                        connection.silenced = Direction.BOTH
                    self._connections.add(connection)
                for direction in Direction.BOTH:
                    threading.Thread(target=self._relay, args=(connection, direction), daemon=True).start()

    def _relay(self, connection, direction):
        source, target = connection.caller, connection.server
        if direction is Direction.REPLIES:
            source, target = target, source
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                if direction not in connection.silenced:
                    with contextlib.suppress(OSError):  # Reading goes on, so that the source's end is seen.
                        self._send(target, data)
        with self._lock:
            if direction not in connection.silenced:
                with contextlib.suppress(OSError):
                    target.shutdown(socket.SHUT_WR)
            connection.ended |= direction
            if connection.ended is Direction.BOTH:
                self._connections.remove(connection)
                source.close()
                target.close()


def proxy_data_port(store):
    """A proxy through which other stores will reach `store`, which has not started yet."""
    port = free_port()
    proxy = Proxy(f"127.0.0.1:{port}")
    store.args += ["--data-port", str(port), "--advertise-address", proxy.address]
    return proxy
