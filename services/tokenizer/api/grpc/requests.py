"""The jobs that protobuf requests stand for. Nothing is copied from a repeated field before it has been counted."""

from collections.abc import Sequence
from typing import Any

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.api.effort import thinking_and_effort, thinking_budget
from kvrelay.services.tokenizer.bounded_json import ValueBudget
from kvrelay.services.tokenizer.job import (
    Chat,
    Constraint,
    ConstraintKind,
    Image,
    Job,
    Message,
    Options,
    Part,
    Source,
    Tool,
    ToolCall,
)
from kvrelay.services.tokenizer.requests.logits_processors import encode_processors
from kvrelay.services.tokenizer.requests.prompts import in_batch
from kvrelay.services.tokenizer.steps import Steps
from kvrelay.shared.errors import invalid
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.admin_pb2 import CachedPrompt

_JOB_SIZE = 64


def optional(message: Any, name: str, default: Any = None) -> Any:
    """The value of an `optional` field, or `default` if it is unset."""
    return getattr(message, name) if message.HasField(name) else default


def batch_jobs(batch: pb.CompleteBatchRequest, size: int) -> Steps[list[Job]]:
    """`size` is the size of a step that reads the whole batch."""
    limits.check_batch(batch.requests, "requests")
    yield size
    reader, jobs = RequestReader(), []
    for place, request in enumerate(batch.requests):
        yield _JOB_SIZE + size // len(batch.requests)
        with in_batch(place, len(batch.requests)):
            if request.request_id:
                raise invalid("request_id must be empty; the batch has one of its own", "request_id")
            jobs.append(reader.job(request))
    return jobs


def tokenize_job(request: pb.TokenizeRequest) -> Job:
    special = optional(request, "add_special_tokens", True)
    return Job(RequestReader().source(request, ()), Options(), request.model, add_special_tokens=special)


def prefix_job(prefix: CachedPrompt) -> Job:
    return Job(RequestReader().source(prefix, prefix.token_ids), Options(), prefix.model, cache_salt=prefix.cache_salt)


