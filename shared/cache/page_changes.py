"""The keys that enter and leave one pool or arena, for front doors to pass on to outside routers."""

from collections.abc import Iterable

from kvrelay.shared.rpc.wire import cursor_from_wire, cursor_to_wire
from kvrelay.shared.runtime.journal import Journal
from kvrelay.v1 import common_pb2 as pb

# A reader that falls further behind than this gets a snapshot instead.
MAX_CHANGES = 1 << 16


class PageChanges:
    """Owns the journal of changes, which costs nothing until somebody has taken a snapshot.

    Only the thread that changes the pages may call `note` and `snapshot`. Any thread may call `since`.
    """

    def __init__(self) -> None:
        self._journal: Journal[tuple[bytes, bool]] = Journal(MAX_CHANGES)
        self._is_followed = False

    def note(self, key: bytes, *, is_stored: bool) -> None:
        if self._is_followed:
            self._journal.append((key, is_stored))

    def snapshot(self, keys: Iterable[bytes]) -> pb.PageChanges:
        """`keys` are those of all pages that there are now."""
        self._is_followed = True
        return pb.PageChanges(is_snapshot=True, stored=b"".join(keys), cursor=cursor_to_wire(self._journal.end))

    def since(self, cursor: pb.JournalCursor) -> pb.PageChanges | None:
        """Each key's last change. None if the journal does not reach back so far, and the reader needs a snapshot."""
        excerpt = self._journal.read(cursor_from_wire(cursor), MAX_CHANGES)
        if excerpt.follows_gap:
            return None
        latest = dict(excerpt.items)
        return pb.PageChanges(
            stored=b"".join(key for key, is_stored in latest.items() if is_stored),
            evicted=b"".join(key for key, is_stored in latest.items() if not is_stored),
            cursor=cursor_to_wire(excerpt.cursor),
        )
