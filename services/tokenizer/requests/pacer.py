"""Keeps a busy front door from falling behind its workers.

A worker's message wakes all its streams, and each writes to its client. If that round takes longer than the worker's
step, unread messages pile up without limit. So a long round is followed by a pause as long, in which the loop only
reads. Tokens that arrive meanwhile are merged, and the next round carries several to a message at no more cost.
"""

import asyncio
from time import monotonic

_FREE_SECONDS = 0.002  # A round as short as this needs no pause.
_MAX_PAUSE_SECONDS = 0.03


class Pacer:
    """One for all the streams of a front door. Only the event loop may use it."""

    def __init__(self) -> None:
        self.resumed = asyncio.Event()
        self.resumed.set()
        self._in_round = False

    def may_write(self) -> bool:
        """If not, wait for `resumed` and ask again."""
        if not self._in_round and self.resumed.is_set():
            self._in_round = True
            # The round ends after the streams that are already awake have run.
            asyncio.get_running_loop().call_soon(self._end_round, monotonic())
        return self._in_round

    def _end_round(self, began: float) -> None:
        self._in_round = False
        if (seconds := monotonic() - began) > _FREE_SECONDS:
            self.resumed.clear()
            asyncio.get_running_loop().call_later(min(seconds, _MAX_PAUSE_SECONDS), self.resumed.set)
