"""The built-in backends with pages large enough to be spread over threads, and with failures in the midst of a call."""

import errno
import io
import random
import threading
from pathlib import Path

import pytest
import redis

from kvrelay.services.cache_store.backends import parallel, redis_wire
from kvrelay.services.cache_store.backends.base import Miss, seal
from kvrelay.services.cache_store.backends.file import FileBackend
from kvrelay.services.cache_store.backends.page_file import PartialFile
from kvrelay.services.cache_store.backends.redis import RedisBackend
from kvrelay.services.cache_store.backends.redis_wire import Read, page_name
from tests.support.redis import RedisServer, redis_cluster
from tests.support.store import chain, keys_of, records

LARGE = 100_000
ON_DISK = 102_400


@pytest.fixture(autouse=True)
def small_shares(monkeypatch):
    monkeypatch.setattr(parallel, "_MIN_SHARE_BYTES", LARGE)
    for name in ("file", "redis"):
        monkeypatch.setattr(f"kvrelay.services.cache_store.backends.{name}.READ_THREADS", 4)


def get(backend, entries):
    return backend.get(keys_of(entries), [memoryview(bytearray(LARGE)) for _ in entries])


def fill_with(monkeypatch, fill):
    """`fill` gets a page's key, and the real work as a function."""
    real_fill = PartialFile.fill
    monkeypatch.setattr(PartialFile, "fill", lambda self: fill(self.record.key, lambda: real_fill(self)))


@pytest.mark.parametrize("count", [0, 1, 3, 4, 9])
def test_results_keep_the_order_of_their_items(count):
    items = list(range(count))
    assert parallel.in_parallel(lambda share: [-item for item in share], items, 1 << 30, 4) == [-item for item in items]


def test_a_failure_is_raised_only_when_no_thread_uses_the_buffers_any_more():
    has_failed, ended = threading.Event(), []

    def work(share):
        if share == [0]:
            has_failed.set()
            raise OSError("the first share failed")
        assert has_failed.wait(60)
        threading.Event().wait(0.05)
        ended.extend(share)
        return share

    with pytest.raises(OSError, match="first share"):
        parallel.in_parallel(work, [0, 1, 2, 3], 1 << 30, 4)
    assert sorted(ended) == [1, 2, 3]


def test_files_are_filled_at_once_and_appear_heads_first(tmp_path, monkeypatch):
    backend, entries = FileBackend(tmp_path.as_uri(), 1 << 30), chain("a", 8)
    together, renamed, real_replace = threading.Barrier(parallel.WRITE_THREADS), [], Path.replace

    def fill(key, real_fill):
        real_fill()
        assert not list(tmp_path.glob("*/*.page"))
        together.wait(60)

    fill_with(monkeypatch, fill)
    monkeypatch.setattr(Path, "replace", lambda path, target: renamed.append(target.stem) or real_replace(path, target))
    assert backend.set(records(entries, LARGE)) == 8
    assert renamed == [key.hex() for key in keys_of(entries)]
    assert get(backend, entries) == records(entries, LARGE)


@pytest.mark.parametrize("failing", [0, 2, 5])
@pytest.mark.parametrize("number", [errno.EROFS, errno.EIO], ids=["refused", "broken"])
def test_a_file_that_fails_leaves_the_pages_before_it_and_nothing_else(tmp_path, monkeypatch, failing, number):
    backend, entries = FileBackend(tmp_path.as_uri(), 1 << 30), chain("a", 8)

    def fill(key, real_fill):
        real_fill()
        if key == entries[failing].key:
            raise OSError(number, "the disk failed")

    fill_with(monkeypatch, fill)
    if number == errno.EIO:
        with pytest.raises(OSError, match="the disk failed"):
            backend.set(records(entries, LARGE))
    else:
        assert backend.set(records(entries, LARGE)) == failing
    assert get(backend, entries) == records(entries[:failing], LARGE) + [Miss.ABSENT] * (8 - failing)
    assert (len(list(tmp_path.glob("*/*"))), backend.status().used_bytes) == (failing, failing * ON_DISK)


