"""A client's connection to the store, kept up by two threads.

One sends heartbeats, which renew and release leases and close the breaker. The other maps each new arena and unmaps
the last; that can take many seconds, during which bytes travel in frames.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import Message

from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.tasks import spawn_thread
from kvrelay.shared.runtime.tracing import request_metadata
from kvrelay.shared.settings import format_size
from kvrelay.shared.store_client.arena_map import HAS_MEMFD
from kvrelay.shared.store_client.attachment import Attachment, OnMap
from kvrelay.shared.store_client.local_calls import Refused
from kvrelay.v1 import cache_store_pb2 as pb
from kvrelay.v1.cache_store_pb2_grpc import CacheStoreServiceStub

log = Logger(__name__)

# This is a little over the longest that the store waits for its backend.
CALL_SECONDS = 2.2
_BACK_ARENA_SECONDS = 120.0
_BEAT_SECONDS = 0.5
# An early heartbeat waits this long, so that a run of reads shares one release and does not queue behind its own.
_GATHER_SECONDS = 0.01
_RETRY_SECONDS = 0.1
_CLOSE_SECONDS = 10.0


class StoreConnection:
    """Owns the channel, the breaker (`available`), the latest heartbeat and the arena. Any thread may call it."""

    def __init__(self, address: str, dialer: Dialer, attach_arena: bool, on_map: OnMap | None) -> None:
        self.available = False
        self.heartbeat: pb.HeartbeatResponse | None = None
        self.attachment: Attachment | None = None
        self._address = address
        self._metadata = dialer.metadata
        self._attach_arena = attach_arena
        self._on_map = on_map
        self._channel = dialer.channel(address)
        self.stub = CacheStoreServiceStub(self._channel)
        self._has_warned = False
        self._has_warned_of_release = False
        self._closed = False
        self._beat_now = threading.Event()
        # This event wakes the arena's thread.
        self._has_news = threading.Event()
        self._reached = threading.Event()
        # This event is set once the first arena is mapped, or it is clear that it will not be.
        self._settled = threading.Event()
        self._last_failure = "no reply"
        self._threads: list[threading.Thread] = []

    def start(self, wait_seconds: float) -> None:
        self._threads = [spawn_thread(self._beat, "store-heartbeat"), spawn_thread(self._follow_arenas, "store-arena")]
        if self._reached.wait(wait_seconds):
            self._settled.wait()
        elif wait_seconds:
            log.warning(
                "the store does not answer yet; going on without it", address=self._address, reason=self._last_failure
            )

    def close(self) -> None:
        self._closed = True
        self.available = False
        self._beat_now.set()
        self._has_news.set()
        self._channel.close()
        for thread in self._threads:
            thread.join(_CLOSE_SECONDS)

    def beat_now(self) -> None:
        self._beat_now.set()

    def options(self, extra_seconds: float = 0) -> dict[str, Any]:
        return {"timeout": CALL_SECONDS + extra_seconds, "metadata": self._metadata + request_metadata()}

    def call(self, method: Callable[..., Any], request: object, extra_seconds: float = 0) -> Any:
        """The reply, or None if the call failed or the breaker is open."""
        if self.available:
            with self.guarded():
                try:
                    return method(request, **self.options(extra_seconds))
                except grpc.RpcError as error:
                    if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                        raise
                    # It answers heartbeats, so it is a store, and its other calls still work.
                    if not self._has_warned_of_release:
                        self._has_warned_of_release = True
                        log.warning("the store lacks a call, so it must be of an older release", address=self._address)
        return None

    def call_local(self, attachment: Attachment, method: str, request: Message) -> Any:
        """Like `call`, over the arena's socket."""
        if self.available:
            try:
                return attachment.caller.call(method, request, CALL_SECONDS)
            except Refused as error:
                log.warning("the store refused a call", reason=str(error))
            except OSError as error:
                # If another store has taken over, the failure says nothing about that one.
                if self.heartbeat and self.heartbeat.epoch == attachment.epoch:
                    if isinstance(error, FileNotFoundError):  # The store may outlive its socket's file.
                        return self.call(getattr(self.stub, method), request)
                    self._open_breaker(str(error))
        return None

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Swallows a failed call, and opens the breaker unless the call itself was at fault."""
        try:
            yield
        except ValueError:  # This is how gRPC says that the channel is closed.
            if not self._closed:
                raise
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION):
                log.warning("the store refused a call", reason=error.details())
            elif self._reached.is_set() or error.code() != grpc.StatusCode.UNAVAILABLE:
                self._open_breaker(error.details())
            else:  # The store may just be starting.
                self._last_failure = error.details()

    def _open_breaker(self, reason: str) -> None:
        self.available = False
        if not (self._has_warned or self._closed):
            self._has_warned = True
            log.warning("the store is unavailable", address=self._address, reason=reason)

    def _beat(self) -> None:
        while not self._closed:
            self._beat_now.clear()
            attachment = self.attachment
            with self.guarded():
                request = pb.HeartbeatRequest(holder=attachment.holder() if attachment else None)
                self.heartbeat = self.stub.Heartbeat(request, **self.options())
                if self._has_warned:
                    log.info("the store is back", address=self._address)
                self.available = not self._closed
                self._has_warned = False
                self._reached.set()
            if not self.available or not attachment or not self.heartbeat or attachment.epoch != self.heartbeat.epoch:
                self._has_news.set()
            if self._beat_now.wait(_BEAT_SECONDS if self.available else _RETRY_SECONDS):
                time.sleep(_GATHER_SECONDS)

    def _follow_arenas(self) -> None:
        decided_epoch = None
        while not self._closed:
            self._has_news.wait()
            self._has_news.clear()
            beat = self.heartbeat
            if beat and self.attachment and (self.attachment.epoch != beat.epoch or self.attachment.store_has_exited()):
                self._detach()
            if beat and self.available and beat.epoch != decided_epoch:
                try:
                    if self._attach(beat):
                        decided_epoch = beat.epoch
                finally:
                    self._settled.set()
        self._settled.set()
        self._detach()

    def _attach(self, beat: pb.HeartbeatResponse) -> bool:
        """Chooses how bytes move. Returns False if the store failed meanwhile, so that it is worth another try."""
        if not (self._attach_arena and HAS_MEMFD and beat.arena_socket):
            reason = "this system cannot share an arena" if self._attach_arena else "the arena is not wanted"
            log.info("pages travel in gRPC frames", store=self._address, reason=reason)
            return True
        try:
            attachment = Attachment(beat.arena_socket, beat.epoch)
        except TimeoutError:
            return False
        except OSError as error:
            reason = f"cannot map the arena through {beat.arena_socket}: {error.strerror or error}"
            log.info("pages travel in gRPC frames", store=self._address, reason=reason)
            return True
        if self._on_map:
            backed = self.call(self.stub.BackArena, pb.BackArenaRequest(), _BACK_ARENA_SECONDS)
            if not backed or attachment.store_has_exited():
                attachment.close()
                return False
            attachment.prepare(backed.arena_bytes, self._on_map)
        self.attachment = attachment
        log.info("pages travel through the shared arena", store=self._address, size=format_size(len(attachment.view)))
        return True

    def _detach(self) -> None:
        attachment, self.attachment = self.attachment, None
        if attachment:
            attachment.close()
