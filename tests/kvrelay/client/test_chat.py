import io
import sys

import pytest

from kvrelay.cli import main
from tests.support.canned_server import CannedServer


@pytest.mark.parametrize(("at_terminal", "turns"), [(True, 1), (False, 2)])
def test_commands_are_listed_and_at_a_terminal_a_mistyped_one_is_not_sent(monkeypatch, capsys, at_terminal, turns):
    monkeypatch.setattr(sys, "stdin", keyboard := io.StringIO("/help\n/claer\n/etc/hosts is what?\n"))
    keyboard.isatty = lambda: at_terminal
    with CannedServer().running() as server:
        assert main(["chat", "--address", server.address]) == 0
    output, errors = capsys.readouterr()
    assert "/clear " in output and len(server.seen) == turns
    assert ("did you mean /clear?" in errors) == at_terminal
