"""The routes: bodies in, jobs through the pipeline, JSON or server-sent events out."""

import time

from aiohttp import web

from kvrelay import __version__
from kvrelay.services.tokenizer.api.http import bodies
from kvrelay.services.tokenizer.api.http.anthropic_clients import (
    anthropic_card,
    anthropic_page,
    is_from_anthropic_client,
)
from kvrelay.services.tokenizer.api.http.cors import allow_origins
from kvrelay.services.tokenizer.api.http.event_stream import EventStream, errors_as_events
from kvrelay.services.tokenizer.api.http.fields import JsonObject
from kvrelay.services.tokenizer.api.http.json_io import (
    STRICT_FIELDS,
    caller_of,
    convert,
    json_response,
    read_body,
    send_json,
)
from kvrelay.services.tokenizer.api.http.long_json import LazyArray
from kvrelay.services.tokenizer.api.http.middleware import add_headers, render_errors
from kvrelay.services.tokenizer.api.http.openapi import Route
from kvrelay.services.tokenizer.api.http.replies import (
    ChatWriter,
    ChoiceWriter,
    CompletionWriter,
    timing_json,
    usage_json,
)
from kvrelay.services.tokenizer.auth import Access, Audience
from kvrelay.services.tokenizer.job import Delta
from kvrelay.services.tokenizer.requests.choice import Choice
from kvrelay.services.tokenizer.requests.pipeline import Pipeline
from kvrelay.services.tokenizer.requests.prompts import detokenize, tokenize
from kvrelay.services.tokenizer.requests.run import Run
from kvrelay.services.tokenizer.settings import CompatibilitySettings

_NUMBERS_PER_SIZE = 4  # Writing this many numbers is a step of size 1.


def make_app(access: Access, settings: CompatibilitySettings) -> web.Application:
    app = web.Application(middlewares=[render_errors])
    app[STRICT_FIELDS] = settings.strict_fields
    if settings.cors_origin:
        allow_origins(app, settings.cors_origin)  # This goes ahead of the check of keys, which a preflight lacks.
    access.protect(app)
    app.on_response_prepare.append(add_headers)
    return app


