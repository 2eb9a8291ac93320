import random

import pytest

from kvrelay.services.cache_store.responses.shelf import Content, Shelf
from kvrelay.shared.errors import Code, RequestError
from kvrelay.v1.response_store_pb2 import RESPONSE_STATUS_ABANDONED as ABANDONED
from kvrelay.v1.response_store_pb2 import RESPONSE_STATUS_CANCELLED as CANCELLED
from kvrelay.v1.response_store_pb2 import RESPONSE_STATUS_COMPLETED as COMPLETED
from kvrelay.v1.response_store_pb2 import RESPONSE_STATUS_IN_PROGRESS as RUNNING

CAPACITY, KEEP_SECONDS, LEASE_SECONDS = 40_000, 100, 10


class Rig:
    def __init__(self):
        self.now, self.evictions = 0, []
        self.shelf = Shelf(CAPACITY, KEEP_SECONDS, lambda: self.evictions.append(self.now), lambda: self.now)

    def put(self, tenant, name, status=COMPLETED, **content):
        self.shelf.put(tenant, name, status, Content(**content), LEASE_SECONDS)

    def update(self, tenant, name, status, first_event=0, **news):
        content = Content(**news)
        return self.shelf.update(tenant, name, status, content, first_event=first_event, lease_seconds=LEASE_SECONDS)

    def find(self, tenant, name):
        try:
            return self.shelf.get(tenant, name)
        except RequestError as error:
            assert error.code is Code.NOT_FOUND
            return None


def test_a_flood_evicts_its_own_tenants_oldest_and_what_can_never_fit_evicts_nothing():
    rig = Rig()
    rig.put("quiet", "old", outcome=b"q" * 10_000)
    for number in range(50):
        rig.put("loud", str(number), outcome=bytes([number]) * 3000)
    assert rig.find("quiet", "old") and rig.find("loud", "49") and not rig.find("loud", "0")
    assert len(rig.shelf) + len(rig.evictions) == 51
    with pytest.raises(RequestError, match="--response-bytes"):
        rig.put("loud", "huge", outcome=bytes(CAPACITY))
    assert len(rig.shelf) + len(rig.evictions) == 51 and rig.find("loud", "49")


def test_what_is_past_its_tenants_share_evicts_nothing():
    rig = Rig()
    for tenant, name, size in [("a", "small", 100), ("b", "large", 19_000), ("b", "small", 100)]:
        rig.put(tenant, name, outcome=bytes(size))
    with pytest.raises(RequestError, match="its tenant's share"):
        rig.put("a", "larger", outcome=bytes(22_000))
    assert not rig.evictions
    rig.put("a", "fair", outcome=bytes(18_000))
    assert rig.find("a", "fair") and rig.find("a", "small") and not rig.find("b", "large")


def test_a_response_expires_on_time_though_it_is_read():
    rig = Rig()
    rig.put("a", "1", input=[b"Hi"])
    rig.now = KEEP_SECONDS
    assert rig.find("a", "1")
    rig.put("a", "2", input=[b"Hi"])
    rig.now += 1
    assert not rig.find("a", "1")
    rig.shelf.expire()
    assert (len(rig.shelf), rig.find("a", "2").content.input) == (1, [b"Hi"])


def test_an_end_is_final_whoever_brought_it():
    rig = Rig()
    for name in ("cancelled", "silent", "done"):
        rig.put("a", name, RUNNING, outcome=b"start")
    rig.shelf.cancel("a", "cancelled")
    rig.update("a", "done", COMPLETED, outcome=b"start")
    rig.now = LEASE_SECONDS + 1
    for name, status in {"cancelled": CANCELLED, "silent": ABANDONED, "done": COMPLETED}.items():
        rig.shelf.cancel("a", name)
        assert rig.update("a", name, RUNNING, outcome=b"late") == status
        assert rig.find("a", name).content.outcome == b"start"


def test_repeated_events_are_skipped_and_a_gap_is_refused():
    rig = Rig()
    rig.put("a", "1", RUNNING, events=[b"0"])
    for events in ([b"1"], [b"1", b"2"], [b"1"]):
        rig.update("a", "1", RUNNING, first_event=1, events=events)
    assert rig.find("a", "1").content.events == [b"0", b"1", b"2"]
    with pytest.raises(RequestError, match="has only 3"):
        rig.update("a", "1", RUNNING, first_event=4, events=[b"4"])


@pytest.mark.parametrize("seed", range(5))
def test_random_use_stays_within_the_budget_mixes_nothing_up_and_leaks_nothing(seed):
    rng, rig, written = random.Random(seed), Rig(), {}
    strings = [bytes([number]) * rng.randrange(1, 1500) for number in range(40)]
    for _ in range(1500):
        name, some = (rng.choice("abc"), str(rng.randrange(12))), rng.choices(strings, k=rng.randrange(1, 6))
        rig.now += rng.random()
        rig.shelf.expire()
        if not (response := rig.find(*name)):
            rig.put(*name, rng.choice([RUNNING, COMPLETED]), input=some, output=some)
            written[name] = some, some
        elif rng.random() < 0.3:
            rig.shelf.delete(*name)
        elif response.status == RUNNING:
            rig.update(*name, RUNNING, len(response.content.events), outcome=some[0], output=some, events=some[:1])
            written[name] = written[name][0], some
        else:
            assert (response.content.input, response.content.output) == written[name]
        held = {(key[0], data) for key in written if (kept := rig.find(*key)) for data in kept.content.strings()}
        assert sum(len(data) for _, data in held) <= rig.shelf.used_bytes <= CAPACITY
    assert rig.evictions
    *others, last = (name for name in written if rig.find(*name))
    for name in others:
        rig.shelf.delete(*name)
    alone = Rig()
    alone.shelf.put(*last, COMPLETED, rig.find(*last).content, 0)
    assert rig.shelf.used_bytes == alone.shelf.used_bytes
