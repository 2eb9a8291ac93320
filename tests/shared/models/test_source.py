import huggingface_hub.constants
import pytest

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.source import resolve_model, split_revision


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path


def test_folder_is_used_as_it_is(tmp_path):
    assert resolve_model(str(tmp_path), None, weights=True) == tmp_path


def test_only_a_hub_id_has_a_revision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/step@200").mkdir(parents=True)
    assert split_revision("some/model@refs/pr/1") == ("some/model", "refs/pr/1")
    (tmp_path / "runs/last").mkdir()
    for location in ("some/model", "runs/step@200", "/absent/step@200", "./absent@200", "runs/last@200"):
        assert split_revision(location) == (location, None)


def test_a_folder_that_is_given_a_revision_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "acme/draft").mkdir(parents=True)
    with pytest.raises(StartupError, match="'acme/draft' is a folder, which has no revisions"):
        resolve_model(*split_revision("acme/draft@v2"), weights=True)


def test_a_revision_that_cannot_be_downloaded_is_named(hub_cache):
    with pytest.raises(StartupError, match="its revision 'v2' could not be downloaded"):
        resolve_model("some/model", "v2", weights=True)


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
        ("some/model@main", "not a folder.*--revision"),
    ],
    ids=["folder", "file", "malformed", "uncached", "revision"],
)
def test_missing_model_is_named(hub_cache, model, reason):
    with pytest.raises(StartupError, match=reason):
        resolve_model(model, None, weights=True)
