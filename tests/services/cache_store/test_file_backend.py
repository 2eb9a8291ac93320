import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvrelay.services.cache_store.backends import ledger
from kvrelay.services.cache_store.backends.base import Miss
from kvrelay.services.cache_store.backends.file import FileBackend
from tests.support.store import PAGE, chain, keys_of, records

ON_DISK = 8192


def backend_for(folder, num_pages):
    return FileBackend(folder.as_uri(), num_pages * ON_DISK)


def page_files(folder):
    return list(folder.glob("*/*.page"))


def test_only_the_owner_can_read(tmp_path):
    backend_for(tmp_path / "pages", 4).set(records(chain("a", 2)))
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o600, 0o700}


def test_heads_outlive_tails_across_restarts(tmp_path):
    old, backend = chain("old", 10), backend_for(tmp_path, 10)
    for start in range(0, 10, 2):
        backend.set(records(old[start : start + 2]))
    for turn in (1, 2, 3):
        backend = backend_for(tmp_path, 10)
        assert backend.set(records(chain(turn, 3))) == 3
        assert len(page_files(tmp_path)) == 10
        assert [Path(backend._path(key)).exists() for key in keys_of(old)] == [i < 10 - 3 * turn for i in range(10)]


def test_use_is_remembered_across_a_restart_with_a_smaller_cap(tmp_path):
    used, unused = chain("used", 3), chain("unused", 3)
    backend_for(tmp_path, 6).set(records(used + unused))
    for path in page_files(tmp_path):
        os.utime(path, (1, 1))
    backend_for(tmp_path, 6).exists(keys_of(used))
    assert backend_for(tmp_path, 4).exists(keys_of(used + unused)) == [True] * 4 + [False] * 2


def test_a_chain_longer_than_the_cap_keeps_its_head(tmp_path):
    backend, entries = backend_for(tmp_path, 4), chain("long", 8)
    assert backend.set(records(entries)) == 4
    assert backend.set(records(chain("huge", 1), 5 * ON_DISK)) == 0
    assert backend.exists(keys_of(entries)) == [True] * 4 + [False] * 4


def test_two_stores_keep_one_cap(tmp_path):
    def fill(name):
        backend = backend_for(tmp_path, 20)
        for index in range(40):
            assert backend.set(records(chain(f"{name}{index}", 3))) == 3
            with backend._ledger.locked():
                assert len(page_files(tmp_path)) <= 20

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fill, "ab"))
    assert len(page_files(tmp_path)) == 20


def test_a_store_frozen_with_the_lock_stops_only_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "_LOCK_WAIT_SECONDS", 0.01)
    frozen, entries = backend_for(tmp_path, 4), chain("a", 2)
    frozen.set(records(entries[:1]))
    with frozen._ledger.locked():
        other = backend_for(tmp_path, 4)
        assert (other.set(records(entries[1:])), other.exists(keys_of(entries))) == (0, [True, False])
    assert other.set(records(entries[1:])) == 1


def test_a_full_disk_acts_as_the_cap(tmp_path, monkeypatch, caplog):
    backend, real_replace = backend_for(tmp_path, 100), Path.replace

    def replace(path, target):
        if len(page_files(tmp_path)) >= 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_replace(path, target)

    monkeypatch.setattr(Path, "replace", replace)
    assert backend.set(records(old := chain("old", 8))) == 5
    assert backend.set(records(new := chain("new", 3))) == 3
    assert backend.exists(keys_of(old[:3] + new)) == [True, True, False, True, True, True]
    assert (len(list(tmp_path.glob("*/*"))), backend.status().used_bytes) == (5, 5 * ON_DISK)
    assert caplog.text.count("disk is full") == 1


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data + b"?", lambda data: b"", lambda data: b"?" * len(data)]
)
def test_a_broken_file_is_damaged(tmp_path, damage):
    backend_for(tmp_path, 4).set(records(entries := chain("a", 1)))
    (path,) = page_files(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    assert backend_for(tmp_path, 4).get(keys_of(entries), [memoryview(bytearray(PAGE))]) == [Miss.DAMAGED]


@pytest.mark.parametrize("step", [7, 80, 4096])
def test_a_file_system_may_move_a_page_in_parts(tmp_path, monkeypatch, step):
    for name, call in (("readv", os.readv), ("writev", os.writev)):
        monkeypatch.setattr(os, name, lambda fd, buffers, call=call: call(fd, [buffers[0][:step]]))
    backend, entries = backend_for(tmp_path, 4), chain("a", 1)
    assert backend.set(records(entries)) == 1
    assert backend.get(keys_of(entries), [memoryview(bytearray(PAGE))]) == records(entries)


def test_litter_is_removed_and_other_files_are_not(tmp_path):
    backend_for(tmp_path, 4).set(records(chain("a", 1)))
    (path,) = page_files(tmp_path)
    partial, others = path.with_suffix(".0123abcd.partial"), [path.with_name("notes.page"), tmp_path / "notes"]
    for file in (partial, *others):
        file.write_text("x")
    assert backend_for(tmp_path, 4).clear() == 1
    assert [file.exists() for file in (path, partial, *others)] == [False, False, True, True]


def test_the_folder_may_be_deleted_under_a_running_store(tmp_path):
    backend = backend_for(tmp_path / "pages", 4)
    backend.set(records(old := chain("old", 4)))
    (tmp_path / "pages").rename(tmp_path / "gone")
    assert not any(backend.exists(keys_of(old)))
    assert backend.set(records(chain("new", 4))) == 4
    assert backend.status().used_bytes == 4 * ON_DISK


def refuse(number):
    def refusing(*args, **options):
        raise OSError(number, os.strerror(number))

    return refusing


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES])
@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_read_only_folder_is_read_with_one_warning(tmp_path, monkeypatch, caplog, number, from_the_start):
    backend, entries = backend_for(tmp_path, 4), chain("a", 3)
    backend.set(records(entries[:2]))
    folder_id = backend.status().id
    real_open = os.open
    with monkeypatch.context() as patch:
        patch.setattr(
            os, "open", lambda path, flags, *mode: (refuse(number) if flags else real_open)(path, flags, *mode)
        )
        for name in ("utime", "unlink"):
            patch.setattr(os, name, refuse(number))
        if from_the_start:
            backend = backend_for(tmp_path, 4)
        assert backend.set(records(entries[2:])) == 0
        backend.delete(keys_of(entries))
        assert backend.exists(keys_of(entries)) == [True, True, False]
        assert backend.get([entries[1].key], [memoryview(bytearray(PAGE))]) == records(entries[1:2])
        assert (backend.status().id, backend.status().pages) == (folder_id, 2)
    assert caplog.text.count("takes no writes") == 1
    assert backend.set(records(entries[2:])) == 1


def test_a_disk_that_eviction_does_not_relieve_keeps_its_pages(tmp_path, monkeypatch, caplog):
    backend = backend_for(tmp_path, 100)
    backend.set(records(chain("old", 50)))
    monkeypatch.setattr(Path, "replace", refuse(errno.ENOSPC))
    assert not any(backend.set(records(chain(index, 1))) for index in range(20))
    assert len(page_files(tmp_path)) == 40
    assert caplog.text.count("takes no writes") == 1


def test_replacing_a_page_at_the_cap_evicts_nothing(tmp_path):
    backend, entries = backend_for(tmp_path, 4), chain("a", 4)
    assert backend.set(records(entries)) == backend.set(records(entries)) == 4
    assert (backend.status().used_bytes, backend.status().evictions) == (4 * ON_DISK, 0)
