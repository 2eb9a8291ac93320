"""Updates of the weights, between real front-door code and the workers' real updater."""

import asyncio
from types import SimpleNamespace

import pytest

from kvrelay.services.tokenizer.fleet import rollout, roster
from kvrelay.services.tokenizer.fleet.identity import fingerprint
from kvrelay.services.tokenizer.fleet.prompt_calls import PROMPTS_PER_CALL, PoolOptions
from kvrelay.services.tokenizer.fleet.target import Target
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.request import Prompt
from kvrelay.shared.worker import weights_updater
from kvrelay.v1.worker_pb2 import WatchRequest, WeightsSource, WorkerInfo
from tests.support.fake_workers import FakeWorker, expected_tokens, until
from tests.support.fleet_rig import Rig, fleet_of, read, request, token_ids
from tests.support.updatable_workers import UpdatableWorker, updates_of


@pytest.fixture
def checkpoints():
    return {"/a": b"a", "/b": b"b"}


@pytest.fixture
def workers(checkpoints):
    return [UpdatableWorker("decode", checkpoints) for _ in range(2)]


@pytest.fixture
async def add_door():
    doors = []

    async def add(fakes, **settings):
        doors.append(Rig(fakes, **settings))
        await doors[-1].start()
        await until(lambda: doors[-1].ready)
        return doors[-1]

    yield add
    for door in doors:
        await door.close()


def begin(updates, model):
    return asyncio.create_task(updates.update(model))


async def answered_by(fleet):
    (generation,) = fleet.submit([request()])
    await read(generation)
    return generation.fingerprint


async def loading(workers):
    await until(lambda: any(worker.stage == "loading" for worker in workers))
    (worker,) = (worker for worker in workers if worker.stage == "loading")
    return worker


async def test_workers_move_one_at_a_time_while_the_others_serve(workers, checkpoints, add_door):
    workers += [UpdatableWorker("prefill", checkpoints) for _ in range(2)]
    async with fleet_of(*workers) as fleet:
        other_door, roles = await add_door(workers), []
        for worker in workers:
            worker.may_load = False
        update = begin(updates_of(fleet), "/a")
        for _ in workers:
            worker = await loading(workers)
            for door in (fleet, other_door):
                assert (await door.run(request())).decode != [worker.address]
            assert [each for each in workers if each.stage != "unspecified"] == [worker] and not update.done()
            roles.append(worker.info.role)
            worker.may_load = True
            await until(lambda worker=worker: worker.weights == b"a")
        assert len((await update).workers) == 4 and roles == ["prefill", "decode"] * 2
        assert await answered_by(fleet) == await answered_by(other_door) == fingerprint(b"a")


async def test_the_only_worker_finishes_another_doors_paused_stream_first_and_new_requests_wait(workers, add_door):
    worker = workers[0]
    async with fleet_of(worker, failover_timeout=0.1) as fleet:
        other_door, long = await add_door([worker], max_unread_tokens=2), request(max_tokens=12)
        (paused,) = other_door.submit([long])
        await until(lambda: other_door.metric("queue_depth", queue="paused"))
        update = begin(updates_of(fleet), "/a")
        await until(lambda: not any(door.worker(worker).is_open for door in (fleet, other_door)))
        waiting = [door.submit([request()])[0] for door in (fleet, other_door)]
        await asyncio.sleep(0.6)
        assert worker.stage == "draining" and fleet.ready
        assert token_ids(await read(paused)) == expected_tokens(long) and paused.fingerprint == fingerprint(b"first")
        await update
        for generation in waiting:
            await read(generation)
            assert generation.fingerprint == fingerprint(b"a")


async def test_a_stream_that_outlasts_the_drain_fails_and_does_not_go_on_with_the_new_weights(workers):
    worker = workers[0]
    worker.stop_at = 4
    async with fleet_of(worker, update_drain_seconds=0.1) as fleet:
        (generation,) = fleet.submit([request()])
        await read(generation, 4)
        await updates_of(fleet).update("/a")
        with pytest.raises(RequestError, match="weights that this request began on"):
            await generation.next()


