import pytest

from benchmarks.adapters import write_adapter
from kvrelay.services.tokenizer.adapters.allowlist import Allowlist, to_location
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.lora.source import WEIGHTS_FILE
from tests.support.models import tiny_model
from tests.support.scripted_door import scripted_door


def is_allowed(allowlist, path):
    try:
        allowlist.check(to_location(str(path)))
    except RequestError as error:
        assert error.code is Code.PERMISSION_DENIED
        return False
    return True


def test_folders_are_confined_after_links_and_dots_are_resolved(tmp_path, monkeypatch):
    for name in ("allowed/good", "allowed/linked-file", "allowed-not"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "allowed/link").symlink_to(tmp_path / "allowed-not")
    (tmp_path / "allowed/linked-file" / WEIGHTS_FILE).symlink_to(tmp_path / "allowed-not" / WEIGHTS_FILE)
    monkeypatch.chdir(tmp_path)
    allowlist = Allowlist(["allowed"])
    assert is_allowed(allowlist, "allowed/good")
    assert is_allowed(allowlist, tmp_path / "allowed/not-yet-there")
    for path in ("allowed-not", "allowed/../allowed-not", "allowed/link", "allowed/linked-file", "missing"):
        assert not is_allowed(allowlist, tmp_path / path)


def test_hub_ids_are_confined_by_pattern():
    allowlist = Allowlist(["acme/*", "other/one", "other/two@v1"])
    assert all(is_allowed(allowlist, id) for id in ("acme/sql", "acme/sql@main", "other/one@v2", "other/two@v1"))
    assert not any(is_allowed(allowlist, id) for id in ("acme2/sql", "other/one-more", "other/two", "acme/../../x"))


@pytest.mark.parametrize(("allowed", "status"), [(False, 403), (True, 503)])
async def test_with_an_admin_key_only_allowed_places_are_read(tmp_path, allowed, status):
    body = {"lora_name": "a", "lora_path": str(write_adapter(tiny_model(), tmp_path / "a", 2, 0))}
    async with scripted_door(admin_key="key", lora_allow=(str(tmp_path),) * allowed) as door:
        assert (await door.http.post("/v1/load_lora_adapter", json=body)).status == 401
        reply = await door.http.post("/v1/load_lora_adapter", json=body, headers={"Authorization": "Bearer key"})
        assert reply.status == status  # this front door has no worker to read what it allows
        with pytest.raises(RequestError, match="needs the admin key"):
            await door.grpc.load_adapter("a", body["lora_path"])
