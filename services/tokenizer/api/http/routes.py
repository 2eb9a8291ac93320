"""The routes: bodies in, jobs through the pipeline, JSON or server-sent events out."""

import asyncio
import base64
import time

import orjson
from aiohttp import web

from kvrelay.services.tokenizer.api.http import bodies
from kvrelay.services.tokenizer.api.http.json_io import (
    add_request_id,
    error_body,
    internal_error,
    json_response,
    read_body,
    render_errors,
    request_id,
)
from kvrelay.services.tokenizer.api.http.openapi import Route
from kvrelay.services.tokenizer.api.http.replies import ChatReply, CompletionReply, Json, timing_json, usage_json
from kvrelay.services.tokenizer.auth import Access
from kvrelay.services.tokenizer.job import Caller
from kvrelay.services.tokenizer.limits import MAX_BODY_BYTES
from kvrelay.services.tokenizer.requests.pipeline import Pipeline, Run
from kvrelay.services.tokenizer.requests.prompts import detokenize, tokenize
from kvrelay.shared.errors import RequestError

GenerationBody = bodies.CompletionBody | bodies.ChatBody
Reply = CompletionReply | ChatReply

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_DONE = b"data: [DONE]\n\n"
_LAST_WORD_SECONDS = 1  # how long an error waits for a client that has stopped reading


def make_app(access: Access) -> web.Application:
    app = web.Application(middlewares=[render_errors, access.middleware], client_max_size=MAX_BODY_BYTES + 1)
    app.on_response_prepare.append(add_request_id)
    return app


class HttpApi:
    def __init__(self, pipeline: Pipeline, access: Access) -> None:
        self._pipeline = pipeline
        self._model = pipeline.model
        self._access = access
        self._created = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("/v1/completions", self.completions, bodies.CompletionBody),
            Route("/v1/chat/completions", self.chat_completions, bodies.ChatBody),
            Route("/v1/embeddings", self.embeddings, bodies.EmbeddingBody),
            Route("/v1/models", self.models),
            Route("/v1/models/{model:.+}", self.model),
            Route("/tokenize", self.tokenize, bodies.TokenizeBody),
            Route("/detokenize", self.detokenize, bodies.DetokenizeBody),
        ]

    async def completions(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, bodies.CompletionBody)
        return await self._generate(request, body, CompletionReply(body, self._model.vocabulary))

    async def chat_completions(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, bodies.ChatBody)
        return await self._generate(request, body, ChatReply(body, self._model.vocabulary))

    async def embeddings(self, request: web.Request) -> web.Response:
        body = await read_body(request, bodies.EmbeddingBody)
        async with self._pipeline.admit(self._caller(request)) as run:
            vectors, count = await run.embed(body.jobs(), body.dimensions)
        rows = [base64.b64encode(row).decode() for row in vectors] if body.encoding_format == "base64" else vectors
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        usage = {"prompt_tokens": count, "total_tokens": count}
        return json_response({"object": "list", "model": body.model or self._model.name, "data": data, "usage": usage})

    async def models(self, request: web.Request) -> web.Response:
        """Lists the served model and its adapters."""
        return json_response({"object": "list", "data": [self._card(name) for name in self._model.names()]})

    async def model(self, request: web.Request) -> web.Response:
        """Describes the served model or one adapter."""
        self._model.resolve(name := request.match_info["model"])
        return json_response(self._card(name))

    async def tokenize(self, request: web.Request) -> web.Response:
        tokens = await tokenize(self._model, (await read_body(request, bodies.TokenizeBody)).to_job())
        return json_response({"count": len(tokens), "max_model_len": self._pipeline.max_len, "tokens": tokens})

    async def detokenize(self, request: web.Request) -> web.Response:
        body = await read_body(request, bodies.DetokenizeBody)
        return json_response({"prompt": await detokenize(self._model, body.model, body.tokens, "tokens")})

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "kvrelay"}
        parent = {} if name == self._model.name else {"parent": self._model.name}
        return card | parent | {"max_model_len": self._pipeline.max_len}

    def _caller(self, request: web.Request) -> Caller:
        tenant = self._access.tenant(request.headers.get("Authorization"))
        return Caller(tenant, request_id.get(), request.headers.get("traceparent", ""))

    async def _generate(self, request: web.Request, body: GenerationBody, reply: Reply) -> web.StreamResponse:
        caller = self._caller(request)
        head = {
            "id": reply.id_prefix + caller.request_id,
            "object": reply.chunk_object if body.stream else reply.whole_object,
            "created": int(time.time()),
            "model": body.model or self._model.name,
        }
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        try:
            async with self._pipeline.admit(caller) as run:
                await run.start(body.jobs())
                if not body.stream:
                    return await _whole(run, reply, head)
                await _stream(request, response, run, body.stream_options, reply, head)
        except Exception as error:
            if not response.prepared:
                raise
            if not isinstance(error, ConnectionError):
                await _fail(request, response, error if isinstance(error, RequestError) else internal_error(request))
        return response


async def _whole(run: Run, reply: Reply, head: Json) -> web.Response:
    answers = [pair async for answer in run.answers() for pair in answer]

    def build() -> Json:
        choices = sorted((reply.choice(*pair) for pair in answers), key=lambda choice: choice["index"])
        return head | {"choices": choices, "usage": usage_json(run), "timing": timing_json(run)}

    return json_response(await asyncio.to_thread(build) if reply.is_heavy else build())


async def _stream(
    request: web.Request, response: web.StreamResponse, run: Run, wanted: bodies.StreamOptions, reply: Reply, head: Json
) -> None:
    choice, delta = await run.next()  # until now a worker may refuse the request, and that needs a status
    await response.prepare(request)
    opening = b"data: " + orjson.dumps(head)[:-1] + b',"choices":['
    closing = b'],"usage":null}\n\n' if wanted.include_usage else b"]}\n\n"
    while True:
        long = delta.prompt_logprobs
        part = await asyncio.to_thread(reply.choice, choice, delta) if long else reply.choice(choice, delta)
        if not run.num_open:
            break
        if wanted.continuous_usage_stats:
            await response.write(_event(head | {"choices": [part], "usage": usage_json(run)}))
        else:
            await response.write(opening + orjson.dumps(part) + closing)
        choice, delta = await run.next()
    last = head | {"choices": [part], "timing": timing_json(run)}
    if wanted.include_usage or wanted.continuous_usage_stats:
        last["usage"] = usage_json(run) if wanted.continuous_usage_stats else None
    usage = _event(last | {"choices": [], "usage": usage_json(run)}) if wanted.include_usage else b""
    await response.write_eof(_event(last) + usage + _DONE)


async def _fail(request: web.Request, response: web.StreamResponse, error: RequestError) -> None:
    """The status has gone out, so the error becomes an event, which OpenAI's clients raise."""
    try:
        async with asyncio.timeout(_LAST_WORD_SECONDS):
            await response.write_eof(_event(error_body(error)) + _DONE)
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()


def _event(content: Json) -> bytes:
    return b"data: " + orjson.dumps(content) + b"\n\n"
