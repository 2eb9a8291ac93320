"""How outputs get from the step loop to the RPC that waits for them."""

import asyncio

from kvrelay.shared.request import Output


class Outbox:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._outputs: list[tuple[int, Output]] = []
        self._arrived = asyncio.Event()

    def __call__(self, outputs: list[tuple[int, Output]]) -> None:
        """The engine's sink. Any thread may call it."""
        self._loop.call_soon_threadsafe(self._put, outputs)

    async def take(self) -> list[tuple[int, Output]]:
        """All the (handle, output) pairs since the last call, once there is one."""
        await self._arrived.wait()
        self._arrived.clear()
        outputs, self._outputs = self._outputs, []
        return outputs

    def _put(self, outputs: list[tuple[int, Output]]) -> None:
        self._outputs += outputs
        self._arrived.set()
