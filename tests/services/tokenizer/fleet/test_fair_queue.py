import random
from collections import Counter

import pytest

from kvrelay.services.tokenizer.fleet.admission import Ticket
from kvrelay.services.tokenizer.fleet.fair_queue import FairQueue
from kvrelay.shared.request import Owner


def push_job(queue, name, count, *, tenant="", weight=1.0, priority=0, tokens=10):
    ticket = Ticket(Owner(tenant, weight), key=name)
    for index in range(count):
        queue.push((name, index), ticket, priority=priority, tokens=tokens)
    return ticket


def take(queue, count):
    names = []
    for _ in range(count):
        names.append((item := queue.peek())[0])
        queue.take(item)
    return names


def test_tenants_get_tokens_by_weight_whatever_the_size_of_their_items():
    queue = FairQueue()
    push_job(queue, "long", 500, tenant="long", tokens=100)
    push_job(queue, "short", 500, tenant="short", tokens=10)
    push_job(queue, "heavy", 500, tenant="heavy", tokens=10, weight=2)
    assert Counter(take(queue, 310)) == {"long": 10, "short": 100, "heavy": 200}


def test_a_latecomer_neither_waits_for_the_backlog_nor_gets_the_turns_that_it_missed():
    queue = FairQueue()
    push_job(queue, "early", 500, tenant="early", priority=-5)
    take(queue, 100)
    push_job(queue, "late", 500, tenant="late")
    assert Counter(take(queue, 20)) == {"early": 10, "late": 10}


def test_generated_tokens_count_too():
    queue = FairQueue()
    talker = push_job(queue, "talker", 50, tenant="talker")
    push_job(queue, "other", 50, tenant="other")
    queue.charge(talker, 200)
    assert take(queue, 21) == ["other"] * 20 + ["talker"]


def test_one_tenants_single_requests_go_by_priority_and_then_by_arrival():
    rng, queue = random.Random(0), FairQueue()
    priorities = [rng.randrange(-2, 3) for _ in range(100)]
    for name, priority in enumerate(priorities):
        push_job(queue, name, 1, priority=priority, tokens=rng.randrange(1, 1000))
    assert take(queue, 100) == sorted(range(100), key=priorities.__getitem__)


def test_a_small_job_passes_a_large_one_of_its_tenant_but_not_a_more_urgent_one():
    queue = FairQueue()
    push_job(queue, "large", 500)
    push_job(queue, "urgent", 100, priority=-1)
    take(queue, 90)
    push_job(queue, "small", 2)
    assert take(queue, 14) == ["urgent"] * 10 + ["large", "small"] * 2


@pytest.mark.parametrize("seed", range(5))
def test_every_item_leaves_exactly_once_and_nothing_is_left_behind(seed):
    rng, queue, waiting = random.Random(seed), FairQueue(), set()
    for name in range(600):
        count = rng.randrange(1, 4)
        push_job(queue, name, count, tenant=rng.choice("abc"), priority=rng.randrange(3), tokens=rng.randrange(50))
        waiting |= {(name, index) for index in range(count)}
        for _ in range(min(len(waiting), rng.randrange(5))):
            item = queue.peek() if rng.random() < 0.5 else rng.choice(sorted(waiting))
            waiting.remove(item)
            rng.choice([queue.take, queue.discard])(item)
        assert set(queue) == waiting
        assert sum(len(lane.heap) for lane in queue._lanes.values()) <= 2 * len(waiting)
    take(queue, len(waiting))
    assert queue.peek() is None and not queue._lanes
