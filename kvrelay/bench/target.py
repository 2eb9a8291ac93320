"""What the load generator needs of a server's protocol."""

from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.bench.workloads import Request

TIERS = ("device", "memory", "backend", "handoff", "computed")


@dataclass
class Result:
    """What came of one request. Times are `time.monotonic()`, which all processes of a machine share."""

    prompt_tokens: int
    output_tokens: int  # as asked for
    sent: float = 0.0
    ended: float = 0.0
    times: list[float] = field(default_factory=list)  # of each message that had tokens
    counts: list[float] = field(default_factory=list)  # the tokens in each
    cached_tokens: int | None = None  # None where the server does not say
    sources: dict[str, int] = field(default_factory=dict)  # prompt tokens by tier
    error: str | None = None


@dataclass(frozen=True)
class ServedModel:
    name: str
    vocab_size: int | None = None
    max_model_len: int | None = None
    adapters: tuple[str, ...] = ()


class TargetError(Exception):
    """The server refused a request, or broke off."""


class Target(Protocol):
    async def describe(self) -> ServedModel:
        """Also opens the connection, so that no timed request pays for that."""

    def encode(self, request: Request) -> bytes: ...

    async def stream(self, payload: bytes, result: Result) -> tuple[int, int] | None:
        """Records the answer in `result`. Returns the prompt and output tokens that the server says it handled."""

    async def aclose(self) -> None: ...