async def test_a_large_embedding_ends_on_the_prefill_worker_that_has_the_last_of_its_weights(workers, checkpoints):
    prefills = [UpdatableWorker("prefill", checkpoints) for _ in range(2)]
    async with fleet_of(workers[0], *prefills) as fleet:
        workers[0].may_load = False
        update = begin(updates_of(fleet), "/a")
        await loading(workers[:1])
        (old,) = (worker for worker in prefills if worker.weights == b"first")
        old.frozen = True
        pooling = asyncio.create_task(fleet.pool("r", [Prompt([1])] * (PROMPTS_PER_CALL + 1), PoolOptions()))
        await until(lambda: fleet.worker(old).own_requests)
        workers[0].may_load = True
        await until(lambda: old.stage == "draining")
        old.frozen = False
        assert set((await pooling).vectors) == {old.address.encode()}
        await update


async def test_an_older_release_refuses_an_update_and_holds_up_none_that_has_begun(workers):
    worker, older = workers[0], FakeWorker("decode")
    older.info.weights_digest = older.info.first_weights_digest = b""
    async with fleet_of(worker, decode=(worker.address, older.address)) as fleet:
        updates = updates_of(fleet)
        with worker.doors.watching("an older front door") as record:
            record(WatchRequest())
            with pytest.raises(RequestError, match="a front door of an older release"):
                await updates.update("/a")

        worker.may_load = False
        update = begin(updates, "/a")
        await until(lambda: fleet.target.message.version)
        with worker.doors.watching("an older front door") as record:
            record(WatchRequest())
            await older.start()
            await fleet.until_state(older, "ready")
            worker.may_load = True
            assert (await update).workers == [worker.address]

        assert fleet.worker(older).identity.fingerprint == fingerprint(older.info.model_digest)
        with pytest.raises(RequestError, match=f"{older.address} runs an older release"):
            await updates.update("/b")
        await older.die()


async def test_a_checkpoint_that_one_worker_refuses_or_sees_otherwise_changes_nothing(workers):
    async with fleet_of(*workers) as fleet:
        updates = updates_of(fleet)
        for its_own, words in (({}, f"{workers[1].address} refuses /a"), ({"/a": b"stale"}, "different weights")):
            workers[1].checkpoints = its_own
            with pytest.raises(RequestError, match=words):
                await updates.update("/a")
        assert not fleet.target.message.version and fleet.metric("weight_updates_total", result="refused") == 2


async def test_an_update_that_no_worker_could_load_is_withdrawn(workers):
    async with fleet_of(*workers) as fleet:
        updates = updates_of(fleet)
        await updates.update("/a")
        workers[0].load_error = workers[1].load_error = "it changed"
        with pytest.raises(RequestError, match=r"all have kept theirs.*it changed"):
            await updates.update("/b")
        assert fleet.target.message.digest == b"a" and await answered_by(fleet) == fingerprint(b"a")
        workers[0].load_error = ""
        with pytest.raises(RequestError, match=f"others could not load it: {workers[1].address}"):
            await updates.update("/b")
        assert fleet.worker(workers[1]).is_open and fleet.metric("workers_behind") == 1
        workers[1].load_error = ""
        assert len((await updates.update("/b")).workers) == 2


async def test_another_door_finishes_what_a_dead_one_began(workers, add_door):
    for worker in workers:
        await worker.start()
        worker.may_load = False
    door = await add_door(workers)
    update = begin(updates_of(door), "/a")
    await loading(workers)
    update.cancel()
    await door.close()
    for worker in workers:
        worker.may_load = True
    restarted = await add_door(workers)
    await until(lambda: all(worker.weights == b"a" for worker in workers))
    assert restarted.target.message.digest == b"a"
    for worker in workers:
        await worker.die()


async def test_a_worker_that_dies_in_its_turn_serves_nothing_until_it_has_caught_up(workers):
    async with fleet_of(*workers) as fleet:
        workers[0].may_load = workers[1].may_load = False
        update = begin(updates_of(fleet), "/a")
        victim = await loading(workers)
        await victim.die()
        (survivor,) = set(workers) - {victim}
        survivor.may_load = True
        assert (await update).pending_workers == [victim.address]
        await survivor.die()
        await victim.start()
        victim.may_load = False
        (generation,) = fleet.submit([request()])
        await loading([victim])
        assert not victim.submissions
        victim.may_load = True
        await read(generation)
        assert generation.fingerprint == fingerprint(b"a")


