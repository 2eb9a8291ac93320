"""Sends a workload from as many processes as it needs.

One Python process reads about 10,000 messages a second, fewer than a GPU makes, so many streams are split over several.
"""

import contextlib
import os
import time
from collections.abc import Sequence

import uvloop

from kvrelay.bench.sender import Assignment, Progress, connect, send_assignment
from kvrelay.bench.sender_process import SenderProcess
from kvrelay.bench.settings import BenchSettings
from kvrelay.bench.target import Result, ServedModel
from kvrelay.bench.workloads import Request

_STREAMS_PER_PROCESS = 64
_MAX_PROCESSES = min(4, max(1, (os.cpu_count() or 1) // 4))  # Most cores are left to the server.


def describe(settings: BenchSettings) -> ServedModel:
    async def ask() -> ServedModel:
        async with contextlib.aclosing(connect(settings)) as target:
            return await target.describe()

    return uvloop.run(ask())


def send(
    settings: BenchSettings, requests: Sequence[Request], concurrency: int | None, progress: Progress | None = None
) -> list[Result]:
    """Returns the results in the order of `requests`, which is also the order of their arrivals."""
    num_streams = min(concurrency or len(requests), len(requests))
    num_processes = min(_MAX_PROCESSES, max(1, num_streams // _STREAMS_PER_PROCESS))
    # Requests and streams are both dealt out to the processes in turn.
    own, *for_others = (
        Assignment(settings, requests[first::num_processes], concurrency=len(range(first, num_streams, num_processes)))
        for first in range(num_processes)
    )
    with contextlib.ExitStack() as stack:
        others = [stack.enter_context(contextlib.closing(SenderProcess())) for _ in for_others]
        for process, assignment in zip(others, for_others, strict=True):
            process.assign(assignment)

        def start_together() -> float:
            for process in others:
                process.wait_until_ready()
            start = time.monotonic()
            for process in others:
                process.start(start)
            return start

        parts = [uvloop.run(send_assignment(own, start_together, progress))]
        parts += [process.results() for process in others]
    return [parts[index % num_processes][index // num_processes] for index in range(len(requests))]
