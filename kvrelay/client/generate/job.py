"""What a run needs of one row of the input, whichever form the row has."""

import abc
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Self

from kvrelay.client.aio import AsyncClient
from kvrelay.client.records import Completion
from kvrelay.shared.errors import RequestError

Json = dict[str, Any]


@dataclass(frozen=True)
class TokenCounts:
    prompt: int = 0
    cached: int = 0
    completion: int = 0

    @classmethod
    def of_choices(cls, choices: Iterable[Completion]) -> Self:
        """The counts of one prompt's answers. The prompt is counted once."""
        usages = [choice.usage for choice in choices if choice.usage]
        completion = sum(usage.completion_tokens for usage in usages)
        return cls(prompt=usages[0].prompt_tokens, cached=usages[0].cached_tokens, completion=completion)

    def __add__(self, other: "TokenCounts") -> "TokenCounts":
        return TokenCounts(self.prompt + other.prompt, self.cached + other.cached, self.completion + other.completion)


@dataclass(frozen=True, kw_only=True)
class Job(abc.ABC):
    """One row, checked and with the command's flags applied. It makes its requests and words its line of the output.

    That line always holds the `key` that it is given, and has a true `error` only if the job failed. All fields but
    `line` enter the keys, so they must be JSON values.
    """

    line: int
    columns: Json  # The row's fields that mean nothing to us. They are copied to its answer.

    @abc.abstractmethod
    async def answer(self, client: AsyncClient, key: str) -> tuple[Json, TokenCounts]:
        """Raises RequestError if the server refuses."""

    @abc.abstractmethod
    def failure(self, error: RequestError, key: str) -> Json: ...

    @abc.abstractmethod
    def is_answered_by(self, record: Json, key: str) -> bool: ...

    def _carried(self, taken: Collection[str]) -> Json:
        """The columns. One whose name the answer may need, such as `text`, becomes `input_text`."""
        carried = {}
        for name, value in self.columns.items():
            new_name = name
            while new_name in taken or (new_name != name and new_name in self.columns):
                new_name = f"input_{new_name}"
            carried[new_name] = value
        return carried