async def test_a_latecomer_that_cannot_load_is_refused_until_it_can_or_another_update_comes(
    workers, checkpoints, monkeypatch
):
    monkeypatch.setattr(weights_updater, "_RETRY_SECONDS", 0.05)
    worker = workers[0]
    async with fleet_of(worker) as fleet:
        updates = updates_of(fleet)
        await updates.update("/a")
        for digest in (b"a", b"overwritten"):
            checkpoints["/a"] = b"overwritten"
            await worker.die()
            await worker.start()
            await fleet.until_state(worker, "refused")
            assert "/a no longer holds the weights" in fleet.worker(worker).reason
            checkpoints["/a"] = digest
            if digest != b"a":
                await updates.update("/a")
            assert await answered_by(fleet) == fingerprint(digest)


async def test_a_latecomer_is_unhealthy_until_it_has_the_fleets_weights(workers, checkpoints, monkeypatch):
    monkeypatch.setattr(weights_updater, "_RETRY_SECONDS", 0.05)
    worker = workers[0]
    async with fleet_of(worker) as fleet:
        worker.may_load = False
        update = begin(updates_of(fleet), "/a")
        await loading([worker])
        assert not worker.doors.rejection  # It is healthy during its own turn.
        worker.may_load = True
        await update

        del checkpoints["/a"]
        await worker.die()
        await worker.start()
        worker.may_load = False
        await until(lambda: "there is no such checkpoint" in worker.doors.rejection)
        checkpoints["/a"] = b"a"
        await loading([worker])
        assert worker.doors.rejection
        worker.may_load = True
        await until(lambda: not worker.doors.rejection)
        assert worker.weights == b"a"


async def test_a_latecomer_warns_of_no_refusal_while_it_catches_up(workers, caplog):
    caplog.set_level("INFO")
    async with fleet_of(*workers) as fleet:
        await updates_of(fleet).update("/a")
        assert await restart_on(fleet, workers[0], b"first") == b"a"
    assert "this worker must load the fleet's weights before it serves" in caplog.messages
    assert "a front door refuses this worker" not in caplog.messages


async def test_going_back_to_a_refused_workers_own_weights_succeeds(workers, checkpoints):
    worker = workers[0]
    async with fleet_of(worker, failover_timeout=0.1) as fleet:
        updates = updates_of(fleet)
        await updates.update("/a")
        checkpoints["/first"] = worker.first
        del checkpoints["/a"]
        await worker.die()
        await worker.start()
        await fleet.until_state(worker, "refused")
        await until(lambda: fleet.has_given_up)
        assert (await updates.update("/first")).workers == [worker.address]


async def restart_on(fleet, worker, first):
    """Gives the weights that it then serves."""
    await worker.die()
    worker.first = worker.info.first_weights_digest = first
    await worker.start()
    await until(lambda: fleet.worker(worker).instance_id == worker.info.instance_id and fleet.worker(worker).is_open)
    await asyncio.sleep(0.2)  # For a few more heartbeats.
    return worker.weights


@pytest.mark.parametrize("replacement", [b"rolled out", b"a"])
async def test_an_update_ends_once_all_workers_have_been_replaced(workers, replacement):
    async with fleet_of(*workers) as fleet:
        await updates_of(fleet).update("/a")
        assert await restart_on(fleet, workers[0], replacement) == replacement
        await workers[1].die()  # While it may come back, the update holds.
        await asyncio.sleep(0.2)
        assert await restart_on(fleet, workers[1], b"first") == b"a"
        assert await restart_on(fleet, workers[1], replacement) == replacement
        assert await restart_on(fleet, workers[0], b"first") == b"first"


async def test_after_a_rollback_workers_may_be_replaced_by_ones_on_the_weights_that_were_tried(workers, checkpoints):
    checkpoints["/first"] = b"first"
    async with fleet_of(*workers) as fleet:
        updates = updates_of(fleet)
        await updates.update("/a")
        assert len((await updates.update("/first")).workers) == 2
        await until(lambda: not fleet.target.is_in_force)
        assert await restart_on(fleet, workers[0], b"a") == b"a"


