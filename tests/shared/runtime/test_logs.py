import json
import logging

import pytest

from kvrelay.shared.runtime.logs import Logger, configure_logging

log = Logger("kvrelay.test")
AWKWARD = 'a b\n2030-01-01 error forged\x1b[31m"\u2028\ud800'


@pytest.fixture(autouse=True)
def restore_logging():
    handlers = logging.root.handlers[:]
    yield
    logging.root.handlers[:] = handlers
    logging.getLogger("kvrelay").setLevel(logging.NOTSET)
    logging.captureWarnings(False)


def test_plain_lines_cannot_be_forged(capsys):
    configure_logging("door", "info", "plain")
    log.debug("hidden")
    log.info("request done", request_id=AWKWARD, address="host:1", seconds=0.123456)
    logging.getLogger("library").warning("two\nlines")
    first, second = capsys.readouterr().err.splitlines()
    assert first.endswith(f"info    door: request done request_id={json.dumps(AWKWARD)} address=host:1 seconds=0.1235")
    assert second.endswith('"two\\nlines"')


def test_json_lines_carry_fields_and_tracebacks(capsys):
    configure_logging("door", "debug", "json")
    try:
        raise ValueError("boom")
    except ValueError:
        log.exception("step failed", request_id=AWKWARD, tokens=3, key=b"\x00")
    (line,) = capsys.readouterr().err.splitlines()
    record = json.loads(line)
    assert (record["level"], record["service"], record["event"]) == ("error", "door", "step failed")
    assert (record["request_id"], record["tokens"]) == (AWKWARD, 3)
    assert "ValueError: boom" in record["traceback"]
