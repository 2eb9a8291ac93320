"""The routes of OpenAI's Responses API."""

import contextlib
import functools
from collections.abc import Iterator
from http import HTTPMethod

from aiohttp import web

from kvrelay.services.tokenizer.api.http.event_stream import errors_as_events, named_event
from kvrelay.services.tokenizer.api.http.json_io import (
    body_size,
    caller_of,
    convert,
    error_body,
    ignored_of,
    json_response,
    read_body,
    read_query,
)
from kvrelay.services.tokenizer.api.http.keep_alive import KeptAliveStream
from kvrelay.services.tokenizer.api.http.openapi import Route
from kvrelay.services.tokenizer.api.responses.background import Background
from kvrelay.services.tokenizer.api.responses.bodies import (
    InputItemsQuery,
    InputTokensBody,
    ResponseBody,
    RetrieveQuery,
)
from kvrelay.services.tokenizer.api.responses.builder import BYTES_PER_SIZE, ResponseBuilder
from kvrelay.services.tokenizer.api.responses.history import History, HistoryReader, listed_items
from kvrelay.services.tokenizer.api.responses.snapshot import Snapshot
from kvrelay.services.tokenizer.api.responses.stored import Handle, StoredResponses
from kvrelay.services.tokenizer.api.responses.tools import Toolbox
from kvrelay.services.tokenizer.api.responses.truncation import truncated
from kvrelay.services.tokenizer.auth import Access, Audience
from kvrelay.services.tokenizer.ignored import Reason
from kvrelay.services.tokenizer.job import Job
from kvrelay.services.tokenizer.requests.pipeline import Pipeline
from kvrelay.services.tokenizer.requests.prompts import tokenize
from kvrelay.services.tokenizer.requests.run import Run
from kvrelay.services.tokenizer.steps import run_step, run_steps
from kvrelay.shared.errors import RequestError, invalid

