import json
import random
from collections import Counter

import pytest

from benchmarks import two_stores
from benchmarks.hosts import NUM_HOSTS, schedule


@pytest.mark.parametrize("seed", range(5))
def test_every_turn_of_a_chat_goes_to_another_worker_than_the_one_before(seed):
    order, last_workers = schedule(96, 24, random.Random(seed)), {}
    for number, chat in enumerate(order):
        assert last_workers.get(chat) != number % NUM_HOSTS
        last_workers[chat] = number % NUM_HOSTS
    assert len(last_workers) == 96 and max(Counter(order).values()) == 6 and len(order) > 0.95 * 96 * 6


def test_a_smoke_run_of_two_stores_takes_both_rows_from_the_peer(tmp_path):
    assert two_stores.main(["--smoke", "--documents", "12", "--patience", "5", "--out", str(tmp_path / "a.json")]) == 0
    report = json.loads((tmp_path / "a.json").read_text())
    assert len(report["handoff"]["across_ms"]) == 5
    assert report["reuse"]["tokens_by_tier"]["memory"] == 12 * 576 and report["reuse"]["peer_gigabytes"] > 0
