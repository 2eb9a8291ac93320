"""Background work that cannot die unseen.

Nobody awaits a heartbeat loop or a sender. If one raised, its service would look healthy and serve nothing. So work
that is started here is logged when it raises, and a service then exits with status 1, to be restarted. Work whose
failure concerns only one request must catch the error and fail that request.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from kvrelay.shared.runtime.logs import Logger

T = TypeVar("T")

log = Logger(__name__)

# The event loop refers to its tasks only weakly, so one that nothing else holds could be collected while it waits.
_running: set[asyncio.Task[Any]] = set()
_failure_is_fatal = False


def exit_on_background_failure() -> None:
    """Every service calls this as it starts. A process that only borrows a service's parts just logs failures."""
    global _failure_is_fatal
    _failure_is_fatal = True


def spawn(work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
    """Starts a task that nobody needs to await. It may return or be cancelled, but it may not raise."""
    task = asyncio.create_task(work, name=name)
    _running.add(task)
    task.add_done_callback(_check_outcome)
    return task


def spawn_thread(work: Callable[[], object], name: str) -> threading.Thread:
    """Starts a daemon thread. It may return, but it may not raise."""

    def run() -> None:
        try:
            work()
        except Exception as error:
            _report_failure(name, error)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


def _check_outcome(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        _report_failure(task.get_name(), error)


def _report_failure(name: str, error: BaseException) -> None:
    log.failure("a background task failed", error, task=name)
    if _failure_is_fatal:
        # An orderly stop could wait forever for the very task that has died.
        os._exit(1)
