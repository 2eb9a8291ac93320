"""What a request asked for and was served without. The client is told in a header, and the operator by a counter."""

from enum import StrEnum
from urllib.parse import quote

HEADER = "x-kvrelay-ignored"  # It is the key of gRPC's initial metadata too.

MAX_NAMES = 32  # This is for each reason.
_MAX_NAME_CHARS = 100
_MAX_HEADER_CHARS = 2048  # Proxies commonly allow 4 KiB for all of a response's headers.
_MORE = "..."


class Reason(StrEnum):
    """Why something was ignored. These are the counter's labels, in the order in which the header lists them."""

    UNENFORCED = "unenforced"  # A schema's keyword, named like `response_format:uniqueItems`.
    HOSTED_TOOL = "hosted_tool"  # A tool that the server would have to run, named like `tools:web_search`.
    MEDIA = "media"  # An image or a file in a tool's result, named like `tool_result:image`.
    CLAMPED = "clamped"  # A limit that was lowered to fit the context.
    UNKNOWN = "unknown"  # A field that kvrelay does not know, named by its path.
    HINT = "hint"  # A known field that cannot change the answer.


class Ignored:
    """One request's list. Any stage before the first token may add to it, from one thread at a time."""

    def __init__(self) -> None:
        self._names: dict[Reason, dict[str, None]] = {}  # The inner dicts are ordered sets.
        self._has_more = False

    def add(self, reason: Reason, name: str) -> None:
        """`name` may be any text of the client's. Repeats are dropped."""
        names, name = self._names.setdefault(reason, {}), name[:_MAX_NAME_CHARS]
        if len(names) < MAX_NAMES:
            names[name] = None
        elif name not in names:
            self._has_more = True

    def reasons(self) -> list[Reason]:
        return [reason for reason in Reason if reason in self._names]

    def names(self) -> list[str]:
        return [name for reason in self.reasons() for name in list(self._names[reason])]

    def header(self) -> str:
        """The names, percent-encoded and separated by commas. A list that is cut short ends in `...`."""
        items, room = [], _MAX_HEADER_CHARS - len(_MORE)
        for name in self.names():
            item = quote(name, safe="[]:$/", errors="replace")
            room -= len(item) + len(", ")
            if room < 0:
                break
            items.append(item)
        return ", ".join([*items, _MORE] if self._has_more or room < 0 else items)
