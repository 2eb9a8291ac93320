"""One tenant's flush of a store's two tiers, in one process."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from kvrelay.services.cache_store import memory_tier
from kvrelay.services.cache_store.arena import Arena, slot_bytes
from kvrelay.services.cache_store.backends import BackendUrl
from kvrelay.services.cache_store.backends.file import FileBackend
from kvrelay.services.cache_store.breaker import BackendUnavailable
from kvrelay.services.cache_store.servicer import StoreServicer
from kvrelay.services.cache_store.store import Store
from kvrelay.services.cache_store.tenant_flush import find_doomed, flush_tenants_backend, flush_tenants_memory
from kvrelay.shared.cache.keys import tenant_marker
from kvrelay.shared.errors import RequestError
from kvrelay.v1 import cache_store_pb2 as pb
from tests.services.cache_store.test_store import Gate, put, until
from tests.support.simulation import STATE, Simulation, prompt
from tests.support.store import PAGE, chain, keys_of, records


def chain_of(tenant, length, name=""):
    first, *rest = chain(f"{tenant}/{name}", length)
    return [first._replace(parent=tenant_marker(tenant)), *rest]


ACME, ZETA, UNMARKED = chain_of("acme", 4), chain_of("zeta", 4), chain("unmarked", 2)


@contextlib.asynccontextmanager
async def store_over(folder, *, writes=True):
    url = folder.as_uri()
    store = Store(
        Arena(32 * slot_bytes(PAGE)), FileBackend(url, 1 << 30), BackendUrl(url), 1 << 20, CollectorRegistry()
    )
    chores = [store.breaker.keep_probing(), *([store.write_behind.run()] if writes else [])]
    tasks = [asyncio.create_task(chore) for chore in chores]
    await store.breaker.closed.wait()
    yield store
    for task in tasks:
        task.cancel()


async def flush_tier(store, tier, tenant):
    return await StoreServicer(store, "").FlushTier(pb.FlushTierRequest(tier=tier, tenant=tenant), None)


def in_memory(store):
    return {page.key for page in store.memory.pages}


def in_backend(folder):
    return {bytes.fromhex(path.stem) for path in folder.rglob("*.page")}


def key_set(*chains):
    return {key for entries in chains for key in keys_of(entries)}


def test_branches_are_their_tenants_and_orphans_and_loops_are_nobodys():
    branch, orphans = [(b"branch", ACME[1].key)], chain_of("zeta", 3, "broken")[1:]
    loop = [(b"a", b"b"), (b"b", b"a")]
    doomed = find_doomed(dict([*orphans, *reversed(ACME), *branch, *ZETA, *UNMARKED, *loop]), "acme")
    assert doomed == (key_set(ACME, branch), key_set(orphans, UNMARKED, loop))


@pytest.mark.parametrize("windows", [(0,), (0, 8, 8), (0, STATE), (8,)])
def test_every_page_that_a_worker_writes_leads_to_its_tenant(windows):
    sim, parents = Simulation(windows=windows), {}
    write = sim.store.write

    def recording(entries, *args, **options):
        parents.update(entries)
        return write(entries, *args, **options)

    sim.store.write = recording
    sim.generate(prompt(0, 30), 9, tenant="acme")
    acmes = set(sim.store.pages)
    sim.generate(prompt(1, 30), 9, tenant="zeta")
    assert set() < acmes < set(parents)
    assert find_doomed(parents, "acme") == (acmes, set())


async def test_pages_from_before_a_restart_are_flushed_from_the_backend_and_once_loaded_from_memory(tmp_path):
    async with store_over(tmp_path) as store:
        put(store, ACME + ZETA + UNMARKED)
        await store.write_behind.drain(60)
    async with store_over(tmp_path) as store:
        assert await store.pin(keys_of(ACME[:2] + ZETA[:2]), PAGE, 60) == 4
        await store.pin(keys_of(ACME[:2] + ZETA[:2]), PAGE, 0)
        assert await flush_tenants_memory(store, "acme") == (key_set(ACME[:2]), set())
        assert await flush_tenants_backend(store, "acme") == (key_set(ACME), key_set(UNMARKED))
        assert (in_memory(store), in_backend(tmp_path)) == (key_set(ZETA[:2]), key_set(ZETA))


async def test_pinned_pages_stay_and_so_do_other_tenants_tails_whose_heads_have_gone(tmp_path):
    async with store_over(tmp_path) as store:
        put(store, ACME + ZETA)
        await store.write_behind.drain(60)
        await store.pin(keys_of(ACME[:1]), 0, 60)
        store.memory.remove(store.memory.pages.get(ZETA[0].key))
        store.breaker.backend.delete(keys_of(ZETA[:1]))
        assert await flush_tenants_memory(store, "acme") == (key_set(ACME[1:]), set())
        assert await flush_tenants_backend(store, "acme") == (key_set(ACME), set())
        assert (in_memory(store), in_backend(tmp_path)) == (key_set(ACME[:1], ZETA[1:]), key_set(ZETA[1:]))


async def test_the_tenants_queued_pages_do_not_follow_the_flush_but_can_be_written_again(tmp_path):
    async with store_over(tmp_path, writes=False) as store:
        put(store, ACME + ZETA)
        await flush_tenants_backend(store, "acme")
        writer = asyncio.create_task(store.write_behind.run())
        await store.write_behind.drain(60)
        assert in_backend(tmp_path) == key_set(ZETA)
        await flush_tenants_backend(store, "zeta")
        put(store, ZETA)
        await store.write_behind.drain(60)
        assert in_backend(tmp_path) == key_set(ZETA)
        writer.cancel()


async def test_a_page_that_is_listed_before_its_new_parent_stays(tmp_path):
    async with store_over(tmp_path) as store:
        backend = store.breaker.backend
        backend.set(records(ZETA))
        listings = iter([dict(ZETA[1:]), dict(ZETA)])
        backend.list_parents = lambda: next(listings)
        await flush_tenants_backend(store, "acme")
        assert in_backend(tmp_path) == key_set(ZETA)


async def test_a_backend_that_keeps_the_pages_or_cannot_list_them_fails_the_flush(tmp_path):
    async with store_over(tmp_path) as store:
        store.breaker.backend.set(records(ACME))
        store.breaker.backend.delete = lambda keys: None
        with pytest.raises(BackendUnavailable, match="still has pages"):
            await flush_tenants_backend(store, "acme")
        store.breaker.backend = SimpleNamespace(status=store.breaker.backend.status)
        with pytest.raises(RequestError, match="only for all tenants"):
            await flush_tenants_backend(store, "acme")


@pytest.mark.parametrize("tenant", ["acme", None])
async def test_other_calls_are_served_during_a_flush_of_memory(tmp_path, monkeypatch, tenant):
    monkeypatch.setattr(memory_tier, "_FLUSH_BATCH_PAGES", 1)
    async with store_over(tmp_path) as store:
        put(store, ACME)
        await store.write_behind.drain(60)
        flush = asyncio.create_task(flush_tier(store, pb.STORE_TIER_MEMORY, tenant))
        while len(store.memory.pages) == len(ACME):
            await asyncio.sleep(0)
        assert in_memory(store) == key_set(ACME[1:])
        assert await store.pin(keys_of(ACME[1:2]), 0, 60) == 1
        store.memory.remove(store.memory.pages.get(ACME[2].key))
        put(store, ZETA)
        assert ((await flush).pages, in_memory(store)) == (2, key_set(ACME[1:2], ZETA))


@pytest.mark.parametrize(("tenant", "method"), [("acme", "delete"), (None, "clear")])
async def test_no_write_overlaps_a_flush_whose_caller_has_left(tmp_path, tenant, method):
    async with store_over(tmp_path) as store:
        store.breaker.backend.set(records(ACME))
        gate = Gate(store.breaker.backend, method)
        flush = asyncio.create_task(flush_tier(store, pb.STORE_TIER_BACKEND, tenant))
        await until(gate.reached.is_set)
        flush.cancel()
        await asyncio.wait([flush])
        is_locked = store.write_behind.lock.locked()
        put(store, ZETA)
        gate.open.set()
        assert is_locked
        await store.write_behind.drain(60)
        assert in_backend(tmp_path) == key_set(ZETA)
