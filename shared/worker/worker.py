"""A worker's engine, its thread and its life: loading, ready, draining."""

import asyncio
import contextlib
import gc
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, NoReturn, TypeVar

from prometheus_client import CollectorRegistry

from kvrelay.shared.engine.scheduling import bidirectional
from kvrelay.shared.engine.scheduling.sequence import Sequence, Sink
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.lora.library import Library
from kvrelay.shared.request import Output, Request
from kvrelay.shared.role import Role
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.worker.request_checks import RequestChecker
from kvrelay.shared.worker.settings import WorkerSettings

if TYPE_CHECKING:
    from kvrelay.shared.worker.encoder import LoadedEncoder
    from kvrelay.shared.worker.startup import LoadedEngine

T = TypeVar("T")

log = Logger(__name__)

# Every torch call gives up the GIL. By default, a busy RPC thread could then keep it for 5 ms.
_SWITCH_SECONDS = 0.0002
# A step's outputs must be gone before a collection comes. If they aged, they would bring on full ones.
_GC_OBJECTS = 20_000
_PAUSE_SECONDS = 1800.0  # A load of new weights that takes longer counts as stuck.
_RANK_WATCH_SECONDS = 2.0  # If a step failed because a rank died, its watcher says so and exits well within this.


class Worker:
    """Owns the step loop's thread. Its methods are for the event loop, and reach the engine through its inbox."""

    def __init__(self, role: Role, settings: WorkerSettings, registry: CollectorRegistry) -> None:
        self.role = role
        self.settings = settings
        self.instance_id = uuid.uuid4().hex
        self.loaded: LoadedEngine | None = None
        self.encoder: LoadedEncoder | None = None  # If the model is an encoder, this is set in the place of `loaded`.
        self.on_encoder_loaded: Callable[[], None] = lambda: None  # The encoder's thread calls it.
        self.draining = False
        self.adapters = Library(self.serving, settings.adapter_cache_bytes, registry)
        self._registry = registry
        self._paused_until = 0.0
        self._checker = RequestChecker()

    def start(self) -> asyncio.Future[None]:
        """Loads the model and runs the step loop, on a thread. The result fails if either does, and never succeeds."""
        ended: Future[None] = Future()
        ended.set_running_or_notify_cancel()

        def run() -> None:
            try:
                self._run()
            except BaseException as error:
                ended.set_exception(error)

        threading.Thread(target=run, name="step-loop", daemon=True).start()
        return asyncio.wrap_future(ended)

    def is_ready(self) -> bool:
        return bool(self.loaded or self.encoder) and not self.draining and not self.is_stuck()

    def is_stuck(self) -> bool:
        if (loaded := self.loaded or self.encoder) is None:
            return False
        return time.monotonic() >= max(loaded.engine.last_turn + self.settings.stuck_seconds, self._paused_until)

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        """Keeps the worker ready while the step loop does something long that is not a step."""
        self._paused_until = time.monotonic() + _PAUSE_SECONDS
        try:
            yield
        finally:
            self._paused_until = 0.0

    def expect_weights(self, model_digest: bytes) -> None:
        """Refuses work that a front door meant for other weights. An empty digest stands for any."""
        loaded = self.loaded or self.encoder
        if model_digest and loaded and model_digest != loaded.model_digest:
            raise _other_weights()

    def serving(self) -> "LoadedEngine":
        """The engine, if it takes new work."""
        if self.encoder and not self.draining:
            raise RequestError(
                Code.FAILED_PRECONDITION, "the model is an encoder, which only embeds or scores", "model"
            )
        if self.loaded is None or self.draining:
            raise RequestError(Code.UNAVAILABLE, f"the worker is {'draining' if self.draining else 'loading'}")
        return self.loaded

    def sequence(self, request: Request, sink: Sink, handle: int = 0) -> Sequence:
        """A sequence that is ready to `submit`. Raises RequestError if the request could harm the batch."""
        loaded = self.serving()
        self._checker.check(request, loaded)
        seq = Sequence(request, loaded.key_space, self.settings.page_size, sink, handle)
        seq.cacheable = self.settings.prefix_cache
        if request.prompt.images and (longest := loaded.config.longest_bidirectional_run):
            seq.bidirectional_runs = bidirectional.prompt_runs(request.prompt)
            bidirectional.check_fit(seq.bidirectional_runs, seq.max_length, longest, loaded.engine.cache)
        return seq

    def submit(self, seqs: list[Sequence]) -> None:
        """Posts the sequences as one message, so that they reach the scheduler together."""
        if self.loaded and seqs:
            self.loaded.engine.inbox.post(partial(_add, self.loaded, seqs))

    def abort(self, seqs: list[Sequence]) -> None:
        if self.loaded and seqs:
            self.loaded.engine.inbox.post(partial(_each, self.loaded.engine.remove, seqs))

    async def ask(self, action: Callable[[], T]) -> T:
        """Calls `action` on the step loop."""
        assert self.loaded
        return await asyncio.wrap_future(self.loaded.engine.inbox.ask(action))

    async def drain(self) -> None:
        """Finishes what it can in half of the time allowed, hands the rest back, and flushes pages."""
        self.draining = True
        if self.encoder:
            await self.encoder.engine.drain(self.settings.drain_seconds / 2)
        if self.loaded is None:
            return
        engine, offloader = self.loaded.engine, self.loaded.offloader
        began, seconds = time.monotonic(), self.settings.drain_seconds
        log.info("draining", running=len(engine.scheduler.running), waiting=len(engine.scheduler.waiting))

        async def wait_for(condition: Callable[[], bool], share: float) -> None:
            while not await self.ask(condition) and time.monotonic() < began + share * seconds:
                await asyncio.sleep(0.02)

        await wait_for(lambda: not engine.scheduler.running and not engine.scheduler.waiting, 0.5)
        await self.ask(partial(engine.fail_all, RequestError(Code.UNAVAILABLE, "the worker is draining")))
        await wait_for(lambda: not engine.cache.allocator.states()["used"], 0.75)
        await self.ask(offloader.flush)
        await wait_for(lambda: offloader.writer.is_idle, 1.0)

    def _run(self) -> None:
        # torch takes seconds to import; the ports answer meanwhile.
        from kvrelay.shared.worker.startup import LoadedEngine, load_model

        loaded = load_model(self.settings, self.role, Dialer.from_settings(self.settings), self._registry)
        gc.freeze()  # Otherwise full collections would walk torch's modules between two steps.
        gc.set_threshold(_GC_OBJECTS)
        sys.setswitchinterval(_SWITCH_SECONDS)
        if not isinstance(loaded, LoadedEngine):
            self._run_encoder(loaded)
        self.loaded = loaded
        try:
            while True:
                loaded.engine.turn()
        except Exception:
            if self.settings.tp_size > 1:
                time.sleep(_RANK_WATCH_SECONDS)
            log.exception("the step loop failed", **loaded.engine.cache.allocator.states())
            for seq in loaded.engine.scheduler.running:
                log.error(
                    "in the failed batch",
                    request_id=seq.request.request_id,
                    row=seq.row,
                    prompt_tokens=seq.num_prompt_tokens,
                    tokens=len(seq.token_ids),
                    computed=seq.num_computed,
                    scheduled=seq.num_scheduled,
                    capacity=seq.allocation.capacity,
                )
            raise

    def _run_encoder(self, loaded: "LoadedEncoder") -> NoReturn:
        self.encoder = loaded
        self.on_encoder_loaded()
        try:
            while True:
                loaded.engine.turn()
        except Exception:
            log.exception("the encoder's loop failed")
            raise


def _add(loaded: "LoadedEngine", seqs: list[Sequence]) -> None:
    """A sequence that was made before an update has the old weights' keys, under which no new page may be stored."""
    space = loaded.key_space
    for seq in seqs:
        if seq.space == space:
            loaded.engine.add(seq)
        elif not seq.ended:
            loaded.engine.finish(seq, Output(error=_other_weights()))


def _other_weights() -> RequestError:
    return RequestError(Code.UNAVAILABLE, "the worker has loaded other weights")


def _each(action: Callable[[Sequence], None], seqs: list[Sequence]) -> None:
    for seq in seqs:
        action(seq)
