"""Streams that are never silent for long.

A request may queue and prefill for minutes, or wait as long for a worker to replace a dead one. Proxies commonly give
up after a minute of silence, and agents after five. They then send the request again, to the back of the queue.
"""

from collections.abc import Awaitable, Callable
from time import monotonic

from aiohttp import web

from kvrelay.services.tokenizer.api.http.event_stream import STREAM_HEADERS
from kvrelay.services.tokenizer.requests.run import Run

# The first ping sends the status too, and clients retry a 429 or a 503 more readily than an error event.
SILENCE_SECONDS = 30.0

Events = Callable[[], Awaitable[bytes]]


class KeptAliveStream:
    """Owns one response of server-sent events. Its status goes out with its first event or ping."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=STREAM_HEADERS)
        self._request = request
        self._ping_at = monotonic() + SILENCE_SECONDS

    async def relay(self, run: Run, read: Events, ping: Events) -> None:
        """Sends all of a run that has one choice. `read` takes its next delta, which may make no event."""
        while run.num_open:
            has_output = await run.has_output_within(self._ping_at - monotonic())
            await self.send(await read() if has_output else b"", ping)

    async def send(self, events: bytes, ping: Events) -> None:
        """Sends the events. If there are none, it sends a ping when one is due."""
        if not events and monotonic() >= self._ping_at:
            events = await ping()
        if events:
            await self.response.prepare(self._request)
            await self.response.write(events)
            self._ping_at = monotonic() + SILENCE_SECONDS
