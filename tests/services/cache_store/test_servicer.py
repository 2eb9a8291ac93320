"""The store's gRPC edge and metrics, from a real process."""

import os
import queue

import grpc
import pytest

from kvrelay.v1 import cache_store_pb2 as pb
from tests.support.programs import wait_until
from tests.support.store import PAGE, chain, keys_of, put, running_store, tiers

KEY = b"k" * 32
NAME = pb.PageName(key=KEY)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with running_store(tmp_path_factory.mktemp("store")) as running:
        yield running


@pytest.mark.parametrize(
    ("method", "message", "cause"),
    [
        ("BatchExists", pb.BatchExistsRequest(keys=[b"../../etc"]), "32 bytes"),
        ("BatchExists", pb.BatchExistsRequest(keys=[KEY], backend_seconds=float("nan")), "backend_seconds"),
        ("BatchExists", pb.BatchExistsRequest(keys=[KEY], peers=["no-port"]), "HOST:PORT"),
        ("BatchExists", pb.BatchExistsRequest(keys=[KEY], peers=["localhost\0:1"]), "HOST:PORT"),
        ("BatchExists", pb.BatchExistsRequest(keys=[KEY], peers=[""] * 33), "at most 32 peers"),
        ("BatchGet", pb.BatchGetRequest(keys=[KEY], page_bytes=1, peers=["x" * 301]), "at most 300 characters"),
        ("BatchGet", pb.BatchGetRequest(keys=[KEY]), "page_bytes"),
        ("BatchGet", pb.BatchGetRequest(keys=[KEY], page_bytes=1 << 60), "page_bytes"),
        ("BatchSet", [pb.BatchSetRequest(data=b"x")], "32 bytes"),
        ("BatchSet", [pb.BatchSetRequest(page={"key": KEY, "parent": b"p"}, page_bytes=1, data=b"x")], "32 bytes"),
        ("BatchSet", [pb.BatchSetRequest(page=NAME, page_bytes=1, data=b"xx")], "more than"),
        ("BatchSet", [pb.BatchSetRequest(page=NAME, page_bytes=3, data=b"x")], "after 1 of its 3"),
        ("BatchSet", [pb.BatchSetRequest(page=NAME, page_bytes=2, data=b"x")] * 2, "after 1 of its 2"),
        ("DropPages", pb.DropPagesRequest(), "32 bytes"),
        ("DropPages", pb.DropPagesRequest(key=KEY, header=bytes((1 << 20) + 1)), "at most 1048576 bytes of header"),
        ("GetPageSizes", pb.GetPageSizesRequest(keys=[KEY] * 1025), "at most 1024 keys"),
        ("BatchExists", pb.BatchExistsRequest(keys=[b""] * ((1 << 18) + 1)), "at most 262144 keys"),
        ("LeaseRead", pb.LeaseReadRequest(keys=[KEY], page_bytes=1), "has not mapped"),
        ("CommitWrite", pb.CommitWriteRequest(count=1), "has not mapped"),
        ("FlushTier", pb.FlushTierRequest(), "tier must be"),
        ("PinPages", pb.PinPagesRequest(keys=[KEY], seconds=float("nan")), "seconds"),
    ],
)
def test_bad_input_is_refused_with_its_cause(store, method, message, cause):
    with pytest.raises(grpc.RpcError) as refusal:
        reply = getattr(store.stub, method)(iter(message) if isinstance(message, list) else message)
        list(reply)
    assert cause in refusal.value.details()
    assert store.stub.BatchExists(pb.BatchExistsRequest(keys=[KEY])).count == 0


def test_a_transfer_cut_half_way_keeps_its_whole_pages_and_frees_its_slot(store):
    frames, (whole, half) = queue.SimpleQueue(), keys_of(chain("cut", 2))
    frames.put(pb.BatchSetRequest(page={"key": whole}, page_bytes=1, data=b"x"))
    frames.put(pb.BatchSetRequest(page={"key": half}, page_bytes=20 << 20, data=b"x"))
    call = store.stub.BatchSet.future(iter(frames.get, None))
    client = store.client(attach_arena=False)
    wait_until(lambda: client.exists([whole]).count, "the first page")
    call.cancel()
    frames.put(None)
    wait_until(lambda: put(client, chain("large", 1), 20 << 20), "the slot to be freed")
    assert client.exists([whole, half]).count == 1


