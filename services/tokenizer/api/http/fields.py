"""What all request bodies are made of: the base class, and types whose validation has a bounded cost."""

import functools
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.ignored import MAX_NAMES, Ignored, Reason
from kvrelay.shared.errors import invalid

T = TypeVar("T")

# Every list in a body is one of these. A plain list would build an error for each of its items that does not fit.
Items = Annotated[list[T], Field(fail_fast=True)]
TokenIds = Items[int]
Strings = Items[str]
# The validator is Python code, so other threads get the GIL between the prompts of a batch.
_BatchedIds = Annotated[TokenIds, AfterValidator(lambda token_ids: token_ids)]
Prompts = Annotated[
    TokenIds | str | Strings | Items[_BatchedIds],
    Field(union_mode="left_to_right", description="Text, token ids, or a list of either."),
]
JsonObject = dict[str, Any]

_INDEX = re.compile(r"\[\d+\]")
_MAX_ITEMS = {
    "allowed_token_ids": limits.MAX_ALLOWED_TOKEN_IDS,
    "bad_words": limits.MAX_BAD_WORDS,
    "logit_bias": limits.MAX_LOGIT_BIASES,
    "logits_processors": limits.MAX_LOGITS_PROCESSORS,
    "messages": limits.MAX_MESSAGES,
    "stop": limits.MAX_STOP_STRINGS,
    "stop_sequences": limits.MAX_STOP_STRINGS,
    "stop_token_ids": limits.MAX_STOP_TOKEN_IDS,
    "tokens": limits.MAX_TOKENIZE_TOKENS,
    "tool_calls": limits.MAX_TOOL_CALLS,
    "tools": limits.MAX_TOOLS,
}


def is_single_prompt(prompts: Any) -> bool:
    """Whether a value of the type `Prompts` is one text or one list of ids, and neither a batch nor empty."""
    return bool(prompts) and (isinstance(prompts, str) or isinstance(prompts[0], int))


class Body(BaseModel):
    """A JSON object in a request. Null counts as absent, and 3.0 as 3.

    A field that the class does not declare is skipped and reported, unless `neutral` or `labels` names it.
    """

    model_config = ConfigDict(extra="forbid", strict=True, json_schema_extra={"additionalProperties": True})
    # The values that ask for nothing, by undeclared field. Any other value is refused, unless the field is a hint.
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    hints: ClassVar[tuple[str, ...]] = ()  # These fields cannot change an answer. They are reported, unless neutral.
    labels: ClassVar[tuple[str, ...]] = ()  # These fields ask for nothing, so they are dropped without a report.
    refuses_unknown: ClassVar[bool] = False  # Set it where a misspelt field could do harm.

    skipped_: SkipJsonSchema[tuple[str, ...]] = ()  # The first of the hints and unknown fields that were given.

    @model_validator(mode="before")
    @classmethod
    def _count_and_tidy(cls, given: Any) -> Any:
        """Pydantic builds an error for every fault that it meets, so it is shown only a bounded number of them."""
        if not isinstance(given, dict):
            return given
        declared = _field_names(cls)
        kept: dict[str, Any] = {}
        for name, value in given.items():
            if value is None or name in cls.labels:
                continue
            if name not in declared:
                if value in cls.neutral.get(name, ()):
                    continue
                if name in cls.hints or name not in cls.neutral:
                    if len(skipped := kept.get("skipped_", ())) <= MAX_NAMES:
                        kept["skipped_"] = (*skipped, name)
                    continue
                # The field would change the answer. It is kept, so that pydantic refuses it as an extra one.
            if name in _MAX_ITEMS and isinstance(value, list | dict):
                limits.check_count(value, _MAX_ITEMS[name], name)
            is_whole_float = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
            kept[name] = int(value) if is_whole_float else value
        return kept

    def report_skipped(self, ignored: Ignored, *, strict: bool) -> None:
        """Adds the fields that were skipped, at any depth, to `ignored`. If `strict`, raises RequestError instead."""
        for path, inner in self._inner_bodies(""):
            refuses_unknown = self.refuses_unknown or inner.refuses_unknown
            for name in inner.skipped_:
                reason = Reason.HINT if name in inner.hints else Reason.UNKNOWN
                if strict or (refuses_unknown and reason is Reason.UNKNOWN):
                    param = path + name[:100]
                    raise invalid(
                        f"{param} is not supported" + (", and --strict-fields is on" if strict else ""), param
                    )
                ignored.add(reason, _INDEX.sub("[]", path) + name)

    def _inner_bodies(self, path: str) -> Iterator[tuple[str, "Body"]]:
        """This body and those inside it, each with what precedes its fields' names."""
        yield path, self
        for name, value in vars(self).items():
            if isinstance(value, Body):
                yield from value._inner_bodies(f"{path}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], Body):
                for place, item in enumerate(value):
                    yield from item._inner_bodies(f"{path}{name}[{place}].")


class AdminBody(Body):
    refuses_unknown = True


@functools.cache
def _field_names(kind: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items()) - {"skipped_"}
