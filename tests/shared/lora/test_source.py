"""Adapters by Hugging Face id, from a cache that the test fills."""

import pytest
from huggingface_hub import constants

from benchmarks.adapters import write_adapter
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.lora.source import find_folder, fixed_location
from tests.support.models import tiny_model


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (tmp_path / "models--acme--sql/refs").mkdir(parents=True)
    return tmp_path / "models--acme--sql"


def push(repository, branch, commit):
    (repository / "refs" / branch).write_text(commit)
    return write_adapter(tiny_model(), repository / "snapshots" / commit, 2, 0)


@pytest.mark.parametrize(("location", "branch"), [("acme/sql", "main"), ("acme/sql@v2", "v2")])
def test_a_hub_id_stays_at_the_commit_that_was_loaded(repository, location, branch):
    first = push(repository, branch, "a" * 40)
    fixed = fixed_location(location, find_folder(location))
    second = push(repository, branch, "b" * 40)
    assert fixed == "acme/sql@" + "a" * 40
    assert (find_folder(fixed), find_folder(location)) == (first, second)


def test_what_is_neither_a_folder_nor_on_the_hub_is_not_found(repository):
    with pytest.raises(RequestError, match="is not a folder, and could not be downloaded") as caught:
        find_folder("acme/other")
    assert caught.value.code is Code.NOT_FOUND