class HttpApi:
    """The tenants' routes. They run on the event loop, and hand whatever grows with a request to steps.py."""

    def __init__(self, pipeline: Pipeline, access: Access) -> None:
        self._pipeline = pipeline
        self._model = pipeline.model
        self._access = access
        self._created = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("/", Audience.TENANT, self.index),
            Route("/version", Audience.TENANT, self.version),
            Route("/v1/completions", Audience.TENANT, self.completions, bodies.CompletionBody),
            Route("/v1/chat/completions", Audience.TENANT, self.chat_completions, bodies.ChatBody),
            Route("/v1/cache/lookup", Audience.TENANT, self.look_up_cache, bodies.LookupBody),
            Route("/v1/models", Audience.TENANT, self.models),
            Route("/v1/models/{model:.+}", Audience.TENANT, self.model),
            Route("/tokenize", Audience.TENANT, self.tokenize, bodies.TokenizeBody),
            Route("/detokenize", Audience.TENANT, self.detokenize, bodies.DetokenizeBody),
        ]

    async def index(self, request: web.Request) -> web.Response:
        """Says what is served here, and where to go next."""
        links = {"docs": "/docs", "models": "/v1/models", "health": "/health", "metrics": "/metrics"}
        return json_response({"name": "kvrelay", "version": __version__, "model": self._model.name, "links": links})

    async def version(self, request: web.Request) -> web.Response:
        """Gives kvrelay's version."""
        return json_response({"version": __version__})

    async def completions(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, bodies.CompletionBody)
        return await self._generate(request, body, CompletionWriter(body, self._model.vocabulary))

    async def chat_completions(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, bodies.ChatBody)
        return await self._generate(request, body, ChatWriter(body, self._model.vocabulary))

    async def look_up_cache(self, request: web.Request) -> web.Response:
        body = await read_body(request, bodies.LookupBody)
        async with self._pipeline.admit(caller_of(request, self._access)) as run:
            sources = await run.look_up(await convert(request, body.to_job))
        counts = {"prompt_tokens": sources.cached + sources.computed, "cached_tokens": sources.cached}
        return json_response(counts | {"sources": sources})

    async def models(self, request: web.Request) -> web.Response:
        """Lists the served models, with their adapters and aliases."""
        aliases = (alias for alias in self._model.aliases if "*" not in alias)
        names = dict.fromkeys([*self._model.names(), *aliases, *self._model.extras])
        listing = {"object": "list", "data": [self._card(request, name) for name in names]}
        if is_from_anthropic_client(request):
            listing |= anthropic_page(list(names))
        return json_response(listing)

    async def model(self, request: web.Request) -> web.Response:
        """Describes a served model or one adapter."""
        name = request.match_info["model"]
        self._pipeline.named(name).model.resolve(name)
        return json_response(self._card(request, name))

    async def tokenize(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, bodies.TokenizeBody)
        tenant = caller_of(request, self._access).tenant
        deployment = self._pipeline.named(body.model)
        tokens = await tokenize(deployment.model, await convert(request, body.to_job), tenant)
        content = {"count": len(tokens), "max_model_len": deployment.max_len, "tokens": tokens}
        return await send_json(request, content, len(tokens) // _NUMBERS_PER_SIZE)

    async def detokenize(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, bodies.DetokenizeBody)
        text = await detokenize(self._pipeline.named(body.model).model, body.model, body.tokens, "tokens")
        return await send_json(request, {"prompt": text}, len(body.tokens) // _NUMBERS_PER_SIZE)

    def _card(self, request: web.Request, name: str) -> JsonObject:
        deployment = self._pipeline.named(name)
        model, max_len = deployment.model, deployment.max_len
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "kvrelay"}
        if is_from_anthropic_client(request):
            card |= anthropic_card(name, self._created, max_len)
        parent = {} if name == model.name else {"parent": model.name}
        return card | parent | {"max_model_len": max_len, "task": model.task_name}

    async def _generate(
        self, request: web.Request, body: bodies.CompletionBody | bodies.ChatBody, writer: ChoiceWriter
    ) -> web.StreamResponse:
        caller = caller_of(request, self._access)
        envelope = {
            "id": writer.id_prefix + caller.request_id,
            "object": writer.chunk_object if body.stream else writer.whole_object,
            "created": int(time.time()),
            "model": body.model or self._model.name,
        }
        if not body.stream:
            async with self._pipeline.admit(caller) as run:
                await run.start(await convert(request, body.jobs), streamed=False)
                answers = [pair async for answer in run.answers() for pair in answer]
            return await _send_whole(request, run, answers, writer, envelope)
        stream = EventStream(request, body.stream_options, writer, envelope)
        async with errors_as_events(request, stream.response, stream.error_event), self._pipeline.admit(caller) as run:
            await run.start(await convert(request, body.jobs), streamed=True)
            await stream.send(run)
        return stream.response


async def _send_whole(
    request: web.Request, run: Run, answers: list[tuple[Choice, Delta]], writer: ChoiceWriter, envelope: JsonObject
) -> web.StreamResponse:
    answers.sort(key=lambda answer: (answer[0].place, answer[0].index))
    first_choice, first_delta = answers[0]
    choices = LazyArray((writer.choice(choice, delta) for choice, delta in answers), batch=1)
    content = envelope | {"system_fingerprint": first_choice.generation.fingerprint}
    content |= writer.prompt_fields(first_choice, first_delta)
    content |= {"choices": choices, "usage": usage_json(run), "timing": timing_json(run)}
    return await send_json(request, content, sum(writer.size(choice, delta) for choice, delta in answers))
