"""The Unix socket that hands out the arena. Nothing else is said on it: its closing tells that a worker has exited."""

import asyncio
import contextlib
import os
import socket
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from kvrelay.services.cache_store.arena import Arena
from kvrelay.services.cache_store.leases import Holder, Holders
from kvrelay.shared.cache.arena_map import GREETING, socket_address
from kvrelay.shared.errors import StartupError
from kvrelay.shared.logs import Logger

log = Logger(__name__)

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


@contextlib.contextmanager
def offer_arena(arena: Arena, holders: Holders, folder: str | None) -> Iterator[str]:
    """Yields the name to advertise, which is empty if the arena cannot be shared.

    Without a folder the name is abstract: it vanishes with the process, but reaches only this network namespace.
    """
    if arena.fd < 0:
        yield ""
        return
    name = f"kvrelay-{arena.epoch:016x}.sock"
    advertised = str(Path(folder).expanduser().absolute() / name) if folder else "@" + name
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            if folder:
                _prepare_folder(Path(advertised).parent)
            listener.bind(socket_address(advertised))
            listener.listen(128)
            if folder:
                os.chmod(advertised, 0o600)
        except OSError as error:
            raise StartupError(f"--socket-dir: cannot listen on {advertised!r}: {error.strerror or error}") from None
        listener.setblocking(False)
        loop = asyncio.get_running_loop()
        loop.add_reader(listener.fileno(), _accept, listener, arena, holders)
        try:
            yield advertised
        finally:
            loop.remove_reader(listener.fileno())
            if folder:
                Path(advertised).unlink(missing_ok=True)


def _prepare_folder(folder: Path) -> None:
    """Removes the sockets of stores that were killed."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for path in filter(Path.is_socket, folder.glob("kvrelay-*.sock")):
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
            probe.setblocking(False)
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                path.unlink()


def _accept(listener: socket.socket, arena: Arena, holders: Holders) -> None:
    assert sys.platform == "linux"
    try:
        connection, _ = listener.accept()
    except OSError:
        return
    _, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if uid not in (os.geteuid(), 0):  # an abstract socket has no file mode to do this
        log.warning("refused the arena to another user", uid=uid)
        connection.close()
        return
    holder = holders.join()
    connection.setblocking(False)
    with contextlib.suppress(OSError):  # it has left already, which the reader will find
        socket.send_fds(connection, [GREETING.pack(arena.epoch, holder.id)], [arena.fd])
    asyncio.get_running_loop().add_reader(connection.fileno(), _leave_if_closed, connection, holders, holder)


def _leave_if_closed(connection: socket.socket, holders: Holders, holder: Holder) -> None:
    try:
        if connection.recv(4096):
            return
    except BlockingIOError:
        return
    except OSError:
        pass
    asyncio.get_running_loop().remove_reader(connection.fileno())
    connection.close()
    holders.leave(holder)