class RequestReader:
    """Reads the jobs of one call. Those with equal sampling get the same Options, and equal schemas are parsed once."""

    def __init__(self) -> None:
        self._json = ValueBudget()
        self._options_by_encoding: dict[bytes, Options] = {}

    def job(self, request: pb.GenerateRequest) -> Job:
        source = self.source(request, request.token_ids)
        job = Job(
            source,
            self._options(request.sampling),
            model=request.model,
            priority=request.priority,
            cache_salt=request.cache_salt,
            truncate_prompt_tokens=optional(request, "truncate_prompt_tokens"),
            embeddings=request.prompt_embeds or None,
        )
        if job.embeddings and source:
            raise invalid("give only one of prompt, messages, token_ids and prompt_embeds", "prompt_embeds")
        return job

    def source(
        self, request: pb.GenerateRequest | pb.TokenizeRequest | CachedPrompt, token_ids: Sequence[int]
    ) -> Source:
        text = request.prompt
        if bool(text) + bool(request.messages) + bool(token_ids) > 1:
            raise invalid("give only one of prompt, messages and token_ids", "prompt")
        if not request.messages:
            if request.chat.ByteSize():
                raise invalid("chat goes with messages, and there are none", "chat")
            return token_ids or text
        chat = request.chat
        limits.check_count(request.messages, limits.MAX_MESSAGES, "messages")
        limits.check_count(chat.tools, limits.MAX_TOOLS, "tools")
        limits.check_count(chat.allowed_tools, limits.MAX_TOOLS, "allowed_tools")
        thinking, effort = thinking_and_effort(optional(chat, "enable_thinking"), optional(chat, "reasoning_effort"))
        return Chat(
            [_message(message, f"messages[{place}]") for place, message in enumerate(request.messages)],
            tools=[self._tool(tool) for tool in chat.tools],
            tool_choice=chat.tool_choice or "auto",
            required_tool=optional(chat, "required_tool"),
            parallel_tool_calls=optional(chat, "parallel_tool_calls", True),
            template_kwargs=self._json.parse_object(chat.template_kwargs or "{}", "template_kwargs"),
            add_generation_prompt=optional(chat, "add_generation_prompt"),
            continue_final_message=chat.continue_final_message,
            allowed_tools=frozenset(chat.allowed_tools) or None,
            thinking=thinking,
            reasoning_effort=effort,
        )

    def _tool(self, tool: pb.Tool) -> Tool:
        text = tool.parameters
        parameters = self._json.parse_object(text, "tools.parameters") if text else None
        constraint = None
        if field := tool.WhichOneof("input"):
            constraint = Constraint(ConstraintKind(field.removeprefix("input_")), getattr(tool, field), "tools")
        is_custom = tool.is_custom or constraint is not None
        if is_custom and text:
            raise invalid("a custom tool takes free text, and has no parameters", "tools")
        return Tool(
            name=tool.name,
            description=tool.description or None,
            parameters=parameters,
            strict=tool.strict,
            is_custom=is_custom,
            input_constraint=constraint,
        )

    def _options(self, sampling: pb.Sampling) -> Options:
        limits.check_count(sampling.logit_bias, limits.MAX_LOGIT_BIASES, "logit_bias")
        limits.check_count(sampling.stop_token_ids, limits.MAX_STOP_TOKEN_IDS, "stop_token_ids")
        limits.check_count(sampling.stop, limits.MAX_STOP_STRINGS, "stop")
        limits.check_count(sampling.allowed_token_ids, limits.MAX_ALLOWED_TOKEN_IDS, "allowed_token_ids")
        limits.check_count(sampling.bad_words, limits.MAX_BAD_WORDS, "bad_words")
        limits.check_count(sampling.logits_processors, limits.MAX_LOGITS_PROCESSORS, "logits_processors")
        encoding = sampling.SerializeToString(deterministic=True)
        if encoding not in self._options_by_encoding:
            given: dict[str, Any] = {}
            for field, value in sampling.ListFields():  # Options has the same names.
                if field.name == "constraint":
                    given[field.name] = self._constraint(value)
                elif field.name == "logit_bias":
                    given[field.name] = dict(value)
                elif field.name == "logits_processors":
                    given[field.name] = encode_processors(
                        (each.name, self._json.parse_object(each.args or "{}", "logits_processors.args"))
                        for each in value
                    )
                elif field.name == "thinking_budget":
                    given[field.name] = thinking_budget(value, field.name)
                else:
                    given[field.name] = value if isinstance(value, int | float) else list(value)
            self._options_by_encoding[encoding] = Options(**given)
        return self._options_by_encoding[encoding]

    def _constraint(self, message: pb.Constraint) -> Constraint | None:
        match message.WhichOneof("kind"):
            case "json_schema":
                schema = self._json.parse_object(message.json_schema, "json_schema")
                return Constraint(ConstraintKind.JSON, schema, "json_schema", message.strict_schema)
            case "json_object" if message.json_object:
                return Constraint(ConstraintKind.JSON, {"type": "object"}, "json_object")
            case "regex":
                return Constraint(ConstraintKind.REGEX, message.regex, "regex")
            case "choice":
                return Constraint(ConstraintKind.CHOICE, message.choice.values[:], "choice")
            case "lark":
                return Constraint(ConstraintKind.LARK, message.lark, "lark")
        return None


def _message(message: pb.ChatMessage, path: str) -> Message:
    limits.check_count(message.tool_calls, limits.MAX_TOOL_CALLS, "messages", "tool calls")
    calls = [
        ToolCall(index, call.id, call.name, call.arguments, call.is_custom)
        for index, call in enumerate(message.tool_calls)
    ]
    if (content := message.content) and message.parts:
        raise invalid(f"{path} has both content and parts", path)
    return Message.of_parts(
        message.role,
        [_part(part, f"{path}.parts[{place}]") for place, part in enumerate(message.parts)] or [content],
        tool_calls=calls,
        tool_call_id=message.tool_call_id,
        reasoning_content=message.reasoning_content,
        name=message.name,
    )


def _part(part: pb.ContentPart, path: str) -> Part:
    kind = part.WhichOneof("kind")
    return Image(getattr(part, kind), path) if kind in ("image", "image_url") else part.text
