"""What the front door adds to its workers' reasons. These workers say `new` unless they are told otherwise."""

import pytest

from kvrelay.shared.request import MissReason
from tests.support.fake_workers import FakeWorker, until
from tests.support.fleet_rig import fleet_of, read, request, tokens


async def reason(fleet, token_ids):
    (generation,) = fleet.submit([request(token_ids)])
    return (await read(generation))[0].miss_reason


async def test_what_another_worker_computed_is_not_new():
    async with fleet_of(FakeWorker("decode"), FakeWorker("decode"), routing="round_robin") as fleet:
        reasons = [await reason(fleet, tokens(100, seed)) for seed in (0, 0, 1)]
    assert reasons == ["new", "evicted", "new"]


@pytest.mark.parametrize(("tokens_before_death", "expected"), [(0, "damaged"), (3, "new")])
async def test_after_a_failover_the_reason_is_from_the_worker_that_made_the_first_token(tokens_before_death, expected):
    first, second = FakeWorker("decode"), FakeWorker("decode")
    first.stop_at, second.miss_reason = tokens_before_death, MissReason.DAMAGED
    async with fleet_of(first, second) as fleet:
        (generation,) = fleet.submit([request(tokens(100))])
        await until(lambda: first.submissions and len(generation.token_ids) == tokens_before_death)
        await first.die()
        outputs = await read(generation)
    assert generation.trail.decode == [first.address, second.address]
    assert [output.miss_reason for output in outputs if output.miss_reason] == [expected]


@pytest.mark.parametrize(("rate", "expected"), [(10_000, "evicted"), (1, "too_slow"), (0, "too_slow")])
async def test_a_page_behind_a_slow_or_dead_link_is_too_slow(rate, expected):
    workers = [FakeWorker("decode", store_id=name) for name in "ab"]
    for worker in workers:
        worker.load.peer_address, worker.load.arena_tokens = f"{worker.load.store_id}:1", 1 << 16
        worker.load.compute_tokens_per_second = 1000
    workers[1].load.peer_read_tokens_per_second["a:1"] = rate
    async with fleet_of(*workers, routing="round_robin") as fleet:
        await until(lambda: all(worker.load.peer_address for worker in fleet.workers()))
        assert await reason(fleet, tokens(100)) == "new"
        heard = fleet.worker(workers[1]).load
        await until(lambda: fleet.worker(workers[1]).load is not heard)  # A rate counts once its store is known.
        assert await reason(fleet, tokens(100)) == expected
