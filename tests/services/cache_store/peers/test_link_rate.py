from types import SimpleNamespace

import pytest

from kvrelay.services.cache_store.peers import link_rate
from kvrelay.services.cache_store.peers.link_rate import LAPSE_SECONDS, LinkRate


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(link_rate, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def burst(rate, clock, num_bytes, seconds):
    """Four transfers that begin together, and end one after another."""
    for _ in range(4):
        rate.begin()
    for _ in range(4):
        clock.now += seconds / 4
        rate.end(num_bytes // 4)


def test_sockets_add_up_and_rests_do_not_count(clock):
    rate = LinkRate()
    assert rate.value is None
    for _ in range(3):
        burst(rate, clock, 4000, 0.1)
        clock.now += 1
        assert rate.value == pytest.approx(40_000)


def test_one_slow_burst_outweighs_a_fast_past_until_it_lapses(clock):
    rate = LinkRate()
    for _ in range(100):
        burst(rate, clock, 10**9, 0.1)
    burst(rate, clock, 2 * 10**7, 2)
    assert rate.value == pytest.approx(1e7, rel=0.1)
    clock.now += LAPSE_SECONDS
    assert rate.value is None