@pytest.mark.parametrize("seed", range(3))
def test_the_cap_and_the_chains_hold_whatever_fails(tmp_path, monkeypatch, seed):
    backend, rng = FileBackend(tmp_path.as_uri(), 12 * ON_DISK), random.Random(seed)
    chains, failing = [chain(index, 14) for index in range(4)], set()

    def fill(key, real_fill):
        real_fill()
        if key in failing:
            raise OSError(errno.EROFS, "the disk failed")

    fill_with(monkeypatch, fill)
    for _ in range(25):
        entries = rng.choice(chains)[: rng.randint(1, 14)]
        failing = {key for key in keys_of(entries) if rng.random() < 0.05}
        count = backend.set(records(entries, LARGE))
        assert failing or count == min(len(entries), 12)
        assert get(backend, entries[:count]) == records(entries[:count], LARGE)
        assert backend.status().used_bytes == len(list(tmp_path.glob("*/*"))) * ON_DISK <= 12 * ON_DISK
        for found in map(backend.exists, map(keys_of, chains)):
            assert found == sorted(found, reverse=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as running:
        yield running


@pytest.mark.parametrize("options", ["", "?protocol=3"])
def test_redis_values_that_are_no_pages_spoil_none_around_them(server, options):
    backend, entries = RedisBackend(server.url + options, 0), chain(options, 12)
    assert backend.set(records(entries, LARGE)) == 12
    first, absent, listed, short, long, *_ = map(page_name, keys_of(entries))
    (record,) = records(entries[:1], LARGE)
    assert server.client.get(first) == seal(record) + record.data
    server.client.delete(absent, listed)
    server.client.rpush(listed, "no page")
    server.client.set(short, "x")
    server.client.append(long, "x")
    expected = [record, Miss.ABSENT, *[Miss.DAMAGED] * 3, *records(entries[5:], LARGE)]
    assert get(backend, entries) == get(backend, entries) == expected


def test_redis_filling_up_in_the_midst_of_a_call_counts_only_the_leading_pages(server):
    backend, entries = RedisBackend(server.url, 0), chain("filling", 64)
    server.client.config_set("maxmemory", server.client.info()["used_memory"] + 40 * LARGE)
    try:
        count = backend.set(records(entries, LARGE))
    finally:
        server.client.config_set("maxmemory", 0)
    assert any(found := backend.exists(keys_of(entries)))
    assert count == found.index(False)
    assert get(backend, entries[:count]) == records(entries[:count], LARGE)


def test_a_connection_that_fails_with_replies_unread_is_not_used_again(server, monkeypatch):
    backend, entries = RedisBackend(server.url, 0), chain("cut", 16)
    backend.set(records(entries, LARGE))
    with monkeypatch.context() as patch:
        patch.setattr(redis_wire, "unseal", lambda *args: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            get(backend, entries)
    assert get(backend, entries[::-1]) == records(entries[::-1], LARGE)


def test_a_reply_that_breaks_off_anywhere_is_an_error_and_no_page():
    (record,) = records(chain("a", 1), 10)
    reply = b"$90\r\n" + seal(record) + bytes(record.data) + b"\r\n"

    def read(data):
        return redis_wire._read_page(io.BufferedReader(io.BytesIO(data)), Read(record.key, memoryview(bytearray(10))))

    assert read(reply) == record
    for data in [*(reply[:end] for end in range(len(reply))), b":1\r\n", b"$-5\r\n", b"$" + b"9" * 30 + b"\r\n"]:
        with pytest.raises(redis.RedisError):
            read(data)


def test_pages_follow_a_clusters_redirections(tmp_path):
    with redis_cluster(tmp_path) as nodes:
        backend, entries = RedisBackend(nodes[0].url, 0), chain("a", 8)
        cluster = backend._connect()
        # As after a resharding, this client believes each page to be on a node that no longer has its slot.
        owner_of = cluster.get_node_from_key
        cluster.get_node_from_key = lambda name: next(
            node for node in cluster.get_primaries() if node != owner_of(name)
        )
        assert backend.set(records(entries, LARGE)) == 8
        assert get(backend, entries) == records(entries, LARGE)
        assert any("errorstat_MOVED" in node.client.info("errorstats") for node in nodes)
