"""The bodies and queries of the Responses API, and the jobs that they stand for."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from kvrelay.services.tokenizer import job, limits
from kvrelay.services.tokenizer.api.effort import Effort, thinking_and_effort, thinking_budget
from kvrelay.services.tokenizer.api.http.answer_fields import ANSWER_FIELDS
from kvrelay.services.tokenizer.api.http.fields import Body, Items, JsonObject, Strings
from kvrelay.services.tokenizer.api.http.sampling import SamplingFields
from kvrelay.services.tokenizer.api.responses.items import InputItem, Item, message_fields
from kvrelay.services.tokenizer.api.responses.tools import ResponseTool, ResponseToolChoice, Toolbox
from kvrelay.services.tokenizer.api.responses.turns import to_messages
from kvrelay.services.tokenizer.bounded_json import check_schema
from kvrelay.services.tokenizer.ignored import Ignored
from kvrelay.services.tokenizer.requests.sampling import INT32_MAX
from kvrelay.shared.errors import invalid
from kvrelay.shared.request import MAX_TOP_LOGPROBS

_LISTS_OF_OBJECTS = ("input", "content", "summary", "output", "tools")


class TextFormat(Body):
    labels = ("description",)

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = ""
    schema_: JsonObject | None = Field(None, alias="schema")
    strict: bool = False

    def constraint(self) -> job.Constraint | None:
        if self.type == "text":
            return None
        schema = self.schema_ if self.type == "json_schema" else {"type": "object"}
        if schema is None:
            raise invalid("text.format.schema is required", "text.format.schema")
        check_schema(schema, "text.format.schema")  # The response repeats it, even if a forced call overrides it.
        return job.Constraint(job.ConstraintKind.JSON, schema, "text.format", self.strict)

    def to_json(self) -> JsonObject:
        if self.type != "json_schema":
            return {"type": self.type}
        return {"type": self.type, "name": self.name, "schema": self.schema_, "strict": self.strict}


class TextOptions(Body):
    neutral = {"verbosity": ("medium",)}
    hints = ("verbosity",)

    format: TextFormat = Field(default_factory=TextFormat.model_construct)


class ResponseReasoning(Body):
    neutral = {"summary": ("none",), "context": ("auto",), "mode": ("standard",)}
    hints = ("generate_summary", "experimental", *neutral)

    effort: Effort | None = None


class InputTokensBody(Body):
    """Counts the prompt tokens of a request to /v1/responses."""

    neutral = {"conversation": (), "prompt": (), "personality": ()}

    model: str = Field("", description="The served model, an alias or an adapter.")
    instructions: str = Field("", description="Those of a previous response are not carried over.")
    input: str | Items[InputItem] = []
    previous_response_id: str = ""
    tools: Annotated[Items[ResponseTool], Field(max_length=limits.MAX_TOOLS)] = []
    tool_choice: str | ResponseToolChoice = Field("auto", description="auto, none, required, or an object.")
    parallel_tool_calls: bool = True
    reasoning: ResponseReasoning = Field(default_factory=ResponseReasoning)
    text: TextOptions = Field(default_factory=TextOptions)
    truncation: Literal["auto", "disabled"] = Field("disabled", description="auto drops the oldest turns to fit.")
    chat_template_kwargs: JsonObject = {}

    @model_validator(mode="before")
    @classmethod
    def _count_objects(cls, given: JsonObject) -> JsonObject:
        """Items, parts and tools are counted before they are validated, since each becomes a large object."""
        count = 0
        holders: list[Any] = [given, given.get("tool_choice")]
        while holders:
            if not isinstance(holder := holders.pop(), dict):
                continue
            for name in _LISTS_OF_OBJECTS:
                if isinstance(inner := holder.get(name), list):
                    count += len(inner)
                    if count > limits.MAX_CONTENT_BLOCKS:
                        raise invalid(
                            f"{name} takes the request past {limits.MAX_CONTENT_BLOCKS} items and parts", name
                        )
                    holders += inner
        return given

    def items(self, ignored: Ignored, takes_images: bool) -> list[Item]:
        if isinstance(self.input, str):
            return [{"type": "message"} | message_fields("user", [self.input])]
        tidied = (item.tidy(f"input[{place}]", ignored, takes_images) for place, item in enumerate(self.input))
        return [item for item in tidied if item]

    def toolbox(self, conversation: list[Item], ignored: Ignored) -> Toolbox:
        added = [tool for item in conversation if item["type"] == "additional_tools" for tool in item["tools"]]
        limits.check_count(added, limits.MAX_TOOLS, "tools")
        return Toolbox([*self.tools, *map(ResponseTool.model_validate, added)], ignored)

    def to_job(self, conversation: list[Item], toolbox: Toolbox) -> job.Job:
        """`conversation` has the items of the previous responses too, and no references."""
        return job.Job(self._chat(conversation, toolbox), job.Options(), self.model, param="input")

    def _paths(self, num_items: int) -> list[str]:
        """What errors call each item of the conversation, which ends with those of the input that were kept."""
        if isinstance(self.input, str):
            own = ["input"]
        else:
            own = [f"input[{place}]" for place, item in enumerate(self.input) if not item.is_left_out]
        return [f"previous_response_id.input[{place}]" for place in range(num_items - len(own))] + own

    def _chat(self, conversation: list[Item], toolbox: Toolbox) -> job.Chat:
        updates = [item["reasoning"]["effort"] for item in conversation if item["type"] == "configuration_update"]
        thinking, effort = thinking_and_effort(None, next(filter(None, reversed(updates)), self.reasoning.effort))
        chat = job.Chat(
            to_messages(self.instructions, conversation, self._paths(len(conversation))),
            tools=toolbox.tools,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=self.chat_template_kwargs,
            thinking=thinking,
            reasoning_effort=effort,
        )
        if not chat.messages:
            raise invalid("input is required", "input")
        toolbox.apply_choice(self.tool_choice, chat)
        return chat


class ResponseBody(InputTokensBody, SamplingFields):
    """Answers a conversation, as OpenAI's Responses API does."""

    labels = ("user", "safety_identifier", "prompt_cache_key", "client_metadata")
    neutral = {
        **ANSWER_FIELDS,
        **InputTokensBody.neutral,
        "service_tier": ("auto", "default"),
        "context_management": ([],),
        "stream_options": ({}, {"include_obfuscation": False}, {"include_usage": True}),
    }
    hints = (
        *("service_tier", "context_management", "stream_options", "max_tool_calls", "background_options"),
        *("prompt_cache_retention", "prompt_cache_options", "storage_routing", "access_programs", "image"),
    )

    max_output_tokens: int | None = Field(None, description="Thinking counts. By default, the rest of the context.")
    thinking_budget: int | None = Field(None, description="The most tokens of thinking. -1 is no limit.")
    top_logprobs: int = 0
    include: Strings = Field([], description="message.output_text.logprobs and reasoning.encrypted_content count.")
    stream: bool = False
    store: bool | None = Field(None, description="By default, true if the server stores responses.")
    background: bool = False
    metadata: JsonObject = {}
    priority: int = Field(0, description="Lower goes first.")
    cache_salt: str = Field("", description="Requests share cached pages only if their salts are equal.")

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def to_job(self, conversation: list[Item], toolbox: Toolbox) -> job.Job:
        limits.check_range(self.max_output_tokens, 0, INT32_MAX, "max_output_tokens")
        limits.check_range(self.top_logprobs, 0, MAX_TOP_LOGPROBS, "top_logprobs")
        check_schema(self.metadata, "metadata")
        options = self.options(
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if self.wants_logprobs else None,
            constraint=self.text.format.constraint(),
            thinking_budget=thinking_budget(self.thinking_budget, "thinking_budget"),
        )
        chat = self._chat(conversation, toolbox)
        return job.Job(
            chat, options, model=self.model, priority=self.priority, cache_salt=self.cache_salt, param="input"
        )

    def settings(self, served_model: str) -> JsonObject:
        """The fields of a response that repeat its request. The pipeline must have checked the job."""
        choice = self.tool_choice
        return {
            "model": self.model or served_model,
            "instructions": self.instructions or None,
            "tools": [tool.to_json() for tool in self.tools if not tool.is_hosted],
            "tool_choice": choice if isinstance(choice, str) else choice.to_json(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": {"format": self.text.format.to_json()},
            "truncation": self.truncation,
            "max_output_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_logprobs": self.top_logprobs,
            "background": self.background,
        }


class RetrieveQuery(BaseModel):
    stream: bool = Field(False, description="Follow the events of a background response that was streamed.")
    starting_after: int = Field(-1, ge=-1, lt=INT32_MAX, description="The last sequence_number that was received.")


class InputItemsQuery(BaseModel):
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
    after: str = Field("", description="The id of the last item of the page before.")
