"""A snapshot of Qwen3.5-35B's real size, through a real store."""

import pytest
import torch
from prometheus_client import CollectorRegistry

from kvrelay.shared.cache.groups import CacheLayout, EveryPage, LayerCache, LayerCheckpoint
from kvrelay.shared.engine.execution.pool import Pool
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.offload import transfer
from kvrelay.shared.offload.copier import PageCopier
from tests.support.redis import RedisServer
from tests.support.store import chain, keys_of, put, running_store

LAYERS = [*[LayerCheckpoint(32, 128 * 128 + 3 * 384)] * 3, LayerCache(EveryPage(), 2, 256)] * 10
LAYOUT = CacheLayout(LAYERS, "bfloat16", 64)
GROUP = LAYOUT.checkpoint
SOURCE, TARGET = (tuple(range(first, 2 * GROUP.num_slabs, 2)) for first in (0, 1))


@pytest.fixture(scope="module")
def pool():
    pool = Pool(LAYOUT, Mesh(), torch.device("cpu"), num_slabs=2 * GROUP.num_slabs, max_rows=1, max_tokens=1)
    pool.slabs.view(torch.float32).uniform_()
    return pool


def test_it_passes_leases_frames_and_redis(tmp_path, pool):
    def cells(slabs):
        return pool.cells(GROUP)[list(slabs)].flatten(0, 1)[: GROUP.num_cells]

    assert GROUP.format.page_bytes >> 20 == 64
    with (
        RedisServer(tmp_path) as redis,
        running_store(tmp_path, "--backend", redis.url, "--memory-bytes", "96MiB") as store,
    ):
        clients, copier = [store.client(attach_arena=attach) for attach in (True, False)], PageCopier(pool)
        by_lease, by_frames = (transfer.PageTransfer(each, copier, LAYOUT, CollectorRegistry()) for each in clients)
        assert by_lease.batch_pages == 64  # KV travels in batches as large as any other model's.
        for name, writer, reader in (("one", by_lease, by_frames), ("other", by_frames, by_lease)):
            entries, kv = chain(name, 4), chain(f"kv {name}", 70)
            assert put(writer.store, kv, LAYOUT.chain.format.page_bytes) == 70  # It must make room among these.
            assert writer.write(GROUP, entries[2:3], [SOURCE], durable=True) == [True]
            for tier in ("memory", "backend"):
                pool.slabs[list(TARGET)] = 0
                assert reader.store.find_first(keys_of(entries)) == 2
                assert reader.pull(GROUP, keys_of(entries[2:3]), [TARGET]) == [tier]
                assert torch.equal(cells(TARGET), cells(SOURCE))
                store.wait_written()
                store.flush("memory")
            assert reader.store.find_first(keys_of(entries[:2])) is None


def test_an_arena_that_is_too_small_for_it_is_reported_once(tmp_path, pool, monkeypatch):
    warnings = []
    monkeypatch.setattr(transfer.log, "warning", lambda message, **fields: warnings.append(message))
    with running_store(tmp_path) as store:
        writer = transfer.PageTransfer(store.client(), PageCopier(pool), LAYOUT, CollectorRegistry())
        for entry in chain("too large", 2):
            assert writer.write(GROUP, [entry], [SOURCE], durable=False) == [False]
    assert len(warnings) == 1 and "--memory-bytes" in warnings[0]
