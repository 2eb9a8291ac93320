"""Real stores, behind fake workers that relay admin calls with a real worker's code."""

from types import SimpleNamespace

import pytest

from kvrelay.services.tokenizer.admin.flush import flush_cache
from kvrelay.services.tokenizer.admin.stores import Stores
from kvrelay.shared.cache.keys import tenant_marker
from kvrelay.shared.errors import RequestError
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.store_client.admin import AdminMethod
from kvrelay.shared.worker.front_doors import FrontDoors
from kvrelay.shared.worker.servicer import WorkerServicer
from kvrelay.shared.worker.settings import WorkerSettings
from kvrelay.v1 import cache_store_pb2 as pb
from kvrelay.v1 import worker_pb2
from tests.support.fake_workers import FakeWorker
from tests.support.fleet_rig import fleet_of
from tests.support.programs import free_port
from tests.support.store import chain, put, running_store

FLUSH = AdminMethod.FLUSH, pb.FlushTierRequest(tier=pb.STORE_TIER_MEMORY), 30


@pytest.fixture(scope="module")
def running_stores(tmp_path_factory):
    with running_store(tmp_path_factory.mktemp("a")) as first, running_store(tmp_path_factory.mktemp("b")) as second:
        yield first, second


@pytest.fixture
def stores(running_stores):
    """Each has three pages in memory."""
    for store in running_stores:
        put(store.client(), chain("pages", 3))
        store.wait_written()
    return running_stores


def worker_on(address, store_id="", **info):
    worker = FakeWorker("decode", store_id=store_id, **info)
    worker.load.store_address = address
    real = WorkerServicer(SimpleNamespace(settings=WorkerSettings(store=address)), FrontDoors())
    worker.RelayToStore = real.RelayToStore
    return worker


def user_of(store, **info):
    return worker_on(store.address, store.stats().store_id, **info)


def pages_in(stores):
    return [store.stats().memory.pages for store in stores]


async def test_a_flush_reaches_a_store_that_only_workers_name_and_counts_it_once(stores):
    named, unnamed = stores
    workers = [user_of(named), user_of(unnamed), user_of(unnamed)]
    async with fleet_of(*workers) as fleet:
        survey = await Stores((named.address,), Dialer(), fleet).survey(30)
        replies = await survey.command(*FLUSH)
    assert [(store.address, store.via) for store in survey.found.values()] == [
        (named.address, ""),
        (unnamed.address, workers[1].address),
    ]
    assert [pb.FlushTierResponse.FromString(reply).pages for reply in replies] == [3, 3]
    assert pages_in(stores) == [0, 0]


async def test_a_tenants_flush_reaches_every_store_and_counts_the_pages_of_no_tenant(stores):
    for store in stores:
        for tenant in ("acme", "zeta"):
            put(store.client(), [chain(tenant, 1)[0]._replace(parent=tenant_marker(tenant))])
        store.wait_written()
    async with fleet_of(*map(user_of, stores)) as fleet:
        for tier in ("memory", "backend"):
            reply = await flush_cache(fleet, Stores((stores[0].address,), Dialer(), fleet), tier, "acme")
            assert (reply.pages[tier], reply.unattributed_pages[tier]) == (8, 6)
    assert [[store.flush(tier) for tier in ("memory", "backend")] for store in stores] == [[1, 1], [1, 1]]


async def test_a_list_names_several_stores_and_two_names_of_one_count_once(stores):
    names = (stores[0].address, stores[1].address, f"localhost:{stores[1].port}")
    async with fleet_of(FakeWorker("decode")) as fleet:
        assert len(await (await Stores(names, Dialer(), fleet).survey(30)).command(*FLUSH)) == 2
    assert pages_in(stores) == [0, 0]


async def test_a_workers_store_that_is_down_fails_the_call_after_the_others_have_obeyed(stores):
    stranded = worker_on(f"127.0.0.1:{free_port()}")
    async with fleet_of(user_of(stores[0]), stranded) as fleet:
        survey = await Stores(("none",), Dialer(), fleet).survey(30)
        with pytest.raises(RequestError, match=f"which the worker at {stranded.address} uses"):
            await survey.command(*FLUSH)
    assert pages_in(stores) == [0, 3]


async def test_a_worker_that_is_down_is_reported_only_if_nothing_else_leads_to_its_store(stores):
    workers = [user_of(store) for store in stores]
    async with fleet_of(*workers) as fleet:
        for worker in workers:
            await worker.die()
            await fleet.until_state(worker, "down")
        survey = await Stores((stores[0].address,), Dialer(), fleet).survey(30)
    assert (survey.skipped_workers, survey.missing) == ([workers[1].address], [])


async def test_the_store_of_another_models_worker_is_left_alone(stores):
    async with fleet_of(user_of(stores[0]), user_of(stores[1], tokenizer_digest=b"other")) as fleet:
        await (await Stores(("none",), Dialer(), fleet).survey(30)).command(*FLUSH)
    assert pages_in(stores) == [0, 3]


async def test_a_worker_relays_nothing_but_admin_calls(stores):
    async with fleet_of(user_of(stores[0])) as fleet:
        (worker,) = fleet.workers()
        with pytest.raises(RequestError, match="method must be one of"):
            async with worker.calling():
                await worker.stub.RelayToStore(worker_pb2.RelayToStoreRequest(method="BatchGet", seconds=5))
