"""One other store, as this one sees it: connections to it, how fast it is, and whether it is failing."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from kvrelay.services.cache_store.metrics import Counts
from kvrelay.services.cache_store.peers import wire
from kvrelay.services.cache_store.peers.access import Access
from kvrelay.services.cache_store.peers.connection import Connection, Watchdog
from kvrelay.services.cache_store.peers.link_rate import LinkRate
from kvrelay.services.cache_store.peers.wire import Request, Verb
from kvrelay.shared.cache.keys import KEY_BYTES
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.tasks import spawn
from kvrelay.shared.settings import split_address

T = TypeVar("T")

log = Logger(__name__)

# A peer has this long to accept a connection, and as long again to begin each answer.
ANSWER_SECONDS = 1.0
# A GET that has queued for this long is not sent, since its reader has probably left.
_QUEUE_SECONDS = 3.0
_PROBE_SECONDS = 1.0
# Each failure without a sound transfer in between doubles the time for which a peer is left alone, up to this.
_MAX_REST_SECONDS = 30.0
# A peer that has sent this many damaged pages within _DAMAGE_SECONDS gets the longest rest.
_MAX_DAMAGED_PAGES = 3
_DAMAGE_SECONDS = 60.0
_QUESTION_THREADS = 4


@dataclass
class Part:
    """What one GET moves: the same range of bytes of each of some pages."""

    request: Request
    targets: list[memoryview]
    queued_at: float
    received_bytes: int = 0


class Peer:
    """Owns the threads and the connections for one address. Only the event loop calls it.

    A call never raises: it comes back empty, and the peer is *failing* from then on. Nobody waits for a failing peer.
    It is probed in the background until it answers again.
    """

    def __init__(self, address: str, access: Access, watchdog: Watchdog, num_sockets: int, counts: Counts) -> None:
        self.address = address
        self.num_sockets = num_sockets
        self.rate = LinkRate()
        self.is_failing = False
        self.named_at = time.monotonic()
        self._access = access
        self._watchdog = watchdog
        self._counts = counts
        self._transfer_threads = ThreadPoolExecutor(num_sockets, "peer-transfer")
        # Questions have threads of their own, so that they never queue behind pages.
        self._question_threads = ThreadPoolExecutor(_QUESTION_THREADS, "peer-question")
        self._idle: list[Connection] = []
        self._rest_seconds = _PROBE_SECONDS
        self._recovery: asyncio.Task[None] | None = None
        self._is_closed = False
        # When each of its pages was found damaged.
        self._damaged_at: dict[bytes, float] = {}

    async def has(self, keys: Sequence[bytes], page_bytes: int, verb: Verb = Verb.HAS) -> set[bytes]:
        """Those of the keys that it offers, except those that it has lately sent damaged."""
        offered: set[bytes] = set()
        for start in range(0, len(keys), wire.MAX_KEYS):
            request = Request(verb, keys[start : start + wire.MAX_KEYS], page_bytes)
            reply = await self._request(request)
            offered.update(key for key, is_offered in zip(request.keys, reply, strict=False) if is_offered)
        return offered - self._damaged_keys()

    async def get(self, part: Part) -> list[bytes | None]:
        """Fills the leading targets, and returns the parent of each. It must not be cancelled."""
        self.rate.begin()
        parents = await self._call(self._transfer_threads, partial(self._get, part)) or []
        self.rate.end(part.received_bytes)
        if parents and not self.is_failing:
            self._rest_seconds = _PROBE_SECONDS
        return parents

    async def report_damage(self, key: bytes, header: bytes, following: Sequence[bytes]) -> None:
        """Has the peer drop its copies, or it would send them to every store that asks."""
        self._damaged_at[key] = time.monotonic()
        header = header[: wire.MAX_HEADER_BYTES]
        request = Request(Verb.DROP, [key, *following][: wire.MAX_KEYS], end=len(header), header=header)
        await self._request(request)
        if len(self._damaged_keys()) >= _MAX_DAMAGED_PAGES:
            self._rest_seconds = _MAX_REST_SECONDS
            self.fail("it keeps sending damaged pages")

    def fail(self, reason: str) -> None:
        if self.is_failing or self._is_closed:
            return
        log.warning("a peer is unavailable", peer=self.address, reason=reason)
        self.is_failing = True
        self._counts.peer_failures += 1
        self._close_idle_connections()
        self._recovery = spawn(self._recover(self._rest_seconds), "peer probes")
        self._rest_seconds = min(2 * self._rest_seconds, _MAX_REST_SECONDS)

    def close(self) -> None:
        """Calls that are under way end by themselves."""
        self._is_closed = True
        if self._recovery:
            self._recovery.cancel()
        for threads in (self._transfer_threads, self._question_threads):
            threads.shutdown(wait=False)
        self._close_idle_connections()

    def _damaged_keys(self) -> set[bytes]:
        since = time.monotonic() - _DAMAGE_SECONDS
        self._damaged_at = {key: found_at for key, found_at in self._damaged_at.items() if found_at > since}
        return set(self._damaged_at)

    async def _request(self, request: Request) -> bytes:
        """Only HAS is sure to be quick. The other verbs may wait for the peer's backend."""
        if request.verb is Verb.HAS:
            threads, seconds = self._question_threads, ANSWER_SECONDS
        else:
            threads, seconds = self._transfer_threads, wire.RECEIVE_SECONDS
        return await self._call(threads, partial(self._ask, request, seconds)) or b""

    async def _call(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T | None:
        def unless_failing() -> T | None:
            return None if self.is_failing else work()

        if self.is_failing or self._is_closed:
            return None
        try:
            return await _run_on(threads, unless_failing)
        except OSError as error:
            self.fail(str(error))
            return None

    async def _recover(self, rest_seconds: float) -> None:
        await asyncio.sleep(rest_seconds)
        probe = partial(self._ask, Request(Verb.HAS, [bytes(KEY_BYTES)]), ANSWER_SECONDS)
        while True:
            try:
                await _run_on(self._question_threads, probe)
                break
            except OSError:
                await asyncio.sleep(_PROBE_SECONDS)
        log.info("a peer is back", peer=self.address)
        self.is_failing = False

    def _close_idle_connections(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    # The rest runs on the threads.

    def _ask(self, request: Request, seconds: float) -> bytes:
        return self._exchange(request, seconds, lambda connection: connection.receive(len(request.keys)))

    def _get(self, part: Part) -> list[bytes | None]:
        def receive(connection: Connection) -> list[bytes | None]:
            parents = wire.receive_parents(connection, len(part.targets))
            connection.deadline += wire.RECEIVE_SECONDS - ANSWER_SECONDS
            bytes_before = connection.received_bytes
            try:
                for target in part.targets[: len(parents)]:
                    connection.receive_into(target)
            finally:
                part.received_bytes += connection.received_bytes - bytes_before
            if connection.is_overdue:  # This process may have been frozen, and the watchdog with it.
                raise TimeoutError
            connection.send(wire.RECEIPT)
            return parents

        if time.monotonic() - part.queued_at > _QUEUE_SECONDS:
            return []
        return self._exchange(part.request, ANSWER_SECONDS, receive)

    def _exchange(self, request: Request, seconds: float, receive: Callable[[Connection], T]) -> T:
        """A connection that has lain idle may have been closed by the peer, so its failure earns one more try."""
        try:
            connection = self._idle.pop()
        except IndexError:
            return self._exchange_on(self._connect(), request, seconds, receive)
        try:
            return self._exchange_on(connection, request, seconds, receive)
        except (TimeoutError, wire.ProtocolError):
            raise
        except OSError:
            return self._exchange_on(self._connect(), request, seconds, receive)

    def _exchange_on(
        self, connection: Connection, request: Request, seconds: float, receive: Callable[[Connection], T]
    ) -> T:
        with _closed_on_failure(connection):
            connection.allow(seconds)
            connection.send(request.encode())
            result = receive(connection)
        connection.allow(math.inf)
        self._idle.append(connection)
        if self._is_closed:
            self._close_idle_connections()
        return result

    def _connect(self) -> Connection:
        host, port = split_address(self.address)
        connection = Connection(self._access.dial(host, port, ANSWER_SECONDS), self._watchdog, ANSWER_SECONDS)
        with _closed_on_failure(connection):
            connection.prepare(self._access.client_tls, server_name=host)
            wire.greet_source(connection, self._access.secret, self.address)
        return connection


async def _run_on(threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    """Like `run_in_executor`, but raises OSError if the system allows no more threads. `work` then never runs."""
    outcome: Future[T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    try:
        threads.submit(run)
    except RuntimeError:
        # The pool has queued it all the same, and must not fill slots that have been given back by then.
        if outcome.cancel():
            raise OSError("this store cannot start another thread") from None
    return await asyncio.wrap_future(outcome)


@contextlib.contextmanager
def _closed_on_failure(connection: Connection) -> Iterator[None]:
    try:
        yield
    except OSError:
        connection.close()
        if connection.is_overdue:
            raise TimeoutError("it does not answer in time") from None
        raise
