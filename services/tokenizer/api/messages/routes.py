"""The routes of Anthropic's API."""

from aiohttp import web

from kvrelay.services.tokenizer.api.http.anthropic_clients import anthropic_error_body
from kvrelay.services.tokenizer.api.http.event_stream import errors_as_events, named_event
from kvrelay.services.tokenizer.api.http.json_io import (
    caller_of,
    convert,
    ignored_of,
    json_response,
    read_body,
    request_id,
    status_of,
)
from kvrelay.services.tokenizer.api.http.keep_alive import KeptAliveStream
from kvrelay.services.tokenizer.api.http.openapi import Route
from kvrelay.services.tokenizer.api.messages.bodies import CountTokensBody, MessagesBody
from kvrelay.services.tokenizer.api.messages.replies import MessageEvents, whole_message
from kvrelay.services.tokenizer.auth import Access, Audience
from kvrelay.services.tokenizer.job import Job
from kvrelay.services.tokenizer.requests.pipeline import Pipeline
from kvrelay.services.tokenizer.requests.prompts import tokenize
from kvrelay.services.tokenizer.steps import run_step
from kvrelay.shared.errors import RequestError


class MessagesApi:
    """Serves /v1/messages. Its methods run on the event loop, and hand whatever grows with a request to steps.py."""

    def __init__(self, pipeline: Pipeline, access: Access) -> None:
        self._pipeline = pipeline
        self._access = access

    def routes(self) -> list[Route]:
        return [
            Route("/v1/messages", Audience.TENANT, self.messages, MessagesBody),
            Route("/v1/messages/count_tokens", Audience.TENANT, self.count_tokens, CountTokensBody),
        ]

    async def messages(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, MessagesBody)
        model = body.model or self._pipeline.model.name
        if body.stream:
            return await self._stream(request, body, model)
        async with self._pipeline.admit(caller_of(request, self._access)) as run:
            await run.start([await self._job(request, body)], streamed=False)
            ((choice, answer),) = [pair async for answers in run.answers() for pair in answers]
        return await run_step(answer.size, lambda: json_response(whole_message(run, model, choice, answer)))

    async def count_tokens(self, request: web.Request) -> web.Response:
        body = await read_body(request, CountTokensBody)
        tenant = caller_of(request, self._access).tenant
        token_ids = await tokenize(self._pipeline.model, await self._job(request, body), tenant)
        return json_response({"input_tokens": len(token_ids)})

    async def _stream(self, request: web.Request, body: MessagesBody, model: str) -> web.StreamResponse:
        caller = caller_of(request, self._access)
        stream = KeptAliveStream(request)
        async with errors_as_events(request, stream.response, _error_event), self._pipeline.admit(caller) as run:
            await run.start([await self._job(request, body)], streamed=True)
            events = MessageEvents(run, model)

            async def read() -> bytes:
                return b"".join(map(named_event, events.of(*await run.next())))

            await stream.relay(run, read, _ping)
            await stream.response.write_eof()
        return stream.response

    async def _job(self, request: web.Request, body: CountTokensBody) -> Job:
        ignored, takes_images = ignored_of(request), self._pipeline.model.images.is_on
        return await convert(request, lambda: body.to_job(ignored, takes_images))


async def _ping() -> bytes:
    """A ping may come before message_start, which has to wait for the count of cached tokens."""
    return named_event({"type": "ping"})


def _error_event(error: RequestError) -> bytes:
    return named_event(anthropic_error_body(error, status_of(error), request_id.get()))
