"""Downloads from a mock hub that changes, falls silent or stalls."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api

from kvrelay.shared.errors import StartupError
from kvrelay.shared.lora.source import find_folder
from kvrelay.shared.models import hub as hub_module
from kvrelay.shared.models.files import weight_files
from kvrelay.shared.models.source import resolve_model
from tests.support.mock_hub import MockHub
from tests.support.programs import free_port, wait_until

MODEL, SHARD = "acme/tiny", "model-00001-of-00002.safetensors"
CONFIG = (Path(__file__).parents[3] / "benchmarks/shapes/tiny/config.json").read_bytes()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub({"config.json": CONFIG, SHARD: bytes(4096)}).running() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield hub


def fall_silent(hub, monkeypatch):
    hub.is_silent = True
    monkeypatch.setattr(hub_module, "_UPDATE_CHECK_SECONDS", 0.1)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)


def partial_files():
    return list(hub_module.blob_folder(MODEL).glob("*.incomplete"))


@contextlib.contextmanager
def launcher_stuck_in_a_download(hub):
    hub.stalled.add(SHARD)
    environment = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "0"}
    flags = [f"--model={MODEL}", "--device=cpu", f"--port={free_port()}", f"--http-port={free_port()}"]
    with subprocess.Popen([sys.executable, "-m", "kvrelay", "up", *flags], env=os.environ | environment) as launcher:
        try:
            wait_until(lambda: any(SHARD in path for path in hub.requests) and partial_files(), "the shard to begin")
            yield launcher
        finally:
            launcher.kill()


@pytest.mark.parametrize("weights", [False, True])
def test_only_what_is_needed_is_downloaded(hub, weights):
    description = ["config.json", "tokenizer.model", "chat_template.jinja", "modules.json", "1_Pooling/config.json"]
    others = ["pytorch_model.bin", "consolidated.safetensors", "original/params.json", "onnx/model.onnx", "run.py"]
    hub.files = {name: name.encode() for name in [*description, SHARD, *others]}
    folder = resolve_model(MODEL, None, weights=weights)
    held = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert held == ({*description, SHARD} if weights else {*description})


def test_the_files_that_the_index_lists_are_downloaded_whatever_their_names(hub):
    listed = ["layers-0.safetensors", SHARD, "mtp.safetensors"]
    hub.files |= {name: name.encode() for name in [*listed, "consolidated.safetensors"]}
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": dict(enumerate(listed))}).encode()
    assert not list(resolve_model(MODEL, None, weights=False).glob("*.safetensors"))
    folder = resolve_model(MODEL, None, weights=True)
    assert weight_files(folder) == sorted(folder.glob("*.safetensors")) == [folder / name for name in listed]


def test_a_cached_model_costs_one_question_and_follows_its_branch(hub):
    resolve_model(MODEL, None, weights=False)
    first = resolve_model(MODEL, None, weights=True)
    assert (first / SHARD).read_bytes() == bytes(4096)
    hub.requests.clear()
    assert (resolve_model(MODEL, None, weights=True), len(hub.requests)) == (first, 1)
    hub.commit, hub.files[SHARD] = "b" * 40, b"new"
    assert (resolve_model(MODEL, None, weights=True) / SHARD).read_bytes() == b"new"


def test_a_silent_hub_does_not_hold_up_a_cached_model_or_adapter(hub, monkeypatch, caplog):
    hub.files["adapter_config.json"] = b"{}"
    folder = resolve_model(MODEL, None, weights=True)
    fall_silent(hub, monkeypatch)
    assert resolve_model(MODEL, None, weights=True) == find_folder(MODEL) == folder
    assert "using the cached copy" in caplog.text


def test_a_silent_hub_is_an_error_for_a_model_that_is_not_cached(hub, monkeypatch):
    fall_silent(hub, monkeypatch)
    with pytest.raises(StartupError, match=r"could not be downloaded.*timed out"):
        resolve_model(MODEL, None, weights=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_during_a_download_ends_it_and_leaves_no_partial_shard(hub, number):
    with launcher_stuck_in_a_download(hub) as launcher:
        launcher.send_signal(number)
        assert launcher.wait(60) == 128 + number
    assert partial_files() == []


def test_the_partial_shard_of_a_killed_download_goes_at_the_next_start_and_a_live_one_stays(hub):
    with launcher_stuck_in_a_download(hub):
        resolve_model(MODEL, None, weights=False)
        assert len(partial_files()) == 1
    assert len(partial_files()) == 1
    hub.stalled.clear()
    assert (resolve_model(MODEL, None, weights=True) / SHARD).read_bytes() == bytes(4096)
    assert partial_files() == []
