"""Key files that change while the front door runs."""

import argparse
import logging
import os

import pytest

from kvrelay import AsyncClient, RequestError
from kvrelay.launcher.plan import invocation
from kvrelay.services.tokenizer import keys
from kvrelay.services.tokenizer.auth import Access
from kvrelay.services.tokenizer.settings import TokenizerSettings
from kvrelay.shared.settings import add_flags, read_settings
from tests.support.fake_workers import until
from tests.support.scripted_door import scripted_door


def settings_of(*flags, environ=None):
    parser = argparse.ArgumentParser()
    add_flags(parser, TokenizerSettings)
    return read_settings(TokenizerSettings, parser.parse_args(flags), environ or {})


@pytest.fixture
def path(tmp_path):
    (tmp_path / "keys").write_text("ann=old-key\n")
    return tmp_path / "keys"


def holder(access, key):
    try:
        return access.tenant(f"Bearer {key}")
    except RequestError:
        return None


async def poll_twice(access):
    await access.key_ring.poll()
    await access.key_ring.poll()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_changed_file_replaces_its_keys_and_leaves_the_others(path, encoding):
    access = Access(settings_of("--tenant-key-file", str(path), "--api-key", "plain"))
    path.write_bytes("# Rotated\r\nann=new-key \r\n\r\nbob=b\r\n".encode(encoding))
    await poll_twice(access)
    assert [holder(access, key) for key in ("old-key", "new-key", "b", "plain")] == [None, "ann", "bob", ""]


async def test_a_file_that_is_read_half_written_gives_no_key(path):
    access = Access(settings_of("--tenant-key-file", str(path)))
    for text in ("ann=n", "ann=new-key"):
        path.write_text(text)
        await access.key_ring.poll()
        assert (holder(access, "n"), holder(access, "old-key")) == (None, "ann")
    await access.key_ring.poll()
    assert holder(access, "new-key") == "ann"


@pytest.mark.parametrize("data", [None, b"", b"# none\n", b"hunter2", b"a=hunter2\nb=hunter2", b"a=hunter2\xe9"])
async def test_a_broken_file_keeps_the_old_keys_and_says_so_once(path, data, caplog):
    access = Access(settings_of("--tenant-key-file", str(path)))
    path.unlink() if data is None else path.write_bytes(data)
    with caplog.at_level(logging.WARNING, "kvrelay"):
        await poll_twice(access)
    assert [holder(access, key) for key in ("old-key", "hunter2", "")] == ["ann", None, None]
    (record,) = caplog.records
    assert "--tenant-key" in record.fields["reason"] and "hunter2" not in record.fields["reason"]
    path.write_text("ann=old-key")
    await poll_twice(access)
    assert not access.key_ring.problem


async def test_a_link_that_is_pointed_elsewhere_is_followed(path, tmp_path):
    (link := tmp_path / "link").symlink_to(path)
    access = Access(settings_of(environ={"KVRELAY_TENANT_KEY_FILE": str(link)}))
    (tmp_path / "other").write_text("ann=new-key")
    link.unlink()
    link.symlink_to(tmp_path / "other")
    await poll_twice(access)
    assert holder(access, "new-key") == "ann"


def test_only_a_file_that_gave_the_keys_and_can_be_read_again_is_followed(path):
    reading, writing = os.pipe()
    os.write(writing, b"piped")
    os.close(writing)
    environ = {"KVRELAY_TENANT_KEY_FILE": str(path), "KVRELAY_ADMIN_KEY": "root", "KVRELAY_ADMIN_KEY_FILE": str(path)}
    settings = settings_of("--api-key-file", f"/dev/fd/{reading}", environ=environ)
    os.close(reading)
    assert settings.secret_files == {"tenant_key": str(path)}
    _, passed = invocation("tokenizer", settings, {})
    assert (passed["KVRELAY_TENANT_KEY_FILE"], passed["KVRELAY_API_KEY"]) == (str(path), "piped")
    assert "KVRELAY_TENANT_KEY" not in passed


async def test_a_running_front_door_follows_its_file_and_keeps_its_streams(path, monkeypatch):
    monkeypatch.setattr(keys, "_POLL_SECONDS", 0.01)
    async with (
        scripted_door(tenant_key=("ann=old-key",), secret_files={"tenant_key": str(path)}) as door,
        AsyncClient(door.address, api_key="old-key") as old,
        AsyncClient(door.address, api_key="new-key") as new,
    ):
        door.fleet.say("Hello", hang=True)
        stream = old.stream("a", request_id="running")
        await anext(stream)
        path.write_text("nonsense")
        await until(lambda: door.registry.get_sample_value("kvrelay_key_files_broken"))
        assert await old.model_info()
        path.write_text("ann=new-key")
        await until(lambda: not door.registry.get_sample_value("kvrelay_key_files_broken"))
        with pytest.raises(RequestError, match="key is missing or wrong"):
            await old.model_info()
        assert await new.abort("running")
        await stream.aclose()
