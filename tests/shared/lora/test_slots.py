"""The slot allocator under the real step loop and scheduler, with a simulated device."""

import os
import random

import pytest

from kvrelay.shared.lora.slots import SlotAllocator
from kvrelay.shared.request import Adapter
from tests.support.simulation import Simulation, expected_output, layout_of, prompt


class Rig(Simulation):
    """Checks, when each step runs, that its sequences' slots hold their adapters."""

    def __init__(self, num_slots, named="abcdef", pinned="", **options):
        super().__init__(**options)
        self.num_slots, self.held, self.loads = num_slots, {}, ""
        self.slots, self.row_slots = SlotAllocator(self, self.engine.scheduler.waiting, self.registry), {}
        self.engine.hooks.append(self.slots)
        self.slots.keep(set(named), list(pinned))
        run = self.device._run

        def checked_run(step, *rest):
            wanted = [seq.request.prompt.adapter and seq.request.prompt.adapter.id for seq in step.seqs]
            assert [self.held.get(self.row_slots.get(row)) for row in step.plan.rows] == wanted
            return run(step, *rest)

        self.device._run = checked_run

    def load(self, slot, adapter_id, path):
        self.held[slot] = adapter_id
        self.loads += adapter_id

    def clear(self, slot):
        del self.held[slot]

    def assign(self, row, slot):
        self.row_slots[row] = slot

    def ask(self, name, max_tokens=2, length=5, **options):
        return self.add(prompt(0, length), max_tokens, adapter=name and Adapter(name, "/" + name), **options)

    def ask_in_turn(self, names):
        for name in names:
            self.ask(name)
            self.settle()


def test_the_least_recently_used_adapter_is_evicted():
    rig = Rig(2)
    rig.ask_in_turn("abacab")
    assert rig.loads == "abcb"


def test_pinned_adapters_stay_but_never_take_the_last_slot():
    rig = Rig(2, pinned="ab")
    rig.ask_in_turn("abcdab")
    assert rig.loads == "abcdb"


def test_an_unloaded_adapter_keeps_its_slot_until_its_last_sequence_ends():
    rig = Rig(2)
    first, second = rig.ask("a", 50), rig.ask("a", 50)
    rig.run_until(lambda: rig.tokens(first) and rig.tokens(second))
    rig.slots.keep(set(), [])
    rig.engine.remove(first)
    rig.run_until(lambda: len(rig.tokens(second)) > 20)
    assert rig.held == {0: "a"}
    rig.settle()
    assert rig.held == {}
    assert rig.metric("kvrelay_adapter_slots", state="free") == 2


def test_a_stream_of_requests_for_one_adapter_starves_no_other_and_the_base_model_never_waits():
    rig = Rig(1)
    rig.ask("a", 6)
    waiter, base = rig.ask("b"), rig.ask(None)
    for _ in range(20):
        rig.ask("a", 6)
        rig.turn()
    assert rig.finished[0] is base
    assert waiter.ended


@pytest.mark.parametrize("names", ["a", "acd"], ids=["one adapter", "several"])
@pytest.mark.parametrize("priority", [0, -100], ids=["earlier", "more urgent"])
def test_another_tenants_backlog_does_not_keep_the_slots(names, priority):
    rig = Rig(1, rows=3)
    rig.store.available = False
    backlog = [rig.ask(names[number % len(names)], 3 + number % 7, priority=priority) for number in range(60)]
    rig.run_until(lambda: rig.finished)
    waiter = rig.ask("b", tenant="other")
    rig.settle()
    assert rig.finished.index(waiter) < 10
    assert all(rig.tokens(seq) for seq in backlog)


def test_planning_costs_nothing_for_those_that_wait_for_a_slot(monkeypatch):
    rig, looks = Rig(1, num_slabs=512, max_waiting_requests=1000), []
    rig.store.available = False
    stream = rig.ask("a", 50)
    waiters = [rig.ask("bc"[number % 2], 1, 33) for number in range(500)]
    rig.run_until(lambda: len(rig.tokens(stream)) > 5 and not rig.prefetcher.num_pulling)
    rig.turn()
    may_start = rig.slots.may_start
    monkeypatch.setattr(rig.slots, "may_start", lambda seq: looks.append(seq) or may_start(seq))
    for _ in range(20):
        rig.turn()
    assert not stream.ended and not looks
    for seq in waiters[20:]:
        rig.engine.remove(seq)
    rig.settle()
    assert all(rig.tokens(seq) for seq in waiters[:20])


@pytest.mark.parametrize("seed", range(int(os.environ.get("SCHEDULER_SEEDS", 12))))
def test_slots_are_right_through_aborts_retractions_and_unloading(seed):
    rng, seqs, windows = random.Random(seed), [], [(0,), (9, 0), (9, 9, 0)][seed % 3]
    rig = Rig(rng.choice([1, 3]), num_slabs=int(layout_of(windows).slabs_for(16)), windows=windows)
    for _ in range(150):
        if rng.random() < 0.4:
            owner = {"tenant": rng.choice("xxyz"), "job": rng.randrange(3), "priority": rng.randrange(2)}
            seqs.append(rig.ask(rng.choice([*"abcdef", None]), rng.randint(1, 30), rng.randint(1, 12), **owner))
        if seqs and rng.random() < 0.1:
            rig.engine.remove(seqs.pop(rng.randrange(len(seqs))))
        if rng.random() < 0.1:
            named = rng.sample("abcdef", 4)
            rig.slots.keep(set(named), named[: rng.randrange(4)])
        rig.turn()
    seqs += [rig.ask("a", 50, length) for length in (1, 2, 3)]  # together they outgrow the pool
    rig.settle()
    assert all(
        rig.tokens(seq) == expected_output(seq.request.prompt.token_ids, seq.sampling.max_tokens) for seq in seqs
    )
    assert rig.metric("kvrelay_retractions_total")
    assert rig.metric("kvrelay_adapter_slots", state="used") == 0
