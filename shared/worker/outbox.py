"""How outputs get from the step loop to the RPC that waits for them."""

import asyncio
from collections import deque

from kvrelay.shared.request import Output


class Outbox:
    """A queue of (handle, output) pairs. Any thread may put some; the event loop that made the queue takes them."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._batches: deque[list[tuple[int, Output]]] = deque()
        self._has_outputs = asyncio.Event()

    def __call__(self, outputs: list[tuple[int, Output]]) -> None:
        """The engine's sink."""
        self._loop.call_soon_threadsafe(self.put, outputs)

    def put(self, outputs: list[tuple[int, Output]]) -> None:
        """Like calling the outbox, but at once, and only on its event loop."""
        self._batches.append(outputs)
        self._has_outputs.set()

    async def take(self, enough: int = 1024) -> list[tuple[int, Output]]:
        """The oldest pairs, once there is one. It takes no further batch after it has `enough` of them."""
        await self._has_outputs.wait()
        outputs: list[tuple[int, Output]] = []
        while self._batches and len(outputs) < enough:
            outputs += self._batches.popleft()
        if not self._batches:
            self._has_outputs.clear()
        return outputs
