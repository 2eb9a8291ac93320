"""The bodies of Anthropic's requests, and the jobs that they stand for."""

import dataclasses
from typing import Annotated, Literal

from pydantic import Field, model_validator

from kvrelay.services.tokenizer import job, limits
from kvrelay.services.tokenizer.api.effort import Effort, thinking_and_effort, thinking_budget
from kvrelay.services.tokenizer.api.http.answer_fields import ANSWER_FIELDS
from kvrelay.services.tokenizer.api.http.fields import Body, Items, JsonObject, Strings
from kvrelay.services.tokenizer.api.http.sampling import SamplingFields
from kvrelay.services.tokenizer.api.http.thinking import ThinkingOptions
from kvrelay.services.tokenizer.api.messages.blocks import TextBlock, Turn, check_block_count, to_messages
from kvrelay.services.tokenizer.bounded_json import check_schema
from kvrelay.services.tokenizer.ignored import Ignored, Reason
from kvrelay.shared.errors import invalid

_TOOL_CHOICES = {"auto": "auto", "any": "required", "tool": "auto", "none": "none"}


class MessagesTool(Body):
    neutral = {"eager_input_streaming": (True,), "defer_loading": (False,), "allowed_callers": (["direct"],)}
    hints = ("cache_control", *neutral)

    type: str = Field("custom", description="A tool of any other type is left out.")
    name: str = ""
    description: str | None = None
    input_schema: JsonObject | None = None
    input_examples: Items[JsonObject] = Field([], description="They are added to the description.")
    strict: bool = False

    @property
    def is_hosted(self) -> bool:
        """Anthropic runs some of these, and has the schemas of the others."""
        return self.type != "custom"

    def to_tool(self) -> job.Tool:
        description = self.description
        if self.input_examples:
            examples = check_schema(self.input_examples, "input_examples").decode()
            description = f"{description or ''}\nExamples of its input: {examples}".removeprefix("\n")
        return job.Tool(self.name, description, self.input_schema, self.strict)


class MessagesToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputFormat(Body):
    type: Literal["json_schema"] = "json_schema"
    schema_: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    hints = ("task_budget",)

    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensBody(Body):
    """Counts the prompt tokens of a request to /v1/messages."""

    labels = ("metadata", "user_profile_id", "workspace_id", "betas")
    neutral = {
        "service_tier": ("auto", "standard_only"),
        "speed": ("standard",),
        "mcp_servers": ([],),
        "compaction": (),
        "thread": (),
    }
    hints = (
        *("cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "fallbacks"),
        *("context_management", "container", "mcp_servers"),
    )

    model: str = Field("", description="The served model, an alias or an adapter.")
    system: str | Items[TextBlock] = ""
    messages: Annotated[Items[Turn], Field(min_length=1, max_length=limits.MAX_MESSAGES)]
    tools: Annotated[Items[MessagesTool], Field(max_length=limits.MAX_TOOLS)] = []
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)
    thinking: ThinkingOptions | None = Field(None, description="Off by default, unless an effort is given.")
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    chat_template_kwargs: JsonObject = {}

    @model_validator(mode="before")
    @classmethod
    def _count_blocks(cls, given: JsonObject) -> JsonObject:
        check_block_count(given)
        return given

    def to_job(self, ignored: Ignored, takes_images: bool) -> job.Job:
        return job.Job(self._chat(ignored, takes_images), job.Options(), self.model)

    def _chat(self, ignored: Ignored, takes_images: bool) -> job.Chat:
        messages = to_messages(self.system, self.messages, ignored, takes_images)
        is_prefilled = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        if is_prefilled and not (messages[-1].content or messages[-1].reasoning_content):
            messages, is_prefilled = messages[:-1], False
        switch = self.thinking.is_on if self.thinking else None
        updates = (turn.output_config.effort for turn in reversed(self.messages) if turn.output_config)
        thinking, effort = thinking_and_effort(switch, next(filter(None, updates), self.output_config.effort))
        choice = self.tool_choice
        return job.Chat(
            messages,
            tools=self._tools(ignored),
            tool_choice=_TOOL_CHOICES[choice.type],
            required_tool=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            template_kwargs=self.chat_template_kwargs,
            continue_final_message=is_prefilled,
            thinking=bool(thinking),  # A client that has not asked for thinking may take the first block to be text.
            reasoning_effort=effort,
        )

    def _tools(self, ignored: Ignored) -> list[job.Tool]:
        """The tools that the client runs. A hosted one is reported, or refused if the choice forces it."""
        tools = [tool.to_tool() for tool in self.tools if not tool.is_hosted]
        choice = self.tool_choice
        for tool in self.tools:
            if not tool.is_hosted:
                continue
            if (choice.type == "tool" and choice.name == tool.name) or (choice.type == "any" and not tools):
                raise invalid(f"tool_choice forces a {tool.type[:64]!r} tool, which kvrelay lacks", "tool_choice")
            ignored.add(Reason.HOSTED_TOOL, f"tools:{tool.type}")
        return tools


class MessagesBody(CountTokensBody, SamplingFields):
    """Answers a conversation, as Anthropic's API does."""

    neutral = ANSWER_FIELDS | CountTokensBody.neutral

    max_tokens: int
    stop_sequences: Strings = []
    output_format: OutputFormat | None = Field(None, description="An older name for output_config.format.")
    stream: bool = False
    priority: int = 0
    cache_salt: str = ""

    def to_job(self, ignored: Ignored, takes_images: bool) -> job.Job:
        form = self.output_config.format or self.output_format
        param = "output_config.format" if self.output_config.format else "output_format"
        budget = self.thinking.budget_tokens if self.thinking else None
        options = self.options(
            max_tokens=self.max_tokens,
            constraint=job.Constraint(job.ConstraintKind.JSON, form.schema_, param) if form else None,
            thinking_budget=thinking_budget(budget, "thinking.budget_tokens"),
        )
        options = dataclasses.replace(options, stop=[*self.stop_sequences, *options.stop])
        chat = self._chat(ignored, takes_images)
        return job.Job(chat, options, model=self.model, priority=self.priority, cache_salt=self.cache_salt)
