"""The contract that every backend keeps. To check another, add it to the `url` fixture."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.services.cache_store.backends import BackendUrl
from kvrelay.services.cache_store.backends.base import Miss, Record
from kvrelay.services.cache_store.backends.sizes import stored_page_size
from kvrelay.shared.errors import StartupError
from tests.support.redis import RedisServer, redis_cluster
from tests.support.store import PAGE, chain, content, keys_of, records

PASSWORD = "s3cr/t @word"


@pytest.fixture(scope="module", params=["file", "redis", "redis-tls-password", "redis-cluster"])
def url(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("backend")
    if request.param == "file":
        yield (folder / "a folder").as_uri()
    elif request.param == "redis-cluster":
        with redis_cluster(folder, PASSWORD) as nodes:
            yield nodes[1].url
            assert all(node.client.info("commandstats")["cmdstat_set"]["calls"] for node in nodes)
    else:
        with RedisServer(folder, **({"tls": True, "password": PASSWORD} if "tls" in request.param else {})) as server:
            yield server.url


@pytest.fixture
def backend(url):
    backend = BackendUrl(url).open(1 << 30)
    backend.clear()
    return backend


def get(backend, entries, size=PAGE):
    return backend.get(keys_of(entries), [memoryview(bytearray(size)) for _ in entries])


def test_a_listing_has_each_pages_parent_whoever_wrote_it(backend, url):
    entries = chain("a", 20)
    BackendUrl(url).open(1 << 30).set(records(entries))
    assert backend.list_parents() == dict(entries)


@pytest.mark.parametrize("size", [1, PAGE, (3 << 20) + 64])
def test_pages_come_back_with_their_parents(backend, size):
    entries = chain("a", 4)
    assert backend.set(records(entries[:3], size)) == 3
    assert backend.exists(keys_of(entries)) == [True, True, True, False]
    assert getattr(backend, "contains", backend.exists)(keys_of(entries)) == [True, True, True, False]
    *found, last = get(backend, entries, size)
    assert [(page.key, page.parent, bytes(page.data)) for page in found] == [
        (key, parent, content(key, size)) for key, parent in entries[:3]
    ]
    assert last is Miss.ABSENT
    assert [stored_page_size(backend, key) for key in keys_of(entries)] == [size] * 3 + [Miss.ABSENT]


def test_a_page_of_another_size_is_damaged_until_replaced(backend):
    backend.set(records(entries := chain("a", 1), PAGE + 1))
    assert get(backend, entries) == get(backend, entries, PAGE + 2) == [Miss.DAMAGED]
    backend.set(records(entries))
    assert get(backend, entries) == records(entries)


def test_peek_delete_and_clear(backend):
    backend.set(records(entries := chain("a", 30)))
    keys = keys_of(entries)
    assert backend.peek(keys[0], 10) == content(keys[0])[:10]
    backend.delete([*keys[:10], bytes(32)])
    assert backend.peek(keys[0], 10) is None
    assert backend.exists(keys) == [False] * 10 + [True] * 20
    assert backend.status().pages == 20
    assert backend.status().used_bytes >= 20 * PAGE
    assert backend.clear() == 20
    assert not any(backend.exists(keys))


def test_two_users_share_pages_and_an_id(backend, url):
    other = BackendUrl(url).open(1 << 30)
    backend.set(records(entries := chain("a", 2)))
    assert get(other, entries) == records(entries)
    assert other.status().id == backend.status().id != ""


def test_a_reader_sees_a_page_whole_or_not_at_all(backend):
    (entry,) = chain("a", 1)
    versions = [bytes([value]) * 200_000 for value in range(20)]
    with ThreadPoolExecutor(1) as pool:
        writes = [pool.submit(backend.set, [Record(entry.key, None, memoryview(data))]) for data in versions]
        while not writes[-1].done():
            (found,) = get(backend, [entry], 200_000)
            assert found is Miss.ABSENT or bytes(found.data) in versions
    assert [write.result() for write in writes] == [1] * 20


@pytest.mark.parametrize(
    "text",
    [
        "hunter2",
        "/a/folder/hunter2",
        "ftp://:hunter2@127.0.0.1",
        "redis://:hunter2/x@127.0.0.1",
        "redis://user:12#hunter2@127.0.0.1",
        "redis://:hunter2@127.0.0.1:port",
        "redis://:hunter2@127.0.0.1?no_such_option=1",
        "redis://127.0.0.1?password=hunter2&db=x",
        "file://relative",
        "file:///dev/null/pages",
    ],
)
def test_a_bad_url_is_refused_without_its_password(text):
    with pytest.raises(StartupError, match="--backend") as refusal:
        BackendUrl(text).open(1 << 30)
    assert "hunter2" not in str(refusal.value)


def test_the_default_is_under_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert repr(BackendUrl(None)) == (tmp_path / "kvrelay" / "pages").as_uri()
