import asyncio
import contextlib
import json
import os
import signal

import psutil
import pytest

from kvrelay.services.decode.grammar_compiler import GrammarCompiler, GrammarLimits
from kvrelay.shared.engine.sampling.grammar import advance_all, preview_all
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.request import Owner, Prompt, Request, SamplingParams
from tests.support.fake_workers import until
from tests.support.models import VOCAB_SIZE, tiny_model

DIGITS = "start: /[0-9]+/"


def schema(**keywords):
    return "start: %json " + json.dumps(keywords)


def endless(number=0):
    """It would compile for minutes, into gigabytes."""
    return schema(type="integer", multipleOf=99999989 - 2 * number)


def hungry(number):
    """The mask after "a" takes over 16 MiB."""
    return f"start: /[ab]x{{{40_000 + number}}}/"


# It compiles at once. After "!", the next mask spells out a gigabyte.
TRAP = 'start: /[0-9]+/ | "!" trap\ntrap: %json ' + json.dumps(
    {
        "type": "array",
        "items": {"const": "x" * 1000},
        "minItems": 1_000_000,
        "x-guidance": {"whitespace_flexible": False},
    }
)


def token(text):
    return json.loads((tiny_model() / "tokenizer.json").read_text())["model"]["vocab"][text]


def opening(compiler, grammar, tenant="", job=0, output=()):
    sampling = SamplingParams(grammar=grammar)
    request = Request("r", Prompt([1]), sampling, output_token_ids=list(output), owner=Owner(tenant, job=job))
    return asyncio.ensure_future(compiler.open(request, VOCAB_SIZE))


def processes(fork_server):
    return psutil.Process(fork_server.pid).children()


