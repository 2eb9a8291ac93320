from types import SimpleNamespace

import pytest

from kvrelay.shared.runtime import inbox as inbox_module
from kvrelay.shared.runtime.inbox import MAX_DRAIN_SECONDS, Inbox


def test_a_flood_of_actions_is_spread_over_several_drains_in_order(monkeypatch):
    done = []
    clock = SimpleNamespace(monotonic=lambda: len(done) * MAX_DRAIN_SECONDS * 0.4)
    monkeypatch.setattr(inbox_module, "time", clock)
    inbox = Inbox()
    for number in range(7):
        inbox.post(lambda number=number: done.append(number))

    after_each = []
    for _ in range(3):
        inbox.drain(0)
        after_each.append(len(done))

    assert after_each == [3, 6, 7]
    assert done == list(range(7))


@pytest.mark.timeout(30)
def test_a_wait_ends_though_its_time_passes_as_it_begins():
    inbox, ran = Inbox(), []
    for number in range(30_000):
        inbox.post(lambda number=number: ran.append(number))
        inbox.drain(0)
        inbox.drain(1e-7)
    assert ran == list(range(30_000))