async def test_a_door_that_sees_only_part_of_the_fleet_ends_no_update_at_once(workers, checkpoints, add_door):
    replacement = UpdatableWorker("decode", checkpoints, first=b"a")
    async with fleet_of(replacement, *workers) as fleet:
        await add_door([replacement])
        assert len((await updates_of(fleet).update("/a")).workers) == 3
        assert await restart_on(fleet, workers[0], b"first") == b"a"


async def test_a_door_that_sees_none_of_the_pending_workers_ends_no_update_at_once(workers, checkpoints, add_door):
    replacement = UpdatableWorker("decode", checkpoints, first=b"a")
    async with fleet_of(replacement, *workers) as fleet:
        await add_door([replacement])
        for worker in workers:
            await worker.die()
            await fleet.until_state(worker, "down")
        assert len((await updates_of(fleet).update("/a")).pending_workers) == 2
        await asyncio.sleep(0.2)
        assert [await restart_on(fleet, worker, b"first") for worker in workers] == [b"a", b"a"]


@pytest.fixture
def unlisted(monkeypatch):
    """DNS leaves out the addresses in this set."""
    addresses, resolve = set(), roster.resolve

    async def resolve_others(host, port):
        return [address for address in await resolve(host, port) if address not in addresses]

    monkeypatch.setattr(roster, "resolve", resolve_others)
    monkeypatch.setattr(roster, "RESOLVE_SECONDS", 0.05)
    return addresses


async def test_after_a_scale_down_a_replacement_ends_the_update_later(workers, unlisted, monkeypatch):
    async with fleet_of(*workers) as fleet:
        await updates_of(fleet).update("/a")
        unlisted.add(workers[1].address)
        await until(lambda: len(fleet.workers()) == 1)
        assert await restart_on(fleet, workers[0], b"rolled out") == b"rolled out"
        assert fleet.target.is_in_force
        monkeypatch.setattr(rollout, "_SCALE_DOWN_SECONDS", 0.5)
        await until(lambda: not fleet.target.is_in_force)
        assert await restart_on(fleet, workers[0], b"first") == b"first"


async def test_after_a_scale_up_a_replacement_ends_the_update_at_once(workers, checkpoints, unlisted):
    added = UpdatableWorker("decode", checkpoints, first=b"rolled out")
    async with fleet_of(workers[0], added) as fleet:
        unlisted.add(added.address)
        await until(lambda: len(fleet.workers()) == 1)
        await updates_of(fleet).update("/a")
        unlisted.clear()
        await until(lambda: len(fleet.workers()) == 2)
        await restart_on(fleet, workers[0], b"rolled out")
        await until(lambda: not fleet.target.is_in_force)


async def test_the_wait_after_a_scale_down_starts_anew_when_a_worker_restarts(workers, unlisted, monkeypatch):
    async with fleet_of(*workers) as fleet:
        await updates_of(fleet).update("/a")
        unlisted.add(workers[1].address)
        await until(lambda: len(fleet.workers()) == 1)
        now = 0.0
        monkeypatch.setattr(rollout, "time", SimpleNamespace(monotonic=lambda: now))
        await restart_on(fleet, workers[0], b"rolled out")
        assert await restart_on(fleet, workers[0], b"first") == b"a"
        now += 3600
        await restart_on(fleet, workers[0], b"rolled out")
        assert fleet.target.is_in_force


@pytest.mark.parametrize(("replacement", "restored"), [(b"a", b"a"), (b"rolled out", b"")])
async def test_a_withdrawal_restores_an_ended_update_only_if_its_weights_are_served(workers, replacement, restored):
    worker = workers[0]
    async with fleet_of(worker) as fleet:
        updates = updates_of(fleet)
        await updates.update("/a")
        await restart_on(fleet, worker, replacement)
        await until(lambda: not fleet.target.is_in_force)
        worker.load_error = "it changed"
        with pytest.raises(RequestError, match="all have kept theirs"):
            await updates.update("/b")
        assert fleet.target.message.digest == restored and not fleet.target.is_in_force
        moved_unseen = WorkerInfo(first_weights_digest=replacement, weights_digest=b"b")
        assert fleet.target.applies_to(moved_unseen) == bool(restored)


async def test_an_update_forgets_the_weights_of_one_that_has_ended(workers):
    async with fleet_of(*workers) as fleet:
        updates = updates_of(fleet)
        await updates.update("/a")
        for worker in workers:
            await restart_on(fleet, worker, b"rolled out")
        await until(lambda: not fleet.target.is_in_force)
        await updates.update("/b")
        assert await restart_on(fleet, workers[0], b"a") == b"a"


