"""What all request bodies are made of: the base class, and types whose validation has a bounded cost."""

import functools
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from kvrelay.services.tokenizer import limits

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

_MAX_ITEMS = {
    "logit_bias": limits.MAX_LOGIT_BIASES,
    "messages": limits.MAX_MESSAGES,
    "stop": limits.MAX_STOP_STRINGS,
    "stop_token_ids": limits.MAX_STOP_TOKEN_IDS,
    "tokens": limits.MAX_TOKENIZE_TOKENS,
    "tool_calls": limits.MAX_TOOL_CALLS,
    "tools": limits.MAX_TOOLS,
}


class Body(BaseModel):
    """Null is absent, and 3.0 is 3. A field that is not declared is refused, unless its value asks for nothing."""

    model_config = ConfigDict(extra="forbid", strict=True)
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}  # We lack these fields, and accept only these values of them.
    labels: ClassVar[tuple[str, ...]] = ()  # These fields could not change an answer.

    @model_validator(mode="before")
    @classmethod
    def _count_and_tidy(cls, given: Any) -> Any:
        """Pydantic builds an error for every fault that it meets, so it is shown only a bounded number of them."""
        if not isinstance(given, dict):
            return given
        declared = _field_names(cls)
        kept = {}
        has_unknown_field = False
        for name, value in given.items():
            if value is None or name in cls.labels or value in cls.neutral.get(name, ()):
                continue
            if name not in declared:
                if has_unknown_field:
                    continue
                has_unknown_field = True
            elif name in _MAX_ITEMS and isinstance(value, list | dict):
                limits.check_count(value, _MAX_ITEMS[name], name)
            is_whole_float = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
            kept[name] = int(value) if is_whole_float else value
        return kept


@functools.cache
def _field_names(kind: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())
