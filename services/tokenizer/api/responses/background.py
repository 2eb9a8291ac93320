"""Responses that outlive their connection.

The front door that took one runs it, and reports to the store several times a second. All else goes through the store:
polling, following the events, and cancelling, of which the runner learns from its next report. Each report renews a
lease, and the store fails a response whose lease runs out.
"""

import asyncio
import contextlib
import copy
from collections.abc import AsyncGenerator, Awaitable, Callable
from time import monotonic

from kvrelay.services.tokenizer.api.responses.builder import BYTES_PER_SIZE, ResponseBuilder
from kvrelay.services.tokenizer.api.responses.snapshot import Snapshot, Status
from kvrelay.services.tokenizer.api.responses.stored import Handle, StoredResponses
from kvrelay.services.tokenizer.job import Caller
from kvrelay.services.tokenizer.requests.pipeline import Pipeline
from kvrelay.services.tokenizer.requests.run import Run
from kvrelay.services.tokenizer.steps import run_step
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.tasks import spawn

log = Logger(__name__)

Start = Callable[[Run], Awaitable[tuple[ResponseBuilder, Handle | None]]]
"""Starts the run, and returns its builder and the previous response."""
Accepted = tuple[Handle, Snapshot]
"""A response that has just been stored, and what its client is told of it."""

LEASE_SECONDS = 20.0
_TICK_SECONDS = 0.2
_MAX_CALLS_PER_SECOND = 500  # With more responses and followers than this allows, each calls the store less often.
_TICKS_PER_LEASE = 4
_LAST_REPORT_SECONDS = 3.0  # A front door that is stopping waits this long to report its responses' ends.


class Background:
    """Owns the tasks of a front door's background responses. It belongs to the event loop."""

    def __init__(self, pipeline: Pipeline, stored: StoredResponses) -> None:
        self._pipeline = pipeline
        self._stored = stored
        self._tasks: set[asyncio.Task[None]] = set()
        self._num_followers = 0

    @property
    def tick_seconds(self) -> float:
        return max(_TICK_SECONDS, (len(self._tasks) + self._num_followers) / _MAX_CALLS_PER_SECOND)

    @property
    def lease_seconds(self) -> float:
        return max(LEASE_SECONDS, _TICKS_PER_LEASE * self.tick_seconds)

    async def start(self, caller: Caller, start: Start) -> Accepted:
        """Returns once the response is stored. Until then it can be refused, and it ends if its client leaves."""
        accepted: asyncio.Future[Accepted] = asyncio.get_running_loop().create_future()
        task = spawn(self._run(caller, start, accepted), "a background response")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        try:
            return await accepted
        finally:
            if accepted.cancelled():
                task.cancel()

    async def follow(self, handle: Handle, first_event: int) -> AsyncGenerator[bytes, None]:
        """A response's events from this number to its last, as they come, whichever front door runs it."""
        self._num_followers += 1
        try:
            while True:
                found = await handle.read(first_event=first_event)
                first_event += len(found.events)
                yield b"".join(found.events)
                if first_event < found.num_events:
                    continue
                if not found.snapshot.status.is_running:
                    break
                await asyncio.sleep(self.tick_seconds)
            if first_event == found.num_events:
                last = await handle.read(with_fields=True)
                yield await run_step(last.num_bytes // BYTES_PER_SIZE, lambda: last.snapshot.to_event(first_event))
        finally:
            self._num_followers -= 1

    async def close(self) -> None:
        """The pipeline has drained, so all that is left to do is to report."""
        if self._tasks:
            _, late = await asyncio.wait(self._tasks, timeout=_LAST_REPORT_SECONDS)
            for task in late:
                task.cancel()

    async def _run(self, caller: Caller, start: Start, accepted: asyncio.Future[Accepted]) -> None:
        reporter = None
        try:
            async with self._pipeline.admit(caller) as run:
                builder, previous = await start(run)
                handle = await self._stored.put(builder, previous, self.lease_seconds)
                builder.input = []  # The store has it now.
                reporter = _Reporter(self, builder, handle)
                if not accepted.done():
                    accepted.set_result((handle, builder.snapshot()))
                await self._generate(builder, reporter)
        except Exception as error:
            if reporter is None:
                if not accepted.done():
                    accepted.set_exception(copy.copy(error) if isinstance(error, RequestError) else error)
                return
            builder.fail(_as_request_error(error, caller))
        await reporter.report_end()

    async def _generate(self, builder: ResponseBuilder, reporter: "_Reporter") -> None:
        """Reads one delta for each report, so that a stream's events are few: the fleet merges the tokens between."""
        while True:
            reading = asyncio.create_task(builder.read())
            try:
                while not await _ends_within(reading, self.tick_seconds):
                    await reporter.renew()
                reading.result()
            finally:
                reading.cancel()
            if not builder.status.is_running:
                return
            await reporter.report()
            await asyncio.sleep(self.tick_seconds)


class _Reporter:
    """Takes one response's progress to its store, and keeps the events that the store has not confirmed."""

    def __init__(self, background: Background, builder: ResponseBuilder, handle: Handle) -> None:
        self._background = background
        self._builder = builder
        self._handle = handle
        self._status = builder.status
        self._events: list[bytes] = []
        self._first_event = builder.num_events
        self._lease_ends = monotonic() + background.lease_seconds

    async def report(self) -> None:
        self._take_progress()
        await self.renew()

    async def renew(self) -> None:
        """Raises if the response should stop. It does not read the builder, which another thread may be changing."""
        if (status := await self._send()) and not status.is_running:
            raise RequestError(Code.CANCELLED, "the response was cancelled or deleted")

    async def report_end(self) -> None:
        self._take_progress()
        with contextlib.suppress(RequestError):  # The lease will run out, which fails the response.
            try:
                await self._send_until_confirmed()
            except RequestError as error:
                if error.code is not Code.INVALID_ARGUMENT:
                    raise
                self._builder.fail(error)  # It is too large to store.
                self._builder.discard_output()
                self._status, self._events = self._builder.status, []
                await self._send_until_confirmed()

    def _take_progress(self) -> None:
        self._status = self._builder.status
        self._events += self._builder.take_events()

    async def _send_until_confirmed(self) -> None:
        while await self._send() is None:
            await asyncio.sleep(self._background.tick_seconds)

    async def _send(self) -> Status | None:
        """The status in the store, or None if that cannot be reached for now."""
        lease_seconds = self._background.lease_seconds
        try:
            status = await self._handle.update(
                self._builder, self._status, self._events, self._first_event, lease_seconds
            )
        except RequestError as error:
            if error.code is Code.NOT_FOUND:
                return Status.CANCELLED
            if error.code is Code.UNAVAILABLE and monotonic() < self._lease_ends:
                return None
            raise
        self._lease_ends = monotonic() + lease_seconds
        self._first_event += len(self._events)
        self._events = []
        return status


async def _ends_within(task: asyncio.Task[None], seconds: float) -> bool:
    """Unlike a time-out, it leaves the task running."""
    await asyncio.wait([task], timeout=seconds)
    return task.done()


def _as_request_error(error: Exception, caller: Caller) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.failure("a background response failed", error, request_id=caller.request_id)
    return RequestError(Code.INTERNAL, "internal error; see the front door's log")