async def test_workers_that_were_checked_move_although_another_door_has_ended_the_update(checkpoints, add_door):
    old = UpdatableWorker("decode", checkpoints)
    replacements = [UpdatableWorker("decode", checkpoints, first=b"a") for _ in range(2)]
    async with fleet_of(old, replacements[0]) as fleet:
        await replacements[1].start()
        await add_door(replacements)
        with old.doors.watching("a front door that has not released it"):
            update = begin(updates_of(fleet), "/a")
            await until(lambda: fleet.target.message.version and not fleet.target.is_in_force)
            await asyncio.sleep(0.2)
        assert old.address in (await update).workers and old.weights == b"a"
        await replacements[1].die()


async def test_a_worker_that_missed_a_rollback_follows_it_after_its_end(workers, checkpoints, add_door):
    checkpoints["/first"] = b"first"
    for worker in workers:
        await worker.start()
    door = await add_door(workers)
    await updates_of(door).update("/a")
    await door.close()
    door = await add_door(workers[:1])
    await updates_of(door).update("/first")
    await until(lambda: not door.target.is_in_force)
    await add_door(workers)
    await until(lambda: workers[1].weights == b"first")
    for worker in workers:
        await worker.die()


def test_the_end_of_an_update_never_wins_over_the_next_update():
    door, other_door = Target(), Target()
    door.choose(WeightsSource(), b"a", [WorkerInfo(first_weights_digest=b"first")], [], num_workers=1)
    other_door.merge(door.message)
    other_door.choose(WeightsSource(), b"b", [], [], num_workers=0)
    door.end()
    assert not door.is_in_force
    other_door.merge(door.message)
    door.merge(other_door.message)
    assert door.message.digest == other_door.message.digest == b"b"


async def test_a_worker_that_starts_on_weights_that_the_fleet_never_had_keeps_them(workers, checkpoints):
    latecomers = [UpdatableWorker("decode", checkpoints, first=digest) for digest in (b"a", b"rolled out")]
    async with fleet_of(workers[0], decode=tuple(each.address for each in (workers[0], *latecomers))) as fleet:
        updates = updates_of(fleet)
        await updates.update("/a")
        await updates.update("/b")
        for worker in latecomers:
            await worker.start()
            await fleet.until_state(worker, "ready")
        assert [worker.weights for worker in latecomers] == [b"b", b"rolled out"]
        for worker in latecomers:
            await worker.die()


async def test_updates_take_turns_on_one_door_and_the_later_wins_across_doors(workers, add_door):
    async with fleet_of(*workers) as fleet:
        updates = updates_of(fleet)
        replies = await asyncio.gather(updates.update("/a"), updates.update("/b"))
        assert [reply.system_fingerprint for reply in replies] == [fingerprint(b"a"), fingerprint(b"b")]
        workers[0].may_load = workers[1].may_load = False
        earlier = begin(updates, "/a")
        await loading(workers)
        later = begin(updates_of(await add_door(workers)), "/b")
        with pytest.raises(RequestError, match="a later update"):
            await earlier
        workers[0].may_load = workers[1].may_load = True
        await later
        assert [worker.weights for worker in workers] == [b"b", b"b"]


@pytest.mark.parametrize(
    ("settings", "is_allowed"),
    [
        ({"admin_key": "key"}, False),
        ({"admin_key": "key", "lora_allow": ("/a",)}, True),
        ({"lora_allow": ("/a",), "weights_allow": ("/b",)}, False),
        ({"weights_allow": ("/a",)}, True),
    ],
)
async def test_paths_are_confined(workers, settings, is_allowed):
    async with fleet_of(workers[0]) as fleet:
        updates = updates_of(fleet, **settings)
        if is_allowed:
            assert (await updates.update("/b/../a")).model == "/a"
            assert fleet.target.message.source.allowed_folders == ["/a"]
        for path in ["/a/../c", "acme/model"] + ([] if is_allowed else ["/a"]):
            with pytest.raises(RequestError) as refusal:
                await updates.update(path)
            assert refusal.value.code is Code.PERMISSION_DENIED
