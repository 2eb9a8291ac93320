import contextlib
import random

import pytest

from kvrelay.services.tokenizer.fleet.admission import Admission
from kvrelay.shared.errors import RequestError
from kvrelay.shared.request import Owner


def admits(admission, count, tenant="", weight=1.0, job=0):
    with contextlib.suppress(RequestError):
        return admission.admit(Owner(tenant, weight, job), count)


def test_one_tenants_single_requests_stop_at_the_limit():
    admission = Admission(100)
    assert sum(bool(admits(admission, 1)) for _ in range(300)) == 100


@pytest.mark.parametrize("tenant", ["hog", "other"])
def test_large_requests_leave_room_for_a_small_one(tenant):
    admission = Admission(8192)
    assert [bool(admits(admission, 4096, "hog")) for _ in range(3)] == [True, True, False]
    assert admits(admission, 1, tenant)


def test_a_job_cannot_pass_for_a_small_one_by_coming_in_pieces():
    admission = Admission(100)
    assert sum(bool(admits(admission, 1, job=7)) for _ in range(300)) <= 100


def test_whatever_one_tenant_sends_another_gets_in():
    admission = Admission(1024)
    for count in (1024, 256, 64, 16, 4, 1):
        while admits(admission, count, "hog"):
            pass
    assert all(admits(admission, 8, tenant) for tenant in "abcde")


def test_tenants_that_all_want_more_settle_at_their_weights():
    rng, admission = random.Random(0), Admission(400)
    tickets = [admits(admission, 1, "first") for _ in range(400)]
    for _ in range(3000):
        admission.release(tickets.pop(rng.randrange(len(tickets))))
        tickets += filter(None, [admits(admission, 1, "first"), admits(admission, 1, "heavy", weight=3)])
    sizes = [sum(ticket.owner.tenant == tenant for ticket in tickets) for tenant in ("first", "heavy")]
    assert sizes == pytest.approx([100, 300], abs=5)


@pytest.mark.parametrize("seed", range(5))
def test_borrowing_is_bounded_and_all_room_comes_back(seed):
    rng, admission, tickets = random.Random(seed), Admission(64), []
    for _ in range(2000):
        if ticket := admits(admission, rng.choice([1, 1, 3, 20, 64]), str(rng.randrange(200)), rng.choice([1, 50])):
            tickets.append(ticket)
        assert admission.size == sum(ticket.size for ticket in tickets) <= 2 * 64
        if tickets and rng.random() < 0.1:
            ticket = tickets.pop(rng.randrange(len(tickets)))
            admission.release(ticket, ticket.size)
    for ticket in tickets:
        admission.release(ticket, ticket.size)
    assert admits(admission, 64) and not admits(admission, 64)
