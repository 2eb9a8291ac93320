"""The fields for sampling and stopping that every route that generates spells alike."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from kvrelay.services.tokenizer import job, limits
from kvrelay.services.tokenizer.api.http.fields import Body, Items, JsonObject, Strings, TokenIds
from kvrelay.services.tokenizer.requests.logits_processors import encode_processors
from kvrelay.shared.errors import invalid


class LogitsProcessor(Body):
    neutral = {"qualname": (), "kwargs": ({},)}
    refuses_unknown = True  # Such a field is most likely an argument that belongs in `args`.

    name: str = Field(description="One that the operator has installed.")
    args: JsonObject = {}

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given


class SamplingFields(Body):
    """Holds the fields of a body that choose its tokens and stop its output."""

    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^-?[0-9]{1,18}$")], float] = Field(
        {}, max_length=limits.MAX_LOGIT_BIASES
    )
    seed: int | None = None
    stop: str | Strings = []
    stop_token_ids: TokenIds = []
    include_stop_str_in_output: bool = False
    allowed_token_ids: TokenIds | None = None
    bad_words: Strings = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logits_processors: Items[LogitsProcessor] = []

    def options(self, **more: Any) -> job.Options:
        if self.allowed_token_ids == []:
            raise invalid("allowed_token_ids is empty", "allowed_token_ids")
        return job.Options(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(token_id): bias for token_id, bias in self.logit_bias.items()},
            seed=self.seed,
            min_tokens=self.min_tokens,
            stop=self._stop_strings(),
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            include_stop_str_in_output=self.include_stop_str_in_output,
            allowed_token_ids=self.allowed_token_ids or [],
            bad_words=self.bad_words,
            logits_processors=encode_processors((each.name, each.args) for each in self.logits_processors),
            **more,
        )

    def _stop_strings(self) -> list[str]:
        if isinstance(self.stop, str):
            return [self.stop] if self.stop else []
        return list(self.stop)
