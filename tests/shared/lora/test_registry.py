import itertools
import random

from kvrelay.shared.lora import registry
from kvrelay.shared.lora.registry import Entry, Registry


def exchange(first, second):
    second.merge_wire(first.to_wire())
    first.merge_wire(second.to_wire())


def test_copies_agree_on_the_last_write_in_whatever_order_they_meet():
    rng, copies, expected = random.Random(0), [Registry() for _ in range(4)], {}
    for step in range(300):
        name = rng.choice("abcde")
        expected[name] = rng.choice(["", f"id{step}"])
        copy = rng.choice(copies)
        copy.merge([Entry(step + 1, name, expected[name])])
        exchange(*rng.sample(copies, 2))
    for pair in itertools.permutations(copies, 2):
        exchange(*pair)
    assert len({copy.digest for copy in copies}) == 1
    assert {entry.name: entry.id for entry in copies[0].loaded()} == {name: id for name, id in expected.items() if id}


def test_a_write_beats_what_it_has_seen_from_a_clock_that_is_ahead():
    ahead, behind = Registry(), Registry()
    ahead.merge([Entry(2**63, "a", "old")])
    exchange(ahead, behind)
    behind.write(Entry(name="a"))
    assert ahead.digest != behind.digest
    exchange(ahead, behind)
    assert ahead.loaded() == []


def test_only_the_latest_unloaded_names_are_remembered(monkeypatch):
    monkeypatch.setattr(registry, "_MAX_UNLOADED", 2)
    copy = Registry()
    for entry in (Entry(name="kept", id="id"), Entry(name="a"), Entry(name="b"), Entry(name="c")):
        copy.write(entry)
    assert [entry.name for entry in copy.to_wire()] == ["kept", "b", "c"]
