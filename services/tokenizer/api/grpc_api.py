"""InferenceService: protobuf in, jobs through the pipeline, protobuf out."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

import grpc

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.auth import Access
from kvrelay.services.tokenizer.job import (
    Caller,
    Chat,
    Constraint,
    Delta,
    Finish,
    Job,
    Message,
    Options,
    Source,
    Tool,
    ToolCall,
)
from kvrelay.services.tokenizer.requests.choice import Choice
from kvrelay.services.tokenizer.requests.pipeline import Pipeline, checked_request_id
from kvrelay.services.tokenizer.requests.prompts import detokenize, in_batch, tokenize
from kvrelay.shared.errors import Code, RequestError, invalid
from kvrelay.shared.request import TokenLogprob
from kvrelay.shared.rpc.auth import abort
from kvrelay.shared.rpc.wire import sources_to_wire, timing_to_wire
from kvrelay.shared.runtime.logs import Logger
from kvrelay.v1 import common_pb2, inference_pb2_grpc
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.admin_pb2 import CachedPrompt

log = Logger(__name__)

Context: TypeAlias = grpc.aio.ServicerContext
Method = Callable[[Any, Any, Context], Awaitable[Any]]

_FINISH = {finish: getattr(common_pb2, f"FINISH_REASON_{finish.name}") for finish in Finish}


def with_status(method: Method) -> Method:
    @functools.wraps(method)
    async def serve(self: Any, request: Any, context: Context) -> Any:
        try:
            return await method(self, request, context)
        except RequestError as error:
            await abort(context, error)
        except ConnectionError:
            return None
        except Exception:
            log.exception("a call failed", method=method.__name__)
            await abort(context, RequestError(Code.INTERNAL, "internal error; see the front door's log"))

    return serve


class InferenceServicer(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, pipeline: Pipeline, access: Access) -> None:
        self._pipeline = pipeline
        self._model = pipeline.model
        self._access = access

    @with_status
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        caller = self._caller(request.request_id, context)
        async with self._pipeline.admit(caller) as run:
            await run.start([_job(request)])
            await _announce(caller, context)
            while run.num_open:
                choice, delta = await run.next()
                long = delta.prompt_logprobs
                reply = await asyncio.to_thread(self._reply, choice, delta) if long else self._reply(choice, delta)
                await _write(context, reply)

    @with_status
    async def Complete(self, request: pb.CompleteRequest, context: Context) -> pb.CompleteResponse:
        caller = self._caller(request.request.request_id, context)
        async with self._pipeline.admit(caller) as run:
            await run.start([_job(request.request)])
            await _announce(caller, context)
            (answer,) = [answer async for answer in run.answers()]
            return pb.CompleteResponse(choices=await self._replies(answer))

    @with_status
    async def CompleteBatch(self, request: pb.CompleteBatchRequest, context: Context) -> None:
        caller = self._caller(request.request_id, context)
        async with self._pipeline.admit(caller) as run:
            limits.check_batch(request.requests, "requests")
            jobs = []
            for place, item in enumerate(request.requests):
                try:
                    if item.request_id:
                        raise invalid("request_id must be empty; the batch has one of its own", "request_id")
                    jobs.append(_job(item))
                except RequestError as error:
                    raise in_batch(error, place, len(request.requests)) from None
            await run.start(jobs)
            await _announce(caller, context)
            async for answer in run.answers():
                choices = await self._replies(answer)
                await _write(context, pb.CompleteBatchResponse(index=answer[0][0].place, choices=choices))

    @with_status
    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        if not request.request_id:
            raise invalid("request_id is empty", "request_id")
        return pb.AbortResponse(aborted=self._pipeline.abort(self._caller(request.request_id, context)))

    @with_status
    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        caller = self._caller(request.request_id, context)
        async with self._pipeline.admit(caller) as run:
            limits.check_batch(request.inputs, "inputs")
            if any(item.text and item.token_ids for item in request.inputs):
                raise invalid("an input has both text and token_ids", "inputs")
            sources = [item.text or item.token_ids[:] for item in request.inputs]
            jobs = [Job(source, Options(), request.model, cache_salt=request.cache_salt) for source in sources]
            await _announce(caller, context)
            vectors, count = await run.embed(jobs, _optional(request, "dimensions"))
            rows = await asyncio.to_thread(lambda: [pb.Embedding(values=row.tolist()) for row in vectors])
            return pb.EmbedResponse(embeddings=rows, prompt_tokens=count)

    @with_status
    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        special = _optional(request, "add_special_tokens", True)
        job = Job(prompt_source(request, []), Options(), request.model, add_special_tokens=special)
        return pb.TokenizeResponse(token_ids=await tokenize(self._model, job))

    @with_status
    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        text = await detokenize(self._model, request.model, request.token_ids[:], "token_ids")
        return pb.DetokenizeResponse(text=text)

    @with_status
    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.GetModelInfoResponse:
        return pb.GetModelInfoResponse(
            model=self._model.name,
            max_model_len=self._pipeline.max_len,
            vocab_size=self._model.vocab_size,
            eos_token_ids=sorted(self._model.eos_ids),
            has_chat_template=self._model.template is not None,
            adapters=self._model.names()[1:],
        )

    def _caller(self, request_id: str, context: Context) -> Caller:
        metadata = dict(context.invocation_metadata() or ())
        tenant = self._access.tenant(metadata.get("authorization"))
        request_id = checked_request_id(request_id or metadata.get("x-request-id"))
        return Caller(tenant, request_id, metadata.get("traceparent", ""))

    async def _replies(self, answer: list[tuple[Choice, Delta]]) -> list[pb.GenerateResponse]:
        def build() -> list[pb.GenerateResponse]:
            return [self._reply(choice, delta) for choice, delta in answer]

        return await asyncio.to_thread(build) if answer[0][1].logprobs or answer[0][1].prompt_logprobs else build()

    def _reply(self, choice: Choice, delta: Delta) -> pb.GenerateResponse:
        reply = pb.GenerateResponse(text=delta.text, token_ids=delta.token_ids, choice=choice.index)
        if delta.reasoning:
            reply.reasoning_content = delta.reasoning
        for call in delta.tool_calls or ():
            reply.tool_calls.add(index=call.index, id=call.id, name=call.name, arguments=call.arguments)
        if delta.logprobs:
            self._add_scores(reply.logprobs, delta.logprobs)
        if delta.prompt_logprobs:
            self._add_scores(reply.prompt_logprobs, delta.prompt_logprobs)
        if delta.finish:
            reply.finish_reason = _FINISH[delta.finish]
            reply.timing.CopyFrom(timing_to_wire(choice.timing))
            reply.usage.prompt_tokens = len(choice.item.prompt.token_ids)
            reply.usage.completion_tokens = choice.num_tokens
            reply.usage.cached_tokens = choice.sources.cached
            reply.usage.sources.CopyFrom(sources_to_wire(choice.sources))
        return reply

    def _add_scores(self, field: Any, scores: Sequence[TokenLogprob]) -> None:
        spelled = self._model.vocabulary.token_bytes
        for score in scores:
            top = field.add(token_id=score.token_id, logprob=score.logprob, token=spelled[score.token_id]).top
            for token_id, logprob in score.top:
                top.add(token_id=token_id, logprob=logprob, token=spelled[token_id])


async def _announce(caller: Caller, context: Context) -> None:
    try:
        await context.send_initial_metadata((("x-request-id", caller.request_id),))
    except grpc.aio.BaseError as error:
        raise ConnectionError from error


async def _write(context: Context, message: Any) -> None:
    try:
        await context.write(message)
    except grpc.aio.BaseError as error:  # the call has ended, and its cancellation has not reached us yet
        raise ConnectionError from error


def _optional(message: Any, name: str, default: Any = None) -> Any:
    return getattr(message, name) if message.HasField(name) else default


def _job(request: pb.GenerateRequest) -> Job:
    source = prompt_source(request, request.token_ids[:])
    return Job(source, _options(request.sampling), request.model, request.priority, request.cache_salt)


def _options(sampling: pb.Sampling) -> Options:
    given: dict[str, Any] = {}
    for field, value in sampling.ListFields():  # Options has the same names
        if field.name == "constraint":
            given[field.name] = _constraint(value)
        elif field.name == "logit_bias":
            given[field.name] = dict(value)
        else:
            given[field.name] = value if isinstance(value, int | float) else list(value)
    return Options(**given)


def _constraint(message: pb.Constraint) -> Constraint | None:
    match message.WhichOneof("kind"):
        case "json_schema":
            return Constraint("json", limits.parse_object(message.json_schema, "json_schema"), "json_schema")
        case "json_object" if message.json_object:
            return Constraint("json", {"type": "object"}, "json_object")
        case "regex":
            return Constraint("regex", message.regex, "regex")
        case "choice":
            return Constraint("choice", message.choice.values[:], "choice")
    return None


def prompt_source(request: pb.GenerateRequest | pb.TokenizeRequest | CachedPrompt, token_ids: list[int]) -> Source:
    if bool(request.prompt) + bool(request.messages) + bool(token_ids) > 1:
        raise invalid("give only one of prompt, messages and token_ids", "prompt")
    if not request.messages:
        if request.chat.ByteSize():
            raise invalid("chat goes with messages, and there are none", "chat")
        return token_ids or request.prompt
    limits.check_count(request.messages, limits.MAX_MESSAGES, "messages")
    chat = request.chat
    return Chat(
        [_message(message) for message in request.messages],
        tools=[_tool(tool) for tool in chat.tools],
        tool_choice=chat.tool_choice or "auto",
        required_tool=_optional(chat, "required_tool"),
        parallel_tool_calls=_optional(chat, "parallel_tool_calls", True),
        template_kwargs=limits.parse_object(chat.template_kwargs or "{}", "template_kwargs"),
        add_generation_prompt=_optional(chat, "add_generation_prompt"),
        continue_final_message=chat.continue_final_message,
    )


def _message(message: pb.ChatMessage) -> Message:
    calls = [ToolCall(index, call.id, call.name, call.arguments) for index, call in enumerate(message.tool_calls)]
    return Message(message.role, message.content, calls, message.tool_call_id, message.reasoning_content, message.name)


def _tool(tool: pb.Tool) -> Tool:
    parameters = limits.parse_object(tool.parameters, "tools.parameters") if tool.parameters else None
    return Tool(tool.name, tool.description or None, parameters, tool.strict)
