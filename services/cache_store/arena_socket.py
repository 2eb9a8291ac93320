"""The Unix socket that hands out the arena.

A worker keeps one connection silent, so that its closing tells at once that the worker has exited. Its others carry
`local_calls`.
"""

import asyncio
import contextlib
import os
import socket
import struct
import sys
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from pathlib import Path

from google.protobuf.message import DecodeError

from kvrelay.services.cache_store.arena import Arena
from kvrelay.services.cache_store.leases import Holders
from kvrelay.shared.errors import StartupError
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.tasks import spawn
from kvrelay.shared.store_client.arena_map import GREETING, socket_address
from kvrelay.shared.store_client.local_calls import LENGTH, METHODS, Refused, framed, framed_size
from kvrelay.v1 import cache_store_pb2 as pb

log = Logger(__name__)

# SO_PEERCRED gives the peer's process, user and group ids.
_CREDENTIALS = struct.Struct("iII")


def socket_name(arena: Arena, folder: str | None) -> str:
    """The name to advertise, which is empty if the arena cannot be shared.

    Without a folder the name is abstract: it vanishes with the process, but reaches only this network namespace.
    """
    if arena.fd < 0:
        return ""
    name = f"kvrelay-{arena.epoch:016x}.sock"
    return str(Path(folder).expanduser().absolute() / name) if folder else "@" + name


@contextlib.contextmanager
def offer_arena(advertised: str, arena: Arena, holders: Holders, servicer: object) -> Iterator[None]:
    if not advertised:
        yield
        return
    is_file = not advertised.startswith("@")
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            if is_file:
                _prepare_folder(Path(advertised).parent)
            listener.bind(socket_address(advertised))
            listener.listen(128)
            if is_file:
                os.chmod(advertised, 0o600)
        except OSError as error:
            raise StartupError(f"--socket-dir: cannot listen on {advertised!r}: {error.strerror or error}") from None
        listener.setblocking(False)
        serve = partial(_serve, arena=arena, holders=holders, servicer=servicer)
        accepting = spawn(_accept(listener, serve), "arena socket")
        try:
            yield
        finally:
            accepting.cancel()
            if is_file:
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


async def _accept(listener: socket.socket, serve: Callable[[socket.socket], Coroutine[None, None, None]]) -> None:
    async with asyncio.TaskGroup() as connections:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # The process may be out of file descriptors.
                await asyncio.sleep(0.1)
            else:
                connections.create_task(serve(connection))


async def _serve(connection: socket.socket, arena: Arena, holders: Holders, servicer: object) -> None:
    assert sys.platform == "linux"
    _, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if uid not in (os.geteuid(), 0):  # An abstract socket has no file mode to keep others out.
        log.warning("refused the arena to another user", uid=uid)
        connection.close()
        return
    holder = holders.join()
    writer = None
    try:
        socket.send_fds(connection, [GREETING.pack(arena.epoch, holder.id)], [arena.fd])
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        while True:
            size = framed_size(await reader.readexactly(LENGTH.size))
            writer.write(framed(await _answer(await reader.readexactly(size), servicer)))
            await writer.drain()
    except (OSError, EOFError):
        pass
    except Exception:
        log.exception("a call on the arena's socket failed")
    finally:
        (writer or connection).close()
        holders.leave(holder)


async def _answer(message: bytes, servicer: object) -> pb.LocalReply:
    try:
        call = pb.LocalCall.FromString(message)
        if call.method not in METHODS:
            raise Refused(f"the method must be one of {', '.join(METHODS)}")
        request = METHODS[call.method][0].FromString(call.request)
        response = await getattr(servicer, call.method)(request, _Context(call))
    except DecodeError:
        return pb.LocalReply(refusal="the call cannot be parsed")
    except Refused as error:
        return pb.LocalReply(refusal=str(error))
    return pb.LocalReply(response=response.SerializeToString())


class _Context:
    """As much of gRPC's ServicerContext as the methods on this socket use."""

    def __init__(self, call: pb.LocalCall) -> None:
        self.invocation_metadata = call.metadata.items

    async def abort(self, _: object, details: str) -> None:
        raise Refused(details)
