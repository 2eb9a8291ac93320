"""Subscriptions to a real store's arena."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from kvrelay.services.tokenizer.admin import events as events_module
from kvrelay.services.tokenizer.admin.events import MAX_EVENT_KEYS, MAX_SUBSCRIBERS, CacheEvents
from kvrelay.services.tokenizer.admin.stores import FoundStore, Stores, Survey
from kvrelay.shared.cache.page_changes import MAX_CHANGES, PageChanges
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.v1 import cache_store_pb2 as pb
from tests.support.cache_mirror import Mirror
from tests.support.store import chain, keys_of, put, running_store

NO_WORKERS = SimpleNamespace(workers=list)
ARENA_PAGES = 2048  # of one byte


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    flags = ("--memory-bytes", "8MiB", "--backend-queue-bytes", "0")
    with running_store(tmp_path_factory.mktemp("store"), *flags) as running:
        yield running


@pytest.fixture
def stopping():
    return asyncio.Event()


@pytest.fixture
def events(store, stopping, monkeypatch):
    monkeypatch.setattr(events_module, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(events_module, "_SURVEY_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(events_module, "_SURVEY_SECONDS", 60)
    store.flush("memory")
    return CacheEvents(NO_WORKERS, Stores((store.address,), Dialer(), NO_WORKERS), stopping)


def write(store, name, num_pages):
    """Pages without parents, which are evicted in the order of writing. Returns their keys, in hex."""
    entries = [entry._replace(parent=None) for entry in chain(name, num_pages)]
    assert put(store.client(), entries, size=1) == num_pages
    return [key.hex() for key in keys_of(entries)]


async def follow(mirror, stream, until):
    async with asyncio.timeout(60):
        while not until():
            event = await anext(stream)
            assert len(event.keys) <= MAX_EVENT_KEYS
            mirror.apply(event)


def holds(mirror, keys):
    return lambda: list(mirror.keys.values()) == [set(keys)]


async def test_a_late_subscriber_gets_a_snapshot_and_then_the_evictions(store, events):
    early, mirror = write(store, "early", 1500), Mirror()
    async with contextlib.aclosing(events.subscribe(follow=True)) as stream:
        await follow(mirror, stream, lambda: mirror.kinds["synced"])
        assert holds(mirror, early)()
        late = write(store, "late", 1000)
        await follow(mirror, stream, holds(mirror, (early + late)[-ARENA_PAGES:]))
    assert (mirror.kinds["reset"], mirror.kinds["gap"]) == (1, 0)


async def test_a_slow_subscriber_is_told_of_its_gap_and_catches_up(stopping):
    """Its store is in this process, which fills the journal much sooner."""
    changes, keys, mirror = PageChanges(), keys_of(chain("kept", 3)), Mirror()

    async def call(method, request, seconds):
        read = changes.since(pb.ReadArenaChangesRequest.FromString(request).cursor) or changes.snapshot(keys)
        return pb.ReadArenaChangesResponse(changes=read).SerializeToString()

    async def survey(seconds):
        return Survey({"": FoundStore("store", "", pb.GetStoreStatsResponse(), call)})

    events = CacheEvents(NO_WORKERS, SimpleNamespace(survey=survey), stopping)
    async with contextlib.aclosing(events.subscribe(follow=True)) as stream:
        await follow(mirror, stream, lambda: mirror.kinds["synced"])
        for num_changes, num_gaps in ((MAX_CHANGES, 0), (MAX_CHANGES + 1, 1)):
            changes.note(keys.pop(), is_stored=False)
            for _ in range(num_changes - 1):
                changes.note(keys[0], is_stored=True)
            await follow(mirror, stream, holds(mirror, [key.hex() for key in keys]))
            assert mirror.kinds["gap"] == num_gaps


async def test_subscribers_are_limited_and_one_that_leaves_makes_room(events):
    streams = [events.subscribe(follow=True) for _ in range(MAX_SUBSCRIBERS)]
    await asyncio.gather(*map(anext, streams))
    with pytest.raises(RequestError, match="limit") as refusal:
        await anext(events.subscribe(follow=False))
    assert refusal.value.code is Code.RESOURCE_EXHAUSTED
    for stream in streams:
        await stream.aclose()
    assert [event.kind async for event in events.subscribe(follow=False)] == ["reset", "synced"]


async def test_a_stream_ends_when_the_front_door_stops(events, stopping):
    stopping.set()
    with pytest.raises(RequestError, match="shutting down"):
        await follow(Mirror(), events.subscribe(follow=True), lambda: False)


async def test_a_store_that_restarts_is_gone_and_then_new(store, events):
    keys, mirror = write(store, "old", 3), Mirror()
    async with contextlib.aclosing(events.subscribe(follow=True)) as stream:
        await follow(mirror, stream, holds(mirror, keys))
        store.kill()
        await follow(mirror, stream, lambda: not mirror.keys)
        assert [event.unreachable async for event in events.subscribe(follow=False)] == [[store.address]]
        store.start().wait_ready()
        await follow(mirror, stream, holds(mirror, write(store, "new", 2)))
