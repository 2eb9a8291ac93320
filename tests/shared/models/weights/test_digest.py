import hashlib
import os
import shutil
import time

import pytest

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.files import weight_files
from kvrelay.shared.models.weights import digest
from kvrelay.shared.models.weights.digest import WeightsWatch, weights_digest


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(digest, "_SETTLED_SECONDS", -1)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").write_bytes(b"weights")
    (tmp_path / "model/config.json").write_text("{}")
    return tmp_path / "model/model.safetensors"


def folder_digest(folder):
    return weights_digest(weight_files(folder))


def test_content_decides_and_not_the_path(weights, tmp_path):
    expected = hashlib.sha256(hashlib.sha256(b"weights").digest()).digest()
    assert folder_digest(weights.parent) == folder_digest(shutil.copytree(weights.parent, tmp_path / "b")) == expected


def test_second_start_reads_nothing(weights, monkeypatch):
    first = folder_digest(weights.parent)
    monkeypatch.delattr(hashlib, "file_digest")
    assert folder_digest(weights.parent) == first


def test_rewrite_with_the_same_size_and_mtime_is_noticed(weights):
    first, before = folder_digest(weights.parent), weights.stat()
    while weights.stat().st_ctime_ns == before.st_ctime_ns:
        time.sleep(0.01)
        weights.write_bytes(b"WEIGHTS")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert folder_digest(weights.parent) != first


def test_unwritable_cache_is_no_error(weights, monkeypatch):
    first = folder_digest(weights.parent)
    monkeypatch.setenv("XDG_CACHE_HOME", str(weights))
    assert folder_digest(weights.parent) == first


@pytest.mark.parametrize("settled_seconds", [-1, 1000])
def test_weights_that_change_while_they_load_are_refused(weights, monkeypatch, settled_seconds):
    monkeypatch.setattr(digest, "_SETTLED_SECONDS", settled_seconds)
    watch = WeightsWatch(weights.parent)
    assert watch.digest() == folder_digest(weights.parent)
    weights.with_name("new").write_bytes(b"WEIGHTS")
    weights.with_name("new").replace(weights)
    with pytest.raises(StartupError, match="changed while it was loaded"):
        watch.digest()
