"""What a caller of BatchSet and BatchGet can hold of the arena."""

import asyncio

import pytest
from prometheus_client import CollectorRegistry

from kvrelay.services.cache_store import frames as frames_module
from kvrelay.services.cache_store.arena import Arena
from kvrelay.services.cache_store.backends import BackendUrl
from kvrelay.services.cache_store.backends.file import FileBackend
from kvrelay.services.cache_store.frames import FrameTransfers
from kvrelay.services.cache_store.store import Store
from kvrelay.shared.errors import RequestError
from kvrelay.v1 import cache_store_pb2 as pb
from tests.support.store import chain, keys_of

MIB = 1 << 20


@pytest.fixture
async def store(tmp_path):
    url = tmp_path.as_uri()
    return Store(Arena(16 * MIB), FileBackend(url, 0), BackendUrl(url), 0, CollectorRegistry())


async def frames_of(data, count, may_start=None):
    if may_start:
        await may_start.wait()
    for _ in range(count):
        await asyncio.sleep(0.001)
        yield pb.BatchSetRequest(data=data)


async def test_a_page_that_trickles_in_is_cut_off_and_frees_its_slot(store, monkeypatch):
    transfers, (name,) = FrameTransfers(store), chain("a", 1)
    with monkeypatch.context() as patch, pytest.raises(RequestError, match="stalled"):
        patch.setattr(frames_module, "STALL_SECONDS", 0.1)
        await transfers.receive_page(name, 16 * MIB, b"x", frames_of(b"x", 16 * MIB))
    assert await transfers.receive_page(name, 16 * MIB, bytes(MIB), frames_of(bytes(MIB), 15))


async def test_unfinished_pages_take_only_a_share_of_the_arena(store):
    transfers, names, may_finish = FrameTransfers(store), chain("a", 8), asyncio.Event()
    calls = [transfers.receive_page(name, 2 * MIB, bytes(MIB), frames_of(bytes(MIB), 1, may_finish)) for name in names]
    results = asyncio.gather(*calls)
    await asyncio.sleep(0)
    assert await transfers.receive_page(chain("whole", 1)[0], MIB, bytes(MIB), frames_of(b"", 0))
    may_finish.set()
    assert await results == [True] * 2 + [False] * 6


async def test_a_long_read_holds_one_part_at_a_time(store, monkeypatch):
    monkeypatch.setattr(frames_module, "_PART_PAGES", 4)
    transfers, names, num_held = FrameTransfers(store), chain("a", 10), []
    for name in names:
        await transfers.receive_page(name, 1, b"x", frames_of(b"", 0))

    class Context:
        async def write(self, frame):
            num_held.append(sum(page.holds for page in store.memory.pages))

    assert await transfers.send_pages([*keys_of(names), bytes(32), names[0].key], 1, Context()) == 10
    assert num_held == [4] * 8 + [2] * 2
