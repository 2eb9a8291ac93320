"""A worker whose store has the head of a prompt in its arena, and the rest in a backend whose look-ups hang."""

import asyncio
from types import SimpleNamespace

import pytest

from kvrelay.shared.engine.scheduling.sequence import Sequence
from kvrelay.shared.offload.prefetcher import FetchState
from kvrelay.shared.offload.settings import TierSettings
from kvrelay.shared.request import Owner, Prompt
from kvrelay.shared.worker.prefill import prefill
from tests.support.simulation import PAGE, Simulation, expected_output, prompt

DOCUMENT = prompt(0, 10 * PAGE + 1)
ARENA_PAGES = 4
# It outlasts any test, so only the prompt's own cost can end a wait.
SLACK = 600


def worker_with_hung_backend(monkeypatch, seconds_per_page, windows=(0,)):
    monkeypatch.setattr(TierSettings, "first_lookup_seconds", 0.01)
    first = Simulation(windows=windows)
    first.generate(DOCUMENT[: ARENA_PAGES * PAGE + 1])
    in_arena = set(first.store.pages)
    first.generate(DOCUMENT)
    first.store.only_in_backend = set(first.store.pages) - in_arena
    first.store.backend_lookups.clear()
    sim = Simulation(store=first.store, windows=windows, prefetch_policy="adaptive", prefetch_slack=SLACK)
    monkeypatch.setattr(sim.engine.rate, "seconds_per_page", lambda: seconds_per_page)
    return sim


def run_until_it_awaits_the_backend(sim, seq):
    sim.run_until(lambda: (fetch := sim.prefetcher._fetches.get(seq)) and fetch.state is FetchState.AWAITING_BACKEND)


@pytest.mark.parametrize("windows", [(0,), (0, 2 * PAGE)], ids=["full attention", "with a window"])
def test_a_cheap_prompt_takes_what_the_arena_has_and_computes_the_rest(monkeypatch, windows):
    sim = worker_with_hung_backend(monkeypatch, 0.005, windows)
    seq = sim.add(DOCUMENT, 3)
    sim.run_until(lambda: seq.ended)
    sim.store.backend_lookups.set()
    sim.settle()
    assert (seq.sources.cached, sim.tokens(seq)) == (ARENA_PAGES * PAGE, expected_output(DOCUMENT, 3))
    sim.assert_conserved()


@pytest.mark.parametrize("windows", [(0,), (0, 2 * PAGE)], ids=["full attention", "with a window"])
def test_a_costly_prompt_pulls_from_the_arena_first_and_then_waits_for_the_backend(monkeypatch, windows):
    sim = worker_with_hung_backend(monkeypatch, 60, windows)
    seq = sim.add(DOCUMENT, 3)
    run_until_it_awaits_the_backend(sim, seq)
    assert sim.engine.cache.match(seq.reusable_keys).edge == ARENA_PAGES
    sim.store.backend_lookups.set()
    sim.settle()
    assert (seq.sources.cached, sim.tokens(seq)) == (10 * PAGE, expected_output(DOCUMENT, 3))


def test_prompts_that_wait_for_the_backend_hold_up_no_other(monkeypatch):
    sim = worker_with_hung_backend(monkeypatch, 60)
    for seed in range(1, 4):
        run_until_it_awaits_the_backend(sim, sim.add(prompt(seed, 2 * PAGE + 1)))
    seq = sim.add(DOCUMENT[: ARENA_PAGES * PAGE + 1])
    sim.run_until(lambda: seq.ended)
    sim.store.backend_lookups.set()
    sim.settle()
    assert seq.sources.cached == ARENA_PAGES * PAGE


@pytest.mark.parametrize(("seconds_per_page", "cached_pages"), [(0.005, ARENA_PAGES), (60, 10)])
async def test_a_prefill_call_reports_the_arenas_pages_first(monkeypatch, seconds_per_page, cached_pages):
    sim, submitted = worker_with_hung_backend(monkeypatch, seconds_per_page), []
    settings = SimpleNamespace(page_size=PAGE, prefix_cache=True, first_lookup_seconds=0.01)
    worker = SimpleNamespace(
        settings=settings,
        serving=lambda: SimpleNamespace(store=sim.store, engine=sim.engine, settings=settings),
        sequence=lambda request, outbox: Sequence(request, b"", PAGE, lambda outputs: None, 0),
        adapters=SimpleNamespace(attach=lambda seq: asyncio.sleep(0)),
        submit=submitted.extend,
        abort=lambda seqs: None,
    )
    call = prefill(worker, "r", Prompt(DOCUMENT), priority=0, durable=False, whole=False, traceparent="", owner=Owner())
    handoff = await anext(call)
    assert handoff.stored_pages == ARENA_PAGES
    (seq,) = submitted
    sim.engine.add(seq)
    if cached_pages > ARENA_PAGES:
        run_until_it_awaits_the_backend(sim, seq)
        sim.store.backend_lookups.set()
    sim.run_until(lambda: handoff.stored_pages == 10)
    sim.store.backend_lookups.set()
    await call.aclose()
    assert handoff.cached_pages == cached_pages
