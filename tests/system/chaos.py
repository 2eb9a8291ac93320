"""Seeded traffic while workers, the store and Redis are killed, frozen and restarted: `python -m tests.system.chaos`.

The same requests run twice, first undisturbed. The second run has a fault in the middle of each round of requests.
A fault heals in the background, so up to two are in force at once.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import sys
import tempfile
import time
from dataclasses import dataclass, field

import psutil

from kvrelay import AsyncClient, RequestError
from tests.support.models import VOCAB_SIZE, tiny_model
from tests.support.redis import RedisServer
from tests.support.stack import Stack

KINDS = ("kill", "freeze", "restart")
CONCURRENCY = 16
HANG_SECONDS = 180
NEAR_TIE = 1e-3  # in logits
FLAT_BYTES = 48 << 20  # what allocators keep after a peak


@dataclass
class Case:
    prompt: list[int]
    options: dict
    cancel_after: int | None  # tokens; 0 is before the first


@dataclass
class Answer:
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    error: str | None = None
    pause: float = 0.0  # the longest wait for a message, the first included


@dataclass
class Report:
    figures: dict = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def make_cases(rng, count):
    def tokens(length):
        return rng.choices(range(3, VOCAB_SIZE), k=length)

    documents = [tokens(rng.randrange(100, 900)) for _ in range(24)]
    cases = []
    for _ in range(count):
        prompt = rng.choice([tokens(rng.randrange(1, 100)), tokens(rng.randrange(512, 800)), rng.choice(documents)])
        options = {"max_tokens": rng.randrange(1, 128), "ignore_eos": True, "temperature": 0}
        if rng.random() < 0.5:
            options |= {"temperature": 0.8, "top_k": 50, "seed": rng.randrange(1 << 32)}
        options |= rng.choice(
            [{}] * 5
            + [{"frequency_penalty": 0.5, "repetition_penalty": 1.2}, {"stop": ["ee", "o "]}]
            + [{"regex": r"([a-m]{3}[0-9]-){12}", "ignore_eos": False}]
        )
        cancel_after = rng.randrange(options["max_tokens"]) // 2 if rng.random() < 0.1 else None
        cases.append(Case(prompt + tokens(rng.randrange(20)), options, cancel_after))
    return cases


def make_faults(rng, targets, count):
    """(target, kind) pairs. Every target meets every kind before any meets one twice."""
    faults, order = [], rng.sample(targets, len(targets))
    while len(faults) < count:
        block = [(target, KINDS[(place + len(faults) // len(order)) % 3]) for place, target in enumerate(order)]
        faults += rng.sample(block, len(block))
    return faults[:count]


async def ask(client, case, *, may_cancel=False, **options):
    answer, last = Answer(), time.monotonic()
    cancel_after = case.cancel_after if may_cancel else None
    try:
        async with (
            asyncio.timeout(0.01 if cancel_after == 0 else HANG_SECONDS),
            contextlib.aclosing(client.stream(case.prompt, **case.options | options)) as stream,
        ):
            async for part in stream:
                answer.pause, last = max(answer.pause, time.monotonic() - last), time.monotonic()
                answer.token_ids += part.token_ids
                answer.text += part.text
                answer.finish_reason = part.finish_reason
                if cancel_after and len(answer.token_ids) >= cancel_after:
                    break
    except TimeoutError:
        answer.error = None if cancel_after == 0 else "it hung"
    except RequestError as error:
        answer.error = f"{error.code.name}: {error}"
    return answer


async def ask_all(client, cases, midway=None, **options):
    """`midway` is called while the first requests are streaming and the later ones are yet to be sent."""
    slots = asyncio.Semaphore(CONCURRENCY)

    async def one(case):
        async with slots:
            return await ask(client, case, **options)

    tasks = [asyncio.create_task(one(case)) for case in cases]
    if midway:
        for finished in itertools.islice(asyncio.as_completed(tasks), len(cases) // 4):
            await finished
        midway()
    return await asyncio.gather(*tasks)


async def inflict(target, kind, seconds):
    assert target.running, f"{target.popen.args} ended by itself, with {target.popen.returncode}"
    if kind == "freeze":
        target.freeze()
        await asyncio.sleep(seconds)
        target.thaw()
        return
    if kind == "kill":
        target.kill()
    else:
        target.popen.terminate()
        status = await asyncio.to_thread(target.popen.wait, 90)
        assert status == 0, f"{target.popen.args} ended with {status} on SIGTERM"
    await asyncio.to_thread(target.start().wait_ready)


async def disturbed_run(client, cases, faults, rng, longest_freeze):
    answers, healing = [], {}
    for number, (target, kind) in enumerate(faults):
        seconds = rng.uniform(0.1, 1) * longest_freeze
        while (pending := {task for task in healing.values() if not task.done()}) and (
            len(pending) > 1 or healing.get(target) in pending
        ):
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        if target in healing:
            healing[target].result()

        def strike(target=target, kind=kind, seconds=seconds):
            healing[target] = asyncio.create_task(inflict(target, kind, seconds))

        batch = cases[number * len(cases) // len(faults) : (number + 1) * len(cases) // len(faults)]
        answers += await ask_all(client, batch, strike, may_cancel=True, cache_salt="disturbed")
        pause = max(answer.pause for answer in answers[-len(batch) :])
        print(
            f"{number + 1:3}/{len(faults)} {kind:<8}{getattr(target, 'name', 'redis'):<14} longest pause {pause:.1f} s"
        )
    await asyncio.gather(*healing.values())
    return answers


async def is_near_tie(client, case, expected, actual):
    """Whether, undisturbed, a tiny bias toward the first differing token is enough to give that token."""
    pairs = enumerate(zip(expected.token_ids, actual.token_ids, strict=False))
    if (place := next((place for place, (ours, its) in pairs if ours != its), None)) is None:
        return False
    biased = await ask(client, case, logit_bias={actual.token_ids[place]: NEAR_TIE})
    return biased.token_ids[: place + 1] == actual.token_ids[: place + 1]


def is_same(case, expected, actual):
    if case.cancel_after is not None and not actual.finish_reason:
        return expected.token_ids[: len(actual.token_ids)] == actual.token_ids and expected.text.startswith(actual.text)
    return all(getattr(actual, name) == getattr(expected, name) for name in ("token_ids", "text", "finish_reason"))


def private_bytes(stack):
    memories = {process.name: psutil.Process(process.popen.pid).memory_info() for process in stack.processes}
    return {name: memory.rss - getattr(memory, "shared", 0) for name, memory in memories.items()}


async def examine(stack, redis, seed, num_requests, num_faults, longest_freeze):
    rng, report = random.Random(seed), Report()
    cases = make_cases(rng, num_requests)
    faults = make_faults(rng, [*stack.workers, stack.store, redis], num_faults)
    async with AsyncClient(stack.door.address) as client:
        # Only the front door lives through the faults, so the undisturbed run is what would show the others' leaks.
        references = await ask_all(client, cases[: len(cases) // 4])
        warm = private_bytes(stack)
        references += await ask_all(client, cases[len(references) :])
        undisturbed = private_bytes(stack)
        answers = await disturbed_run(client, cases, faults, rng, longest_freeze)
        near_ties = 0
        for number, (case, expected, actual) in enumerate(zip(cases, references, answers, strict=True)):
            if error := expected.error or actual.error:
                report.problems.append(f"request {number} failed: {error}")
            elif not is_same(case, expected, actual):
                if await is_near_tie(client, case, expected, actual):
                    near_ties += 1
                else:
                    report.problems.append(f"request {number} ({case.options}) differs: {expected} and {actual}")
    try:
        stack.wait_ready()
        stack.assert_clean()
    except AssertionError as error:
        report.problems.append(f"not clean at the end: {error}")
    report.problems += [f"{each.name} logged a traceback" for each in stack.processes if "Traceback" in each.log_text()]
    growth = {name: max(size, undisturbed[name]) - warm[name] for name, size in private_bytes(stack).items()}
    report.problems += [f"{name} grew by {size >> 20} MiB" for name, size in growth.items() if size > FLAT_BYTES]
    pauses = sorted(answer.pause for answer in answers)
    plain_pauses = [answer.pause for case, answer in zip(cases, answers, strict=True) if "regex" not in case.options]
    report.figures = {
        "requests": len(answers),
        "cancelled": sum(not answer.finish_reason and not answer.error for answer in answers),
        "tokens": sum(len(answer.token_ids) for answer in answers),
        "faults": len(faults),
        "streams moved off a lost worker": int(stack.door.metric("kvrelay_failovers_total", reason="lost")),
        "requests handed back by a draining one": int(stack.door.metric("kvrelay_failovers_total", reason="draining")),
        "hand-offs completed": int(stack.door.metric("kvrelay_handoffs_total", result="complete")),
        "hand-offs cut short": int(stack.door.metric("kvrelay_handoffs_total", result="partial")),
        "near ties": near_ties,
        "pause in seconds: median, 99th percentile, longest": [
            round(pauses[int(share * (len(pauses) - 1))], 2) for share in (0.5, 0.99, 1)
        ],
        # A worker loads its tokenizer for its first grammar.
        "longest pause without a grammar": round(max(plain_pauses, default=0), 2),
        "memory growth in MiB": {name: round(size / 2**20, 1) for name, size in growth.items()},
    }
    return report


def run_chaos(folder, *, seed, num_requests, num_faults, longest_freeze=8.0):
    # Pool, arena and Redis are all too small for the traffic, so that each tier evicts.
    # The drain is short, so that some streams are handed back. The slack is the default of the product.
    sizes = {
        "worker_args": ["--kv-cache-tokens", 6144, "--drain-seconds", 1, "--prefetch-slack", 0.5],
        "store_args": ["--memory-bytes", "32MiB"],
    }
    with (
        RedisServer(folder, "--maxmemory", "128mb", "--maxmemory-policy", "allkeys-lru") as redis,
        Stack(tiny_model(), folder, prefill=2, decode=2, backend=redis.url, **sizes) as stack,
    ):
        return asyncio.run(examine(stack, redis, seed, num_requests, num_faults, longest_freeze))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=36)
    parser.add_argument("--logs", metavar="DIR", help="Keep the services' logs here.")
    flags = parser.parse_args()
    if not 0 < flags.faults <= flags.requests:
        parser.error("--faults must be from 1 to --requests")
    sys.stdout.reconfigure(line_buffering=True)
    print(f"Running {flags.requests} requests undisturbed, then again with {flags.faults} faults.")
    with tempfile.TemporaryDirectory() as scratch:
        report = run_chaos(flags.logs or scratch, seed=flags.seed, num_requests=flags.requests, num_faults=flags.faults)
    for name, value in report.figures.items():
        print(f"{name}: {value}")
    print(*report.problems or ["No stream differed, failed or hung; no page leaked; memory is flat."], sep="\n")
    return 1 if report.problems else 0


if __name__ == "__main__":
    sys.exit(main())
