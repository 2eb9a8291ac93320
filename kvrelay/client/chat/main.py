"""A conversation in the terminal."""

import contextlib
import sys
from collections.abc import Iterator

from kvrelay.client.chat.settings import ChatSettings
from kvrelay.client.printing import print_stream
from kvrelay.client.sync import Client
from kvrelay.shared.errors import RequestError


def main(settings: ChatSettings) -> int:
    interactive = settings.message is None and sys.stdin.isatty()
    with Client(**settings.connection()) as client:
        try:
            if interactive:
                name = settings.model or client.model_info().model
                print(f"Talking to {name}. /clear starts again; /exit or Ctrl-D leaves.")
            _converse(client, settings, interactive)
        except (RequestError, ValueError) as error:
            print(f"kvrelay chat: {error}", file=sys.stderr)
            return 1
    return 0


def _converse(client: Client, settings: ChatSettings, interactive: bool) -> None:
    history = settings.opening()
    for line in _lines(interactive) if settings.message is None else [settings.message]:
        if line == "/exit":
            return
        if line == "/clear":
            history = settings.opening()
            continue
        turns = [*history, {"role": "user", "content": line}]
        try:
            with contextlib.closing(client.stream(turns, **settings.options())) as deltas:
                history = [*turns, {"role": "assistant", "content": print_stream(deltas)}]
        except (RequestError, KeyboardInterrupt) as error:  # at a terminal, either costs this turn only
            if not interactive:
                raise
            print(f"\n[{str(error) or 'stopped'}]", file=sys.stderr)


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # importing it gives `input` editing and history
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if interactive else "").lstrip("\ufeff").strip():
                yield line
