"""How other threads reach the step loop, which alone touches the scheduler, the allocator and the tree."""

import contextlib
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

# One request of thousands of sequences posts a second of work, and the other streams must step meanwhile.
MAX_DRAIN_SECONDS = 0.05


class Inbox:
    """A queue of actions. Any thread may post to it, and only the step loop drains it."""

    def __init__(self) -> None:
        # Python 3.11's SimpleQueue waits for ever if a time-out passes just as `get` begins, as a short one can.
        self._queue: queue.Queue[Callable[[], object]] = queue.Queue()

    def post(self, action: Callable[[], object]) -> None:
        """Has the step loop call `action` between two steps."""
        self._queue.put(action)

    def ask(self, action: Callable[[], T]) -> Future[T]:
        """Like `post`, but the result or the exception goes to the caller."""
        future: Future[T] = Future()

        def answer() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action())
                except Exception as error:
                    future.set_exception(error)

        self.post(answer)
        return future

    def guarded(self, work: Callable[[], None]) -> Callable[[], None]:
        """Wraps another thread's work, so that a bug in it ends the step loop and does not leave it waiting."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                failed: Future[None] = Future()
                failed.set_exception(error)
                self.post(failed.result)

        return run

    def drain(self, wait_seconds: float) -> None:
        """Runs what has been posted, after waiting up to `wait_seconds` if nothing has.

        What it has no time for stays in order for the next call.
        """
        if wait_seconds:
            with contextlib.suppress(queue.Empty):
                self._queue.get(timeout=wait_seconds)()
        ends_at = time.monotonic() + MAX_DRAIN_SECONDS
        for _ in range(self._queue.qsize()):
            self._queue.get_nowait()()
            if time.monotonic() > ends_at:
                return
