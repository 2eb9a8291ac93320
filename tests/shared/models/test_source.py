import huggingface_hub.constants
import pytest
from huggingface_hub.utils import filter_repo_objects

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.source import resolve_model


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path


def test_folder_is_used_as_it_is(tmp_path):
    assert resolve_model(str(tmp_path), None, weights=True) == tmp_path


def test_cached_model_resolves_offline(hub_cache):
    repository, commit = hub_cache / "models--some--model", "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    assert resolve_model("some/model", None, weights=False) == repository / "snapshots" / commit


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("/no/such/folder", "does not exist"),
        (__file__, "is a file"),
        ("not/a/hub/id", "neither a folder nor a model"),
        ("some/model", "'some/model'.*could not be downloaded"),
    ],
    ids=["folder", "file", "malformed", "uncached"],
)
def test_missing_model_is_named(hub_cache, model, reason):
    with pytest.raises(StartupError, match=reason):
        resolve_model(model, None, weights=True)


@pytest.mark.parametrize("weights", [False, True])
def test_only_what_is_needed_is_downloaded(monkeypatch, weights):
    description = ["config.json", "tokenizer.model", "chat_template.jinja", "modules.json", "1_Pooling/config.json"]
    shards = ["model-00001-of-00002.safetensors"]
    others = ["pytorch_model.bin", "consolidated.safetensors", "original/params.json", "onnx/model.onnx", "run.py"]
    downloaded = []

    def download(model, revision, **patterns):
        downloaded.extend(filter_repo_objects(description + shards + others, **patterns))
        return "folder"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    resolve_model("some/model", None, weights=weights)
    assert downloaded == description + shards * weights
