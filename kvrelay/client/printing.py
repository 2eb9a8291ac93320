"""Streams an answer to the terminal."""

import re
import sys
from collections.abc import Iterable

from kvrelay.client.records import Completion

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_stream(deltas: Iterable[Completion]) -> str:
    """Returns the answer. Thinking goes to standard error, so that a pipe gets the answer alone."""
    answer, thinking = "", False
    for delta in deltas:
        if delta.reasoning_content:
            thinking = True
            print(harmless(delta.reasoning_content), end="", file=sys.stderr, flush=True)
        if thinking and (delta.text or delta.finish_reason):
            thinking = False
            print("\n", file=sys.stderr)
        print(harmless(delta.text) if sys.stdout.isatty() else delta.text, end="", flush=True)
        answer += delta.text
    print()
    return answer


def harmless(text: str) -> str:
    """Removes control characters. A model can write escape sequences, which a terminal would obey."""
    return _CONTROLS.sub("", text)
