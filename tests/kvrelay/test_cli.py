import pytest

import kvrelay
from kvrelay.cli import COMMANDS, main


def test_the_version_and_the_commands_are_shown(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"kvrelay {kvrelay.__version__}\n"
    assert main([]) == 2
    usage = capsys.readouterr().err
    assert [name for name in COMMANDS if name not in usage] == []


def test_a_misspelt_variable_is_named_and_another_commands_is_not(monkeypatch, capsys):
    for name in ("KVRELAY_API_KEYS", "kvrelay_admin_key", "KVRELAY_PAGE_SIZE", "KVRELAY_TLS", "KVRELAY_SERVICE_HOST"):
        monkeypatch.setenv(name, "s3cret")
    assert main(["tokenizer", "--port", "0"]) == 2
    *warnings, _ = capsys.readouterr().err.splitlines()
    assert warnings == [
        "kvrelay tokenizer: ignoring the variable KVRELAY_API_KEYS; did you mean KVRELAY_API_KEY?",
        "kvrelay tokenizer: ignoring the variable kvrelay_admin_key; did you mean KVRELAY_ADMIN_KEY?",
    ]
