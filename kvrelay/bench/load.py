"""Sends a workload and records when each token arrives.

One Python process reads about 10,000 messages a second, fewer than a GPU makes, so many streams are split over several.
"""

import asyncio
import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import uvloop

from kvrelay.bench.grpc_target import GrpcTarget
from kvrelay.bench.openai_target import OpenAiTarget
from kvrelay.bench.settings import BenchSettings
from kvrelay.bench.target import Result, ServedModel, Target, TargetError
from kvrelay.bench.workloads import Request
from kvrelay.shared.runtime.sockets import allow_sockets

_STREAMS_PER_PROCESS = 64
_MAX_PROCESSES = min(4, max(1, (os.cpu_count() or 1) // 4))  # most cores are left to the server

Progress = Callable[[float], None]  # is told the share of output tokens that have come


def describe(settings: BenchSettings) -> ServedModel:
    async def ask() -> ServedModel:
        async with contextlib.aclosing(_connect(settings)) as target:
            return await target.describe()

    return uvloop.run(ask())


def send(
    settings: BenchSettings, requests: Sequence[Request], concurrency: int | None, progress: Progress | None = None
) -> list[Result]:
    """Returns the results in the order of `requests`, which is also the order of their arrivals."""
    streams = min(concurrency or len(requests), len(requests))
    count = min(_MAX_PROCESSES, max(1, streams // _STREAMS_PER_PROCESS))
    shares = [(settings, requests[i::count], len(range(i, streams, count))) for i in range(count)]
    context = multiprocessing.get_context("spawn")
    pipes: list[Connection] = []

    def start_together() -> float:
        for pipe in pipes:
            _receive(pipe)
        start = time.monotonic()
        for pipe in pipes:
            pipe.send(start)
        return start

    with contextlib.ExitStack() as stack:
        for _ in shares[1:]:
            ours, theirs = context.Pipe()
            process = context.Process(target=_assist, args=(theirs,), daemon=True)
            process.start()
            stack.callback(process.kill)
            theirs.close()
            pipes.append(stack.enter_context(ours))
        for pipe, share in zip(pipes, shares[1:], strict=True):
            pipe.send(share)
        parts = [uvloop.run(_send_share(*shares[0], start_together, progress))]
        parts += [_receive(pipe) for pipe in pipes]
    return [parts[i % count][i // count] for i in range(len(requests))]


def _assist(pipe: Connection) -> None:
    def start_together() -> float:
        pipe.send([])
        return pipe.recv()

    with contextlib.suppress(KeyboardInterrupt):
        try:
            settings, requests, concurrency = pipe.recv()
            pipe.send(uvloop.run(_send_share(settings, requests, concurrency, start_together)))
        except TargetError as error:
            pipe.send(error)


def _receive(pipe: Connection) -> list[Result]:
    if isinstance(message := pipe.recv(), TargetError):
        raise message
    return message


async def _send_share(
    settings: BenchSettings,
    requests: Sequence[Request],
    concurrency: int,
    start_together: Callable[[], float],
    progress: Progress | None = None,
) -> list[Result]:
    allow_sockets(concurrency)
    results = [Result(len(request.prompt), request.output_tokens) for request in requests]
    slots = asyncio.Semaphore(concurrency)
    async with contextlib.aclosing(_connect(settings)) as target:
        payloads = [target.encode(request) for request in requests]
        await target.describe()
        reporter = asyncio.create_task(_report_progress(results, progress)) if progress else None
        start = start_together()
        async with asyncio.TaskGroup() as group:
            for request, payload, result in zip(requests, payloads, results, strict=True):
                if (wait := start + request.arrival - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                await slots.acquire()
                task = group.create_task(_send_one(target, payload, result, settings.request_timeout))
                task.add_done_callback(lambda _: slots.release())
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
            result.error = f"the server counted {reported} tokens in and out, not {sent}"
    except TargetError as error:
        result.error = str(error)
    except TimeoutError:
        result.error = f"not finished after {timeout:g} s"
    result.ended = time.monotonic()


async def _report_progress(results: list[Result], progress: Progress) -> None:
    total = sum(result.output_tokens for result in results)
    while True:
        progress(sum(result.output_tokens if result.ended else len(result.times) for result in results) / total)
        await asyncio.sleep(0.5)


def _connect(settings: BenchSettings) -> Target:
    return OpenAiTarget(settings) if settings.url else GrpcTarget(settings)
