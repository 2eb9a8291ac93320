import asyncio
import threading

import pytest

from kvrelay.services.tokenizer.steps import INLINE_SIZE, TURN_SIZE, Interrupted, interruptible, run_step, run_steps
from tests.support.fake_workers import until

HUGE = 1 << 30


def thread_after(*sizes):
    yield from sizes
    return threading.current_thread()


async def test_only_work_that_is_tiny_in_all_stays_on_the_event_loop():
    here = threading.current_thread()
    assert await run_steps(thread_after(INLINE_SIZE - 1, 1)) is here
    assert await run_steps(thread_after(INLINE_SIZE, 1)) is not here
    assert await run_step(INLINE_SIZE, threading.current_thread) is here
    assert await run_step(INLINE_SIZE + 1, threading.current_thread) is not here


async def test_small_work_does_not_wait_for_large_work():
    released = threading.Event()
    large = [asyncio.create_task(run_step(HUGE, lambda: released.wait(30))) for _ in range(40)]
    await asyncio.sleep(0)
    assert await run_steps(thread_after(TURN_SIZE))
    assert not any(task.done() for task in large)
    released.set()
    assert all(await asyncio.gather(*large))


async def test_large_requests_take_turns():
    order = []

    def steps(name, count):
        for _ in range(count):
            yield HUGE
            order.append(name)

    await asyncio.gather(run_steps(steps("long", 200)), run_steps(steps("short", 2)))
    assert order.count("long") == 200 and "short" not in order[10:]


async def test_work_gets_no_further_step_once_its_client_has_left():
    began, released, done = threading.Event(), threading.Event(), []

    def steps():
        yield HUGE
        for number in range(10):
            began.set()
            released.wait(30)
            done.append(number)
            yield 1

    task = asyncio.create_task(run_steps(steps()))
    await until(began.is_set)
    task.cancel()
    await asyncio.wait([task])
    released.set()
    await run_step(HUGE, list)  # The lane has one thread, so the other work has ended by now.
    assert done == [0]


def test_an_interruptible_block_ends_when_its_time_is_spent():
    def call():
        return 1

    with interruptible(60):
        assert sum(call() for _ in range(20_000)) == 20_000
    with pytest.raises(Interrupted), interruptible(0.01):
        while True:
            call()
