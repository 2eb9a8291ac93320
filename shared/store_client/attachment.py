"""A client's hold on one arena: the socket, the mapping, and the leases on it."""

import os
import socket
import threading
from collections.abc import Callable

from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.store_client.arena_map import GREETING, ArenaMap, socket_address
from kvrelay.shared.store_client.local_calls import LocalCaller
from kvrelay.v1 import cache_store_pb2 as pb

log = Logger(__name__)

OnMap = Callable[[memoryview], Callable[[], None]]

_GREETING_SECONDS = 2.0


class Attachment:
    """Owns the mapping and the leases' numbers. Any thread may take a lease; the arena's thread opens and closes it.

    The socket stays open for as long as this process might write to a slot, since its closing frees them all.
    """

    def __init__(self, advertised: str, epoch: int) -> None:
        """Raises OSError unless the socket leads to the arena of this `epoch`."""
        self.epoch = epoch
        self._socket = socket.socket(socket.AF_UNIX)
        fds: list[int] = []
        try:
            self._socket.settimeout(_GREETING_SECONDS)
            self._socket.connect(socket_address(advertised))
            greeting, fds, _, _ = socket.recv_fds(self._socket, GREETING.size, 1)
            if not fds or len(greeting) != GREETING.size:
                raise PermissionError("the store runs as another user")
            offered_epoch, self._holder_id = GREETING.unpack(greeting)
            if offered_epoch != epoch:
                raise ConnectionError("the socket belongs to another store")
            self._socket.setblocking(False)
            self._map = ArenaMap(fds[0], os.fstat(fds[0]).st_size)
        except OSError:
            self._socket.close()
            raise
        finally:
            for fd in fds:
                os.close(fd)
        self.view = self._map.view
        self.caller = LocalCaller(advertised)
        self._undo: Callable[[], None] | None = None
        self._changed = threading.Condition()
        self._leases: set[int] = set()
        self._next_lease = 1
        self._closing = False

    def prepare(self, arena_bytes: int, on_map: OnMap) -> None:
        """Hands the backed part of the arena to `on_map`, faulted in, which is most of the cost of pinning it."""
        self._map.populate(0, arena_bytes)
        self.view = self._map.view[:arena_bytes]
        try:
            self._undo = on_map(self.view)
        except Exception:
            log.exception("could not pin the store's arena, so copies will be slower")

    def store_has_exited(self) -> bool:
        try:
            return not self._socket.recv(1)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def begin_lease(self) -> int | None:
        """A new lease's number, which keeps the arena mapped until `end_lease`. None once it is closing."""
        with self._changed:
            if self._closing:
                return None
            number = self._next_lease
            self._leases.add(number)
            self._next_lease += 1
            return number

    def end_lease(self, number: int) -> None:
        with self._changed:
            self._leases.remove(number)
            self._changed.notify_all()

    def holder(self) -> pb.LeaseHolder:
        with self._changed:
            return pb.LeaseHolder(
                epoch=self.epoch, holder_id=self._holder_id, next_lease=self._next_lease, leases=self._leases
            )

    def close(self) -> None:
        """Waits for the copies in flight."""
        with self._changed:
            self._closing = True
            self._changed.wait_for(lambda: not self._leases)
        try:
            if self._undo:
                self._undo()
        except Exception:
            log.exception("could not unpin the store's arena")
        self._undo = None
        del self.view
        self._map.close()
        self.caller.close()
        self._socket.close()
