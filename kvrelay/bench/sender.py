"""Sends one process's share of a workload, and records when each token arrives."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvrelay.bench.grpc_target import GrpcTarget
from kvrelay.bench.openai_target import OpenAiTarget
from kvrelay.bench.settings import BenchSettings
from kvrelay.bench.target import Result, Target, TargetError
from kvrelay.bench.workloads import Request
from kvrelay.shared.runtime.sockets import allow_sockets

_PROGRESS_SECONDS = 0.5

# It is called with the fraction of the output tokens that have arrived.
Progress = Callable[[float], None]


@dataclass(frozen=True)
class Assignment:
    """The requests that one process sends, and how many of them may be in flight."""

    settings: BenchSettings
    requests: Sequence[Request]
    concurrency: int


def connect(settings: BenchSettings) -> Target:
    return OpenAiTarget(settings) if settings.url else GrpcTarget(settings)


async def send_assignment(
    assignment: Assignment, start_together: Callable[[], float], progress: Progress | None = None
) -> list[Result]:
    """`start_together` blocks until all processes are connected, and returns the time that arrivals count from."""
    allow_sockets(assignment.concurrency)
    results = [Result(len(request.prompt), request.output_tokens) for request in assignment.requests]
    in_flight = asyncio.Semaphore(assignment.concurrency)
    async with contextlib.aclosing(connect(assignment.settings)) as target:
        payloads = [target.encode(request) for request in assignment.requests]
        await target.describe()
        reporter = asyncio.create_task(_report_progress(results, progress)) if progress else None
        start = start_together()
        async with asyncio.TaskGroup() as group:
            for request, payload, result in zip(assignment.requests, payloads, results, strict=True):
                if (wait := start + request.arrival - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                await in_flight.acquire()
                task = group.create_task(_send_one(target, payload, result, assignment.settings.request_timeout))
                task.add_done_callback(lambda _: in_flight.release())
        if reporter:
            reporter.cancel()
    return results


async def _send_one(target: Target, payload: bytes, result: Result, timeout: float) -> None:
    result.sent = time.monotonic()
    try:
        async with asyncio.timeout(timeout):
            reported = await target.stream(payload, result)
        if (received := round(sum(result.counts))) != result.output_tokens:
            result.error = f"asked for {result.output_tokens} tokens and got {received}"
        elif reported and reported != (sent := (result.prompt_tokens, received)):
            result.error = f"the server counted {tuple(reported)} tokens in and out, not {sent}"
    except TargetError as error:
        result.error = str(error)
    except TimeoutError:
        result.error = f"not finished after {timeout:g} s"
    result.ended = time.monotonic()


async def _report_progress(results: list[Result], progress: Progress) -> None:
    total = sum(result.output_tokens for result in results)
    while True:
        progress(sum(result.output_tokens if result.ended else len(result.times) for result in results) / total)
        await asyncio.sleep(_PROGRESS_SECONDS)