def test_a_caller_can_learn_a_pages_size_after_a_read_of_another(store):
    client, entries = store.client(attach_arena=False), chain("sized", 2)
    put(client, entries[:1], 1000)
    assert list(store.stub.BatchGet(pb.BatchGetRequest(keys=keys_of(entries), page_bytes=1024))) == []
    assert store.stub.GetPageSizes(pb.GetPageSizesRequest(keys=keys_of(entries))).page_bytes == [1000, 0]
    assert tiers(client, entries, 1000) == ["memory"]


def test_stats_and_metrics_agree_with_what_happened(tmp_path):
    with running_store(tmp_path) as store:
        client, entries = store.client(attach_arena=False), chain("a", 10)
        put(client, entries[:4])
        tiers(client, entries[:4])
        assert store.metric("kvrelay_cache_hit_ratio") == 0  # that was a hand-off, which no look-up precedes
        client.exists(keys_of(entries[:4]))
        assert client.exists(keys_of(entries), check_only=True).count == 4  # it counts in no figure below
        store.flush("memory")
        assert client.exists(keys_of(entries), check_only=True).count == 4
        client.exists(keys_of(entries))
        tiers(client, entries)
        assert store.stub.PinPages(pb.PinPagesRequest(keys=keys_of(entries), seconds=1.5)).count == 4
        stats = store.stats()
        assert (stats.memory.pages, stats.memory.used_bytes, stats.memory.capacity_bytes) == (4, 4 * PAGE, 32 << 20)
        assert (stats.memory.hits, stats.memory.misses, stats.backend.hits, stats.backend.misses) == (4, 10, 4, 6)
        assert store.metric("kvrelay_cache_hit_ratio") == stats.hit_ratio == 8 / 14
        assert (store.metric("kvrelay_store_hits_total"), store.metric("kvrelay_store_misses_total")) == (8, 6)
        for path, direction, num_pages in (("grpc", "write", 4), ("grpc", "read", 8), ("backend", "read", 4)):
            assert (
                store.metric("kvrelay_store_transfer_bytes_total", path=path, direction=direction) == num_pages * PAGE
            )
        wait_until(lambda: store.metric("kvrelay_store_pages", tier="backend") == 4, "the backend's size")
        wait_until(lambda: not store.stats().pinned_pages, "the pins to expire")
        assert client.info.backend_read_bytes_per_second > 0 < client.info.backend_write_bytes_per_second
        assert store.leftovers() == []


def test_the_cap_holds_across_a_kill_and_survivors_hit(tmp_path):
    with running_store(tmp_path, "--backend-bytes", 40 * 8192) as store:
        client = store.client()
        for turn in range(2):
            chains = [chain(f"{turn}-{index}", 16) for index in range(5)]
            for entries in chains:
                assert put(client, entries, durable=True) == 16
            put(client, chain(f"in flight {turn}", 4))
            store.kill()
            store.start().wait_ready()
            client = store.client()
            assert sum(path.stat().st_size for path in (tmp_path / "pages").glob("*/*")) <= 40 * 8192
            assert tiers(client, chains[4]) == tiers(client, chains[3]) == ["backend"] * 16
            assert 4 <= len(tiers(client, chains[2])) <= 8
            assert tiers(client, chains[1]) == []


def test_sigterm_flushes_a_backend_from_an_entry_point(tmp_path):
    (tmp_path / "slow_backend.py").write_text("""
import time
from kvrelay.services.cache_store.backends.file import FileBackend

class SlowBackend(FileBackend):
    def __init__(self, url, capacity_bytes):
        super().__init__(url.replace("slow", "file", 1), capacity_bytes)

    def set(self, records):
        time.sleep(0.5)
        return super().set(records)
""")
    (metadata := tmp_path / "slow_backend-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: slow-backend\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[kvrelay.backends]\nslow = slow_backend:SlowBackend\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with running_store(tmp_path, "--backend", f"slow://{tmp_path}/pages", env=environment) as store:
        assert put(store.client(), chain("a", 600)) == 600
        assert store.stop() == 0
    assert len(list(tmp_path.glob("pages/*/*.page"))) == 600