def stopped(fork_server):
    return [each for each in processes(fork_server) if each.status() == psutil.STATUS_STOPPED]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def allows(grammar, text):
    [allowed] = preview_all([(grammar, [])])[grammar]
    return bool(allowed[token(text) // 32] >> token(text) % 32 & 1)


async def test_a_grammar_is_compiled_once_for_all_choices_and_later_requests_of_a_tenant(fork_server):
    compiler = GrammarCompiler(fork_server, num_cores=16)
    for job in range(2):
        for grammar in await asyncio.gather(*(opening(compiler, DIGITS, job=job) for _ in range(128))):
            grammar.close()
    assert compiler.num_compiles == 1
    await opening(compiler, DIGITS, tenant="other")
    assert compiler.num_compiles == 2


async def test_many_requests_for_one_grammar_are_spread_over_processes(fork_server):
    compiler = GrammarCompiler(fork_server, 6, GrammarLimits(sequences_per_process=2))
    grammars = [await opening(compiler, "start: /1a|2b/", job=job) for job in range(10)]
    assert len(processes(fork_server)) == 3
    advance_all((grammar, [token("12"[index % 2])]) for index, grammar in enumerate(grammars))
    assert [allows(grammar, "a") for grammar in grammars] == [True, False] * 5


@pytest.mark.parametrize(
    "limits",
    [GrammarLimits(compile_seconds=0.3), GrammarLimits(compile_seconds=1000, memory_bytes=16 << 20)],
    ids=["time", "memory"],
)
async def test_a_grammar_past_a_limit_is_refused_and_not_tried_again(fork_server, limits):
    compiler = GrammarCompiler(fork_server, 2, limits)
    for _ in range(2):
        errors = await asyncio.gather(*(opening(compiler, endless()) for _ in range(8)), return_exceptions=True)
        assert all(error.code is Code.INVALID_ARGUMENT and "too complex" in error.message for error in errors)
        assert compiler.num_compiles == 2  # Once in each lane.
    await until(lambda: not processes(fork_server))
    assert allows(await opening(compiler, schema(type="integer", multipleOf=7)), "7")


async def test_a_grammar_too_slow_for_the_quick_lane_is_served_by_the_slow_one(fork_server):
    compiler = GrammarCompiler(fork_server, 2, GrammarLimits(quick_compile_seconds=0.001))
    fields = {f"k{number}": {"type": "string", "pattern": f"^[a-z]{{{number % 50}}}$"} for number in range(400)}
    assert allows(await opening(compiler, schema(type="object", properties=fields)), "{")
    assert compiler.num_compiles == 2


async def test_hard_grammars_hold_up_no_other_and_stop_when_their_last_client_leaves(fork_server):
    compiler = GrammarCompiler(fork_server, 2, GrammarLimits(quick_compile_seconds=0.05, compile_seconds=1000))
    hard = [opening(compiler, endless(number), job=1) for number in range(40)]
    assert allows(await opening(compiler, DIGITS, job=2), "1")
    assert compiler.num_compiles < 10 and not any(each.done() for each in hard)
    for each in hard:
        each.cancel()
    await until(lambda: len(processes(fork_server)) == 1)


async def test_one_client_leaving_does_not_stop_the_compile_for_another(fork_server):
    compiler = GrammarCompiler(fork_server, 2)
    leaves, stays = opening(compiler, DIGITS, job=1), opening(compiler, DIGITS, job=2)
    await until(lambda: compiler.num_compiles)
    leaves.cancel()
    assert allows(await stays, "1") and compiler.num_compiles == 1


async def test_a_mask_past_the_limit_fails_its_sequence_and_the_others_of_that_process_can_resume(fork_server):
    compiler = GrammarCompiler(fork_server, 2, GrammarLimits(step_seconds=0.2))
    before, culprit, after = [await opening(compiler, TRAP, job=job) for job in range(3)]
    stranger = await opening(compiler, TRAP, tenant="other")
    one = [token("1")]
    advance_all([(before, one), (culprit, [token("!")]), (after, one), (stranger, one)])
    assert culprit.error.code is Code.INVALID_ARGUMENT and "too complex" in culprit.error.message
    assert before.error.code is after.error.code is Code.UNAVAILABLE
    assert stranger.error is None
    resumed = await opening(compiler, TRAP, output=one * 600)
    assert allows(resumed, "2") and not allows(resumed, "!")


async def test_a_step_that_races_with_an_abort_harms_no_other_sequence(fork_server):
    compiler = GrammarCompiler(fork_server, 2)
    aborted, other = [await opening(compiler, "start: /[12][ab][34]/") for _ in range(2)]
    advance_all([(aborted, [token("1")]), (other, [token("1")])])
    aborted.close()
    advance_all([(aborted, [token("a")]), (other, [token("a")])])
    assert aborted.error.code is Code.CANCELLED and other.error is None and allows(other, "3")


async def test_processes_are_limited_for_each_job_and_idle_ones_are_evicted(fork_server):
    compiler = GrammarCompiler(fork_server, 2, GrammarLimits(processes_per_job=3, idle_processes=2))
    batch = [opening(compiler, f"start: /a{{{count}}}/", job=1) for count in range(1, 9)]
    await asyncio.gather(*batch[:3])
    small = await opening(compiler, DIGITS, job=2)
    assert compiler.num_compiles == 4
    for each in batch:
        (await each).close()
    small.close()
    await until(lambda: len(processes(fork_server)) == 2)
    await opening(compiler, DIGITS)
    assert compiler.num_compiles == 9


async def test_killed_processes_are_replaced(fork_server):
    compiler = GrammarCompiler(fork_server, 2)
    grammar = await opening(compiler, DIGITS)
    [process] = processes(fork_server)
    process.kill()
    await until(lambda: not processes(fork_server))
    os.kill(fork_server.pid, signal.SIGKILL)
    await until(lambda: psutil.Process(fork_server.pid).status() == psutil.STATUS_ZOMBIE)
    advance_all([(grammar, [token("1")])])
    assert grammar.error.code is Code.UNAVAILABLE
    assert allows(await opening(compiler, DIGITS, output=[token("1")]), "2")


async def test_wrong_output_to_resume_from_leaves_the_process_to_the_others(fork_server):
    compiler = GrammarCompiler(fork_server, 2)
    other = await opening(compiler, DIGITS)
    with pytest.raises(RequestError, match="does not follow"):
        await opening(compiler, DIGITS, output=[token("a")])
    advance_all([(other, [token("1")])])
    assert other.error is None


async def test_a_step_leaves_slow_masks_behind_and_a_job_works_on_one_of_them_at_a_time(fork_server):
    compiler = GrammarCompiler(fork_server, 2, GrammarLimits(step_seconds=1000, memory_bytes=1 << 30))
    slow = [await opening(compiler, TRAP + "\n" * number, job=1) for number in range(3)]
    advance_all([(grammar, [token("!")]) for grammar in slow], patience_seconds=0)
    assert not any(grammar.catch_up() for grammar in slow)
    await until(lambda: len(stopped(fork_server)) == 2)
    for process in processes(fork_server):
        process.kill()
    await until(lambda: all(grammar.catch_up() for grammar in slow))
    assert all(grammar.error for grammar in slow)


async def test_late_masks_and_those_that_waited_for_their_process_are_right(fork_server):
    compiler = GrammarCompiler(fork_server, 2)
    first, second, drafting = [await opening(compiler, "start: /1a|2b/") for _ in range(3)]
    [process] = processes(fork_server)
    process.suspend()
    advance_all([(first, [token("1")])], patience_seconds=0.01)
    advance_all([(second, [token("2")])], patience_seconds=0.01)
    assert len(preview_all([(drafting, [token("1")])], patience_seconds=0.01)[drafting]) == 1
    assert not first.catch_up() and not second.catch_up()
    process.resume()
    await until(lambda: first.catch_up() and second.catch_up())
    assert (allows(first, "a"), allows(first, "b"), allows(second, "b")) == (True, False, True)
    assert len(preview_all([(drafting, [token("1")])], patience_seconds=60)[drafting]) == 2


async def test_a_jobs_processes_take_turns_once_they_outgrow_its_memory(fork_server):
    compiler = GrammarCompiler(fork_server, 2, GrammarLimits(memory_bytes_per_job=4 << 20))
    texts = [hungry(number) for number in range(3)]
    kept, handed_back = [await opening(compiler, text, job=1) for text in texts[:2]]
    advance_all([(handed_back, [token("a")])])
    advance_all([(kept, [token("a")])])
    advance_all([(kept, [token("x")]), (handed_back, [token("x")])])
    assert kept.error is None and handed_back.error.code is Code.UNAVAILABLE
    handed_back.close()
    resumed = opening(compiler, texts[1], job=1, output=[token("a")])
    assert allows(await opening(compiler, texts[2], job=2), "a")
    assert not resumed.done() and compiler.num_compiles == 3
    kept.close()
    assert allows(await resumed, "x")
    await until(lambda: len(processes(fork_server)) == 2)


async def test_a_process_that_grows_without_reporting_ends_its_jobs_others_and_blames_none_of_them(fork_server):
    limits = GrammarLimits(step_seconds=1000, memory_bytes=128 << 20, memory_bytes_per_job=16 << 20)
    compiler = GrammarCompiler(fork_server, 2, limits)
    growing, waiting = [await opening(compiler, TRAP + "\n" * number, job=1) for number in range(2)]
    bystander = await opening(compiler, DIGITS, job=2)
    advance_all([(growing, [token("!")]), (waiting, [token("!")])], patience_seconds=0)
    await until(lambda: growing.catch_up() and waiting.catch_up())
    assert {growing.error.code, waiting.error.code} == {Code.INVALID_ARGUMENT, Code.UNAVAILABLE}
    advance_all([(bystander, [token("1")])])
    assert bystander.error is None


async def test_only_as_many_of_a_jobs_waiting_grammars_start_as_there_is_room_for(fork_server):
    compiler = GrammarCompiler(fork_server, 16, GrammarLimits(memory_bytes_per_job=4 << 20))
    first = await opening(compiler, hungry(0), job=1)
    advance_all([(first, [token("a")])])
    waiting = {opening(compiler, hungry(number), job=1, output=[token("a")]) for number in (1, 2, 3)}
    await opening(compiler, DIGITS, job=2)
    first.close()
    while waiting:
        [opened], waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        assert compiler.num_compiles == 5 - len(waiting)
        advance_all([(opened.result(), [token("x")])])
        assert opened.result().error is None
        opened.result().close()


@pytest.mark.parametrize("was_idle", [False, True])
async def test_a_job_is_not_charged_for_a_process_that_only_others_use(fork_server, was_idle):
    compiler = GrammarCompiler(fork_server, 2, GrammarLimits(memory_bytes_per_job=4 << 20))
    first = await opening(compiler, hungry(0), job=1)
    advance_all([(first, [token("a")])])
    if was_idle:
        first.close()
    await opening(compiler, hungry(0), job=2)
    if not was_idle:
        first.close()
    second = await opening(compiler, hungry(1), job=1, output=[token("a")])
    advance_all([(second, [token("x")])])
    assert second.error is None


@pytest.fixture
async def stuck(fork_server):
    """A compiler, and two sequences of one job whose masks never come. Both of their processes are stopped."""
    compiler = GrammarCompiler(
        fork_server, 2, GrammarLimits(step_seconds=1000, memory_bytes=1 << 30, memory_bytes_per_job=1 << 31)
    )
    working = await opening(compiler, TRAP, job=1)
    [process] = processes(fork_server)
    process.suspend()
    advance_all([(working, [token("!")])], patience_seconds=0)
    waiting = await opening(compiler, TRAP + "\n", job=1)
    advance_all([(waiting, [token("!")])], patience_seconds=0)
    await until(lambda: len(stopped(fork_server)) == 2)
    children = processes(fork_server)
    yield compiler, working, waiting
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()


async def test_no_stopped_process_outlives_the_fork_server(fork_server, stuck):
    children = processes(fork_server)
    fork_server.close()
    await until(lambda: all(map(has_ended, children)))


async def test_work_on_late_masks_stops_when_their_last_client_leaves(fork_server, stuck):
    _, working, waiting = stuck
    waiting.close()
    working.close()
    await until(lambda: not processes(fork_server))


async def test_a_resume_that_waits_for_a_stopped_process_holds_up_no_other(stuck):
    compiler, _, _ = stuck
    blocked = opening(compiler, TRAP + "\n", job=2, output=[token("1")])
    other = opening(compiler, DIGITS, tenant="other", output=[token("1")])
    await until(other.done)
    assert allows(other.result(), "2") and not blocked.done()
    blocked.cancel()


async def test_a_slow_mask_that_waited_for_its_process_waits_for_its_jobs_turn_too(fork_server, stuck):
    compiler, _, _ = stuck
    slow = await opening(compiler, TRAP + "\n\n", job=1)
    with slow._process._exchanging:
        advance_all([(slow, [token("!")])], patience_seconds=0)
    await until(lambda: len(stopped(fork_server)) == 3)