_RESPONSE_PATH = "/v1/responses/{response_id}"
# The pipeline's errors name fields as chat completions do.
_PARAMS = {"messages": "input", "max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}


class ResponsesApi:
    """Serves /v1/responses. Its methods run on the event loop, and hand whatever grows with a request to steps.py."""

    def __init__(self, pipeline: Pipeline, access: Access, stored: StoredResponses) -> None:
        self._pipeline = pipeline
        self._access = access
        self._stored = stored
        self._background = Background(pipeline, stored)

    def routes(self) -> list[Route]:
        return [
            Route("/v1/responses", Audience.TENANT, self.create, ResponseBody),
            Route("/v1/responses/input_tokens", Audience.TENANT, self.input_tokens, InputTokensBody),
            Route(_RESPONSE_PATH, Audience.TENANT, self.retrieve, query=RetrieveQuery),
            Route(_RESPONSE_PATH, Audience.TENANT, self.delete, method=HTTPMethod.DELETE),
            Route(f"{_RESPONSE_PATH}/cancel", Audience.TENANT, self.cancel, method=HTTPMethod.POST),
            Route(f"{_RESPONSE_PATH}/input_items", Audience.TENANT, self.input_items, query=InputItemsQuery),
        ]

    async def close(self, _: web.Application) -> None:
        await self._background.close()
        self._stored.close()

    async def create(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, ResponseBody)
        if body.background:
            return await self._create_in_background(request, body)
        if body.stream:
            return await self._stream(request, body)
        async with self._pipeline.admit(caller_of(request, self._access)) as run:
            builder, previous = await self._start(request, body, run)
            while run.num_open:
                await builder.read()
            await self._stored.keep_if_possible(builder, previous)
        return await _snapshot_response(await run_step(builder.size, builder.snapshot))

    async def input_tokens(self, request: web.Request) -> web.Response:
        body = await read_body(request, InputTokensBody)
        with _own_field_names():
            job, _, _ = await self._job(request, body)
            token_ids = await tokenize(self._pipeline.model, job, caller_of(request, self._access).tenant)
        return json_response({"object": "response.input_tokens", "input_tokens": len(token_ids)})

    async def retrieve(self, request: web.Request) -> web.StreamResponse:
        """Gives a stored response, or follows its events."""
        query = read_query(request, RetrieveQuery)
        found = await self._stored.find(*self._tenant_and_id(request), with_fields=not query.stream)
        if not query.stream:
            return await _snapshot_response(found.snapshot)
        if not found.num_events:
            raise invalid("only a response that was created with background and stream can be streamed", "stream")
        return await self._follow(request, found.handle, query.starting_after + 1)

    async def delete(self, request: web.Request) -> web.Response:
        """Deletes a stored response, and stops it if it is running."""
        tenant, response_id = self._tenant_and_id(request)
        await self._stored.delete(tenant, response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    async def cancel(self, request: web.Request) -> web.Response:
        """Stops a background response. One that has ended stays as it is."""
        found = await self._stored.find(*self._tenant_and_id(request))
        if not found.is_background:
            raise invalid("only a response that was created with background can be cancelled")
        await found.handle.cancel()
        return await _snapshot_response((await found.handle.read(with_fields=True)).snapshot)

    async def input_items(self, request: web.Request) -> web.Response:
        """Lists the items that a stored response was given, with those of the responses before it."""
        query = read_query(request, InputItemsQuery)
        tenant, response_id = self._tenant_and_id(request)
        found = await self._stored.find(tenant, response_id, with_input=True)
        items = await run_steps(listed_items(response_id, found.input))
        if query.order == "desc":
            items.reverse()
        ids = [item["id"] for item in items]
        if query.after and query.after not in ids:
            raise invalid("after is not the id of one of this response's input items", "after")
        start = ids.index(query.after) + 1 if query.after else 0
        page = items[start : start + query.limit]
        content = {
            "object": "list",
            "data": page,
            "first_id": page[0]["id"] if page else None,
            "last_id": page[-1]["id"] if page else None,
            "has_more": start + query.limit < len(items),
        }
        return await run_step(found.num_bytes // BYTES_PER_SIZE, lambda: json_response(content))

    def _tenant_and_id(self, request: web.Request) -> tuple[str, str]:
        return caller_of(request, self._access).tenant, request.match_info["response_id"]

    async def _job(self, request: web.Request, body: InputTokensBody) -> tuple[Job, Toolbox, History]:
        caller = caller_of(request, self._access)
        items = await convert(request, lambda: body.items(caller.ignored, self._pipeline.model.images.is_on))
        history = await HistoryReader(self._stored, caller.tenant).read(body.previous_response_id, items)
        size = body_size(request) + history.size
        toolbox = await run_step(size, lambda: body.toolbox(history.items, caller.ignored))
        job = await run_step(size, lambda: body.to_job(history.items, toolbox))
        if body.truncation == "auto":
            job = await truncated(self._pipeline.model, job, self._pipeline.max_len, caller.tenant)
        return job, toolbox, history

    async def _start(self, request: web.Request, body: ResponseBody, run: Run) -> tuple[ResponseBuilder, Handle | None]:
        """Returns the builder, and the previous response."""
        run.reserve(1)  # A small request can name megabytes of stored items.
        if body.store and not self._stored.is_on:
            ignored_of(request).add(Reason.HINT, "store")
        with _own_field_names():
            job, toolbox, history = await self._job(request, body)
            await run.start([job], streamed=body.stream)
        kept = history.items if self._stored.is_on and body.store is not False else None
        size = body_size(request) + history.size
        builder = await run_step(size, lambda: ResponseBuilder(run, self._pipeline.model, body, toolbox, kept))
        return builder, history.previous

    async def _stream(self, request: web.Request, body: ResponseBody) -> web.StreamResponse:
        stream = KeptAliveStream(request)

        async def read() -> bytes:
            await builder.read()
            return b"".join(builder.take_events())

        async def ping() -> bytes:
            await run_step(builder.size, builder.add_idle_event)
            return b"".join(builder.take_events())

        def failure(error: RequestError) -> bytes:
            builder.fail(error)
            builder.is_stored = False
            return b"".join(builder.take_events()) + builder.snapshot().to_event(builder.num_events)

        caller = caller_of(request, self._access)
        async with errors_as_events(request, stream.response, failure), self._pipeline.admit(caller) as run:
            builder, previous = await self._start(request, body, run)
            await stream.relay(run, read, ping)
            # The next turn may go to any front door as soon as the last event is out.
            await self._stored.keep_if_possible(builder, previous)
            last = await run_step(builder.size, lambda: builder.snapshot().to_event(builder.num_events))
            await stream.response.write_eof(last)
        return stream.response

    async def _create_in_background(self, request: web.Request, body: ResponseBody) -> web.StreamResponse:
        self._stored.require("background")
        if body.store is False:
            raise invalid("a background response must be stored, so store cannot be false", "store")
        start = functools.partial(self._start, request, body)
        handle, queued = await self._background.start(caller_of(request, self._access), start)
        if body.stream:
            return await self._follow(request, handle, 0)
        return await _snapshot_response(queued)

    async def _follow(self, request: web.Request, handle: Handle, first_event: int) -> web.StreamResponse:
        """An error here is the connection's and not the response's, so the client may follow it again."""
        stream = KeptAliveStream(request)
        events = self._background.follow(handle, first_event)
        async with errors_as_events(request, stream.response, _error_event), contextlib.aclosing(events):
            await stream.response.prepare(request)
            async for data in events:
                await stream.send(data, _comment)
            await stream.response.write_eof()
        return stream.response


async def _snapshot_response(snapshot: Snapshot) -> web.Response:
    data = await run_step((len(snapshot.settings) + len(snapshot.outcome)) // BYTES_PER_SIZE, snapshot.to_json)
    return web.Response(body=data, content_type="application/json")


async def _comment() -> bytes:
    """A follower's ping is no event, since only the front door that runs a response may number those."""
    return b": ping\n\n"


def _error_event(error: RequestError) -> bytes:
    """OpenAI's clients raise an event that has `error`. It has no number, since it is none of the response's."""
    content = error_body(error)
    return named_event(content["error"] | content | {"type": "error"})


@contextlib.contextmanager
def _own_field_names() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        error.param = _PARAMS.get(error.param or "", error.param)
        raise
