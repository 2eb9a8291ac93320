"""Request bodies, and the jobs that they stand for. Types are checked here; ranges and limits, in the pipeline."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from kvrelay.services.tokenizer import job, limits
from kvrelay.services.tokenizer.api.http.answer_fields import ANSWER_FIELDS, TEMPLATE_FIELDS
from kvrelay.services.tokenizer.api.http.conversation import Conversation, Message
from kvrelay.services.tokenizer.api.http.fields import (
    Body,
    Items,
    JsonObject,
    Prompts,
    Strings,
    TokenIds,
    is_single_prompt,
)
from kvrelay.services.tokenizer.api.http.sampling import SamplingFields
from kvrelay.services.tokenizer.bounded_json import ValueBudget
from kvrelay.services.tokenizer.job import ConstraintKind
from kvrelay.services.tokenizer.requests.sampling import INT32_MAX
from kvrelay.shared.errors import invalid
from kvrelay.shared.request import MAX_TOP_LOGPROBS

_COMPLETION_TOKENS = 16  # This is the default max_tokens of a completion. A chat's is the rest of the context.
_EMBEDS_HELP = "In the place of a prompt: base64 of raw little-endian float32, or of a safetensors file of one matrix."
_TRUNCATION_HELP = "Keep only this many of the last tokens. -1 keeps all that fit."


class StreamOptions(Body):
    neutral = {"include_obfuscation": (False,)}
    hints = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchemaFormat(Body):
    labels = ("name", "description")

    schema_: JsonObject = Field(alias="schema")
    strict: bool = Field(False, description="Refuse a keyword that cannot be enforced, rather than report it.")


class ResponseFormat(Body):
    neutral = {"schema": ()}

    type: Literal["text", "json_object", "json_schema", "grammar"]
    json_schema: JsonSchemaFormat | None = None
    grammar: str | None = Field(None, description="In Lark's form.")

    def constraint(self) -> job.Constraint | None:
        param = "response_format"
        if self.type == "text":
            return None
        for name, value in {"json_schema": self.json_schema, "grammar": self.grammar}.items():
            if (self.type == name) != (value is not None):
                raise invalid(f"{param}.{name} goes with the type {name}", param)
        if self.grammar is not None:
            return job.Constraint(ConstraintKind.LARK, self.grammar, param)
        if self.json_schema:
            return job.Constraint(ConstraintKind.JSON, self.json_schema.schema_, param, self.json_schema.strict)
        return job.Constraint(ConstraintKind.JSON, {"type": "object"}, param)


class StructuredOutputs(Body):
    neutral = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }
    hints = ("disable_fallback",)

    json_: JsonObject | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Strings | None = None
    grammar: str | None = Field(None, description="In Lark's form.")


class GenerationBody(SamplingFields):
    """Holds the fields that completions and chat completions have in common."""

    labels: ClassVar[tuple[str, ...]] = ("user", "safety_identifier", "prompt_cache_key", "metadata")
    hints: ClassVar[tuple[str, ...]] = (
        *("prompt_cache_retention", "prompt_cache_options", "cache_control", "cache_prompt"),
        *("store", "service_tier", "verbosity", "prediction", "guided_decoding_backend", "session_id"),
    )
    neutral = ANSWER_FIELDS | {
        "store": (False,),
        "service_tier": ("auto", "default"),
        "return_tokens_as_token_ids": (False,),
        "logprob_token_ids": (),
    }

    model: str = Field("", description="The served model or an adapter.")
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, description="Takes precedence over max_tokens.")
    n: int = 1
    best_of: int | None = Field(None, description="Must be 1 or equal n.")
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = Field(None, description="In Lark's form.")
    truncate_prompt_tokens: int | None = Field(None, description=_TRUNCATION_HELP)
    prompt_logprobs: int | None = Field(None, description="Scores the prompt, with this many of the best tokens.")
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    priority: int = Field(0, description="Lower goes first.")
    cache_salt: str = Field("", description="Requests share cached pages only if their salts are equal.")
    return_token_ids: bool = Field(False, description="Adds token_ids and prompt_token_ids to the reply.")
    return_hidden_states: bool = Field(False, description="Adds the state that each output token was sampled from.")
    return_prompt_hidden_states: bool = Field(False, description="Adds the last hidden state of each prompt token.")

    def _top_for_prompt(self, top: int | None, *, echo: bool) -> int | None:
        """With echo, `logprobs` scores the prompt too, unless `prompt_logprobs` says otherwise."""
        return top if echo and self.prompt_logprobs is None else self.prompt_logprobs

    def options(self, **more: Any) -> job.Options:
        if self.best_of not in (None, 1, self.n):
            raise invalid("best_of is not supported, other than 1 or equal to n", "best_of")
        limits.check_range(self.max_completion_tokens, 0, INT32_MAX, "max_completion_tokens")
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return super().options(
            max_tokens=max_tokens,
            n=self.n,
            constraint=self._constraint(),
            return_hidden_states=self.return_hidden_states,
            return_prompt_hidden_states=self.return_prompt_hidden_states,
            **more,
        )

    def _job(self, source: job.Source, options: job.Options, **more: Any) -> job.Job:
        return job.Job(
            source,
            options,
            model=self.model,
            priority=self.priority,
            cache_salt=self.cache_salt,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            **more,
        )

    def _constraint(self) -> job.Constraint | None:
        given = [
            job.Constraint(ConstraintKind.JSON, self.guided_json, "guided_json"),
            job.Constraint(ConstraintKind.REGEX, self.guided_regex, "guided_regex"),
            job.Constraint(ConstraintKind.CHOICE, self.guided_choice, "guided_choice"),
            job.Constraint(ConstraintKind.LARK, self.guided_grammar, "guided_grammar"),
        ]
        if outputs := self.structured_outputs:
            param = "structured_outputs"
            given += [
                job.Constraint(ConstraintKind.JSON, outputs.json_, param),
                job.Constraint(ConstraintKind.JSON, {"type": "object"} if outputs.json_object else None, param),
                job.Constraint(ConstraintKind.REGEX, outputs.regex, param),
                job.Constraint(ConstraintKind.CHOICE, outputs.choice, param),
                job.Constraint(ConstraintKind.LARK, outputs.grammar, param),
            ]
        if self.response_format and (form := self.response_format.constraint()):
            given.append(form)
        given = [constraint for constraint in given if constraint.value is not None]
        if not given:
            return None
        first, *others = given
        if others:
            raise invalid(f"{first.param} and {others[0].param} both constrain the output; give one", others[0].param)
        if first.kind is ConstraintKind.JSON and isinstance(first.value, str):
            return job.Constraint(first.kind, ValueBudget().parse_object(first.value, first.param), first.param)
        return first


class CompletionBody(GenerationBody):
    """Continues text. max_tokens is 16 by default."""

    hints = (*GenerationBody.hints, *TEMPLATE_FIELDS)

    prompt: Prompts | None = None
    prompt_embeds: str | Strings | None = Field(None, description=_EMBEDS_HELP)
    echo: bool = Field(False, description="Put the prompt, and its logprobs if asked for, ahead of the output.")
    logprobs: int | Literal[False] | None = Field(None, description="How many of the best tokens to list.")
    add_special_tokens: bool = True

    def jobs(self) -> list[job.Job]:
        top = None if self.logprobs is False else self.logprobs
        prompt_top = self._top_for_prompt(top, echo=self.echo)
        options = self.options(logprobs=top, prompt_logprobs=prompt_top, default_max_tokens=_COMPLETION_TOKENS)
        if self.prompt_embeds is not None:
            if self.prompt or self.echo:  # OpenAI's clients insist on a prompt, so an empty one passes.
                raise invalid("prompt_embeds goes with neither a prompt nor echo", "prompt_embeds")
            return [self._job((), options, embeddings=each) for each in _sources(self.prompt_embeds, "prompt_embeds")]
        if self.prompt is None:
            raise invalid("prompt is required", "prompt")
        sources = _sources(self.prompt, "prompt")
        return [self._job(source, options, add_special_tokens=self.add_special_tokens) for source in sources]


class ChatBody(GenerationBody, Conversation):
    """Answers a conversation. max_tokens is the rest of the context by default."""

    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = Field(True, description="False leaves the thinking out of the reply.")

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not (self.reasoning and self.reasoning.exclude)

    def jobs(self) -> list[job.Job]:
        limits.check_range(self.top_logprobs, 0, MAX_TOP_LOGPROBS, "top_logprobs")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs logprobs to be true", "top_logprobs")
        top = self.top_logprobs if self.logprobs else None
        options = self.options(logprobs=top, prompt_logprobs=self.prompt_logprobs, thinking_budget=self.budget())
        return [self._job(self.chat(), options)]


class LookupBody(GenerationBody, Conversation):
    """Says how much of a prompt or a conversation is cached. It takes the body of a request, and computes nothing."""

    labels = (*GenerationBody.labels, "top_logprobs", "include_reasoning")

    prompt: Prompts | None = None
    prompt_embeds: str | None = Field(None, description=_EMBEDS_HELP)
    messages: Annotated[Items[Message], Field(max_length=limits.MAX_MESSAGES)] = []
    echo: bool = False
    logprobs: bool | int | None = Field(None, description="With echo it scores the prompt, which then cannot hit.")
    add_special_tokens: bool = Field(True, description="For a prompt. A chat template writes its own.")

    def to_job(self) -> job.Job:
        if self.prompt_embeds is not None and not (self.prompt or self.messages):
            return self._job((), self.options(default_max_tokens=_COMPLETION_TOKENS), embeddings=self.prompt_embeds)
        if self.prompt_embeds is not None or not _has_one_source(self.prompt, self.messages):
            raise invalid("give one of prompt and messages, or prompt_embeds", "prompt")
        top = None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        prompt_top = self._top_for_prompt(top, echo=self.echo)
        budget = self.budget()  # It is checked beside a prompt too, though only messages use it.
        if self.prompt is None:
            options = self.options(logprobs=top, prompt_logprobs=prompt_top, thinking_budget=budget)
            return self._job(self.chat(), options)
        source, *others = _sources(self.prompt, "prompt")
        if others:
            raise invalid("a look-up takes one prompt, and not a batch", "prompt")
        options = self.options(logprobs=top, prompt_logprobs=prompt_top, default_max_tokens=_COMPLETION_TOKENS)
        return self._job(source, options, add_special_tokens=self.add_special_tokens)


class TokenizeBody(Conversation):
    """Returns the token ids of a prompt or a conversation."""

    model: str = ""
    prompt: str | None = None
    messages: Annotated[Items[Message], Field(max_length=limits.MAX_MESSAGES)] = []
    add_special_tokens: bool = Field(True, description="For a prompt. A chat template writes its own.")

    def to_job(self) -> job.Job:
        if not _has_one_source(self.prompt, self.messages):
            raise invalid("give one of prompt and messages", "prompt")
        source = self.chat() if self.prompt is None else self.prompt
        return job.Job(source, job.Options(), self.model, add_special_tokens=self.add_special_tokens)


class DetokenizeBody(Body):
    """Returns the text of some token ids."""

    model: str = ""
    tokens: TokenIds


def _has_one_source(prompt: object, messages: list[Message]) -> bool:
    return prompt is None if messages else prompt is not None


def _sources(prompts: Any, param: str) -> list[job.Source]:
    if is_single_prompt(prompts):
        return [prompts]
    limits.check_batch(prompts, param)
    return prompts
