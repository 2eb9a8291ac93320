import logging

from kvrelay.shared.models.progress import download_progress
from tests.support.programs import wait_until


def test_a_log_shows_how_much_has_arrived(tmp_path, caplog, capsys, monkeypatch):
    def has_reported(size):
        return any(getattr(record, "fields", {}).get("so_far") == size for record in caplog.records)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    blobs = tmp_path / "models--acme--tiny" / "blobs"
    with caplog.at_level(logging.INFO, "kvrelay"), download_progress("acme/tiny", every_seconds=0.01):
        wait_until(lambda: has_reported("0 B"), "a report before the first byte")
        blobs.mkdir(parents=True)
        (blobs / "abc.incomplete").write_bytes(bytes(2048))
        wait_until(lambda: has_reported("2 KiB"), "a report of the file")
