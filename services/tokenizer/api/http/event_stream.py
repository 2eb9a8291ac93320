"""A reply as server-sent events."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

import orjson
from aiohttp import web

from kvrelay.services.tokenizer.api.http import bodies
from kvrelay.services.tokenizer.api.http.fields import JsonObject
from kvrelay.services.tokenizer.api.http.json_io import error_body, internal_error
from kvrelay.services.tokenizer.api.http.long_json import LazyArray, encode_in_chunks
from kvrelay.services.tokenizer.api.http.replies import ChoiceWriter, timing_json, usage_json
from kvrelay.services.tokenizer.job import Delta
from kvrelay.services.tokenizer.requests.choice import Choice
from kvrelay.services.tokenizer.requests.run import Run
from kvrelay.services.tokenizer.steps import INLINE_SIZE
from kvrelay.shared.errors import RequestError

STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
DONE_EVENT = b"data: [DONE]\n\n"
_LAST_WORD_SECONDS = 1  # An error waits this long for a client that has stopped reading.


class EventStream:
    """Writes one request's deltas as server-sent events."""

    def __init__(
        self, request: web.Request, options: bodies.StreamOptions, writer: ChoiceWriter, envelope: JsonObject
    ) -> None:
        """`envelope` has the fields that every event repeats, such as `id` and `model`."""
        self.response = web.StreamResponse(headers=STREAM_HEADERS)
        self._request = request
        self._options = options
        self._writer = writer
        self._envelope = envelope
        self._is_mid_event = False

    async def send(self, run: Run) -> None:
        choice, delta = await run.next()  # Until now a worker may refuse the request, and that needs a status.
        self._envelope |= {"system_fingerprint": choice.generation.fingerprint}
        await self.response.prepare(self._request)
        while run.num_open:
            await self.response.write(await self._start_event(run, choice, delta, self._envelope))
            choice, delta = await run.next()
        last = self._envelope | {"timing": timing_json(run)}
        ending = await self._start_event(run, choice, delta, last)
        if self._options.include_usage:
            ending += data_event(last | {"choices": [], "usage": usage_json(run)})
        await self.response.write_eof(ending + DONE_EVENT)

    async def _start_event(self, run: Run, choice: Choice, delta: Delta, fields: JsonObject) -> bytes:
        """Returns what is left to write of the delta's event. That is all of a short one, and the end of a long one."""
        content = fields.copy()
        if delta.is_first:
            content |= self._writer.prompt_fields(choice, delta)
        if self._options.include_usage and self._options.continuous_usage_stats:
            content["usage"] = usage_json(run)
        elif self._options.include_usage:
            content["usage"] = None
        if (size := self._writer.size(choice, delta)) <= INLINE_SIZE:  # So small a choice has no lazy array.
            content["choices"] = [self._writer.choice(choice, delta)]
            return data_event(content)
        # `map` is lazy, so the choice is made off the event loop, as it is encoded.
        content["choices"] = LazyArray(map(self._writer.choice, [choice], [delta]), batch=1)
        self._is_mid_event = True
        await self.response.write(b"data: ")
        async for chunk in encode_in_chunks(content, size):
            await self.response.write(chunk)
        self._is_mid_event = False
        return b"\n\n"

    def error_event(self, error: RequestError) -> bytes | None:
        """The event that OpenAI's clients raise as an error, or None while another event is half written."""
        return None if self._is_mid_event else data_event(error_body(error)) + DONE_EVENT


@contextlib.asynccontextmanager
async def errors_as_events(
    request: web.Request, response: web.StreamResponse, as_event: Callable[[RequestError], bytes | None]
) -> AsyncIterator[None]:
    """Once the response's status has gone out, an error in the block becomes its last event.

    The connection is broken instead if the client has stopped reading, or `as_event` gives None.
    """
    try:
        yield
    except Exception as error:
        if not response.prepared:
            raise
        if isinstance(error, ConnectionError):
            return
        if event := as_event(error if isinstance(error, RequestError) else internal_error(request)):
            with contextlib.suppress(TimeoutError, ConnectionError):
                async with asyncio.timeout(_LAST_WORD_SECONDS):
                    await response.write_eof(event)
                    return
        if request.transport:
            request.transport.abort()


def named_event(content: JsonObject) -> bytes:
    """An event that is named after its `type`."""
    return b"event: " + content["type"].encode() + b"\n" + data_event(content)


def data_event(content: JsonObject) -> bytes:
    return b"data: " + orjson.dumps(content) + b"\n\n"
