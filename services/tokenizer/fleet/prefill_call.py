"""A prompt on a prefill worker, whose progress is passed on to the decode workers that wait for it."""

import time
from collections.abc import Callable
from enum import StrEnum

from kvrelay.services.tokenizer.fleet.remote_worker import RemoteWorker, WorkerLost
from kvrelay.shared.errors import RequestError
from kvrelay.shared.request import MissReason, Request
from kvrelay.shared.rpc.wire import miss_reason_from_wire, owner_to_wire, prompt_to_wire
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.tasks import spawn
from kvrelay.v1 import worker_pb2

log = Logger(__name__)


class PrefillResult(StrEnum):
    COMPLETE = "complete"
    PARTIAL = "partial"
    CANCELLED = "cancelled"


class PrefillCall:
    """One Prefill call, shared by a request's choices. It always ends, and however it ends, decode goes on."""

    def __init__(
        self,
        worker: RemoteWorker,
        request: Request,
        keys: list[bytes],
        page_size: int,
        *,
        durable: bool,
        peers: tuple[str, ...],
        on_end: Callable[["PrefillCall", PrefillResult], None],
    ) -> None:
        """`keys` name the prompt's reusable pages."""
        self.worker = worker
        self.keys = keys
        self.durable = durable
        self.stored_tokens = 0
        self.cached_tokens = 0
        self.miss_reason: MissReason | None = None
        self.ended = False
        self.seconds = 0.0
        self.listeners: set[Callable[[], None]] = set()  # Each is called when any of the above changes.
        self._started = time.monotonic()
        self._page_size = page_size
        self._on_end = on_end
        self._owed_tokens = (len(keys) - worker.index.match(keys)) * page_size
        worker.index.add(keys)
        worker.own_requests += 1
        worker.own_backlog_tokens += self._owed_tokens
        message = worker_pb2.PrefillRequest(
            request_id=request.request_id,
            prompt=prompt_to_wire(request.prompt),
            priority=request.priority,
            durable=durable,
            peers=peers,
            traceparent=request.traceparent,
            owner=owner_to_wire(request.owner),
        )
        self._call = worker.stub.Prefill(message, metadata=worker.metadata)
        self._task = spawn(self._follow(request.request_id), "prefill call")

    @property
    def stored_keys(self) -> list[bytes]:
        return self.keys[: self.stored_tokens // self._page_size]

    def peer_for(self, reader: RemoteWorker) -> str | None:
        """The store that `reader` must ask for the pages, unless they reach it through its own store or the backend."""
        ours, its = self.worker.load.peer_address, reader.load.peer_address
        return ours if ours and its and ours != its and not self.durable else None

    def cancel(self) -> None:
        if not self.ended:
            self._call.cancel()
            self._task.cancel()
            del self._task  # It keeps its CancelledError, whose traceback leads back here.
            self._end(PrefillResult.CANCELLED)

    async def _follow(self, request_id: str) -> None:
        try:
            async with self.worker.calling():
                async for progress in self._call:
                    self._advance(progress)
        except RequestError as error:
            log.warning("prefill failed", request_id=request_id, address=self.worker.address, error=error.message)
            if not (self.stored_tokens or isinstance(error, WorkerLost)):
                # The worker refused the call, so no stored page is of its making.
                self.cached_tokens = len(self.keys) * self._page_size
        finally:
            self._call.cancel()
            self._end(PrefillResult.PARTIAL)

    def _advance(self, progress: worker_pb2.PrefillResponse) -> None:
        self.worker.note_progress()
        self.stored_tokens, self.cached_tokens = progress.stored_tokens, progress.cached_tokens
        self.miss_reason = miss_reason_from_wire(progress.miss_reason)
        missing_tokens = len(self.keys) * self._page_size - self.stored_tokens
        if missing_tokens <= 0:
            self._end(PrefillResult.COMPLETE)  # Decode need not wait for the call's status.
        else:
            self._owe(min(self._owed_tokens, missing_tokens))
            self._tell()

    def _end(self, result: PrefillResult) -> None:
        if not self.ended:
            self.ended = True
            self.seconds = time.monotonic() - self._started
            self._tell()
            self._owe(0)
            self.worker.index.discard(self.keys[len(self.stored_keys) :])
            self.worker.own_requests -= 1
            self._on_end(self, result)

    def _owe(self, num_tokens: int) -> None:
        self.worker.own_backlog_tokens += num_tokens - self._owed_tokens
        self._owed_tokens = num_tokens

    def _tell(self) -> None:
        for listener in self.listeners:
            listener()
