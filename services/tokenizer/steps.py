"""Work that grows with a request, cut into steps that run off the event loop.

Such work is a generator. Before each step it yields the step's size, and the value that it returns is the result.
A size of 1 is about the cost of tokenizing one character. The sizes decide where the steps run:

- Tiny work stays on the event loop, where it ends sooner than a thread would start.
- Other work goes to a lane of threads, a few steps at a time, and then to the back of the lane's queue. So requests
  take turns, and one whose client has left simply gets no further turn.
- Work moves to slower lanes as its total size grows, so that a small request never queues behind a large one.

A call into C holds the GIL, and with it the event loop, on whichever thread it is made. So no step may make one call
whose input is unbounded. The lanes have few threads because every busy thread competes with the loop for the GIL.
"""

import asyncio
import contextlib
import inspect
import math
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from time import thread_time
from types import FrameType
from typing import Generic, TypeVar

T = TypeVar("T")

Steps = Generator[int, None, T]

INLINE_SIZE = 2048
TURN_SIZE = 1 << 17

# Each lane's threads, by the largest total size that it takes.
_LANES = {
    1 << 18: ThreadPoolExecutor(2, "small-steps"),
    1 << 21: ThreadPoolExecutor(3, "medium-steps"),
    math.inf: ThreadPoolExecutor(1, "large-steps"),
}
_CALLS_BETWEEN_CHECKS = 4096

_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class Interrupted(BaseException):
    """Ends an `interruptible` block. It is no Exception, so that the code in the block does not catch it."""


class _Work(Generic[T]):
    """A generator between its turns. One thread at a time advances it."""

    def __init__(self, steps: Steps[T]) -> None:
        self.result: T
        self.is_done = False
        self.size_done = 0
        self.next_size = 0
        self.abandoned = threading.Event()
        self._steps = steps

    def advance(self, allowance: int) -> None:
        """Runs the next step, and those after it that keep this turn within the allowance."""
        end = self.size_done + allowance
        try:
            while not self.abandoned.is_set():
                self.size_done += self.next_size
                self.next_size = next(self._steps)
                if self.size_done + self.next_size > end:
                    return
        except StopIteration as stop:
            self.result, self.is_done = stop.value, True

    def take_turn(self) -> None:
        _abandoned.set(self.abandoned)
        self.advance(TURN_SIZE)


async def run_steps(steps: Steps[T]) -> T:
    """What the generator does before its first `yield` runs on the event loop, so it must be trivial."""
    work = _Work(steps)
    work.advance(INLINE_SIZE)
    try:
        while not work.is_done:
            await asyncio.get_running_loop().run_in_executor(_lane(work.size_done + work.next_size), work.take_turn)
    finally:
        work.abandoned.set()
    return work.result


async def run_step(size: int, step: Callable[[], T]) -> T:
    """Runs work that is a single step."""
    if size <= INLINE_SIZE:
        return step()
    return await asyncio.get_running_loop().run_in_executor(_lane(size), step)


def _lane(size: int) -> ThreadPoolExecutor:
    return next(lane for largest, lane in _LANES.items() if size <= largest)


@contextlib.contextmanager
def interruptible(cpu_seconds: float) -> Iterator[None]:
    """Raises Interrupted inside the block once it has had `cpu_seconds`, or its client has left.

    This is for Python code that cannot be cut into steps, such as a chat template. It makes every call slower, and may
    interrupt any of them, so the block must hold no lock and change nothing that outlives it.
    """
    abandoned = _abandoned.get()
    deadline = thread_time() + cpu_seconds
    calls_until_check = _CALLS_BETWEEN_CHECKS

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        nonlocal calls_until_check
        calls_until_check -= 1
        # Python would swallow an exception in a generator that it is closing.
        if calls_until_check <= 0 and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            calls_until_check = _CALLS_BETWEEN_CHECKS
            if thread_time() > deadline or (abandoned and abandoned.is_set()):
                raise Interrupted

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)
