import pytest

from kvrelay.services.cache_store.arena import slot_bytes
from tests.support.store import chain, keys_of, put, running_store

PAGE = 1 << 20


@pytest.mark.parametrize(("is_use", "expected"), [(False, ["backend", "memory"]), (True, ["memory", "backend"])])
def test_inspecting_a_page_does_not_put_off_its_eviction(tmp_path, is_use, expected):
    older, newer, newest = (chain(name, 1) for name in "abc")
    with running_store(tmp_path, "--memory-bytes", str(3 * slot_bytes(PAGE) - PAGE // 2)) as store:
        client = store.client()
        for entries in (older, newer):
            put(client, entries, PAGE)
            store.wait_written()
        assert client.tiers(keys_of(older + newest), (), leading=False) == ["memory", None]
        if is_use:
            client.exists(keys_of(older))
        put(client, newest, PAGE)
        assert client.tiers(keys_of(older + newer), (), leading=True) == expected
