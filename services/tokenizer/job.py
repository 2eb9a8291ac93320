"""What a client asks for and what it gets back, in the same form whichever protocol carried it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from kvrelay.shared.request import TokenLogprob


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str
    request_id: str
    traceparent: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Constraint:
    """A form that the output must take: a JSON schema, a regular expression, or a list of strings."""

    kind: Literal["json", "regex", "choice"]
    value: Any
    param: str  # the field that it came from, for errors


@dataclass(slots=True)
class Options:
    """Sampling as the client gave it. None is unset."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int = 1
    min_tokens: int = 0
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    constraint: Constraint | None = None
    skip_special_tokens: bool = True
    default_max_tokens: int | None = None  # the protocol's own default, if it has one


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False  # its arguments follow the schema even when the call is not forced


@dataclass(slots=True)
class ToolCall:
    """A call, or in a stream a part of one. Only the first part has `id` and `name`."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(slots=True)
class Message:
    role: str
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str = ""
    reasoning_content: str = ""
    name: str = ""


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: str = "auto"  # or "none" or "required"
    required_tool: str | None = None
    parallel_tool_calls: bool = True
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    continue_final_message: bool = False

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools


Source = str | list[int] | Chat
"""What a prompt is made from."""


@dataclass(slots=True)
class Job:
    source: Source
    options: Options
    model: str = ""
    priority: int = 0
    cache_salt: str = ""
    add_special_tokens: bool = True  # to text only
    param: str = ""  # the field that the source came from, if not `prompt` or `messages`


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"


@dataclass(slots=True)
class Delta:
    """What is new for one choice."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: Sequence[TokenLogprob] | None = None  # in the first
    reasoning: str = ""
    tool_calls: list[ToolCall] | None = None
    finish: Finish | None = None  # in the last
    is_first: bool = False

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.reasoning += later.reasoning
        self.finish = later.finish
        if later.logprobs:
            self.logprobs = self.logprobs or []
            self.logprobs += later.logprobs
        for part in later.tool_calls or ():
            self.tool_calls = self.tool_calls or []
            if part.id or not self.tool_calls:
                self.tool_calls.append(part)
            else:
                self.tool_calls[-1].arguments += part.arguments
