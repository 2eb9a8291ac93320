"""What the load generator needs of a server's protocol."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvrelay.bench.workloads import Request

TIERS = ("device", "memory", "backend", "handoff", "computed")


@dataclass
class Result:
    """What came of one request. Times are `time.monotonic()`, which all processes of a machine share."""

    prompt_tokens: int
    output_tokens: int  # This many were asked for.
    sent: float = 0.0
    ended: float = 0.0
    # When each message that had tokens arrived, and how many tokens it had.
    times: list[float] = field(default_factory=list)
    counts: list[float] = field(default_factory=list)
    cached_tokens: int | None = None  # It stays None if the server does not say.
    sources: dict[str, int] = field(default_factory=dict)  # The prompt's tokens, by the tier that held them.
    error: str | None = None


@dataclass(frozen=True)
class ServedModel:
    name: str
    vocab_size: int | None = None
    max_model_len: int | None = None
    adapters: tuple[str, ...] = ()


class ReportedUsage(NamedTuple):
    """The tokens that the server says it handled."""

    prompt_tokens: int
    output_tokens: int


class TargetError(Exception):
    """The server refused a request, or broke off."""


class Target(Protocol):
    """A connection to the server that is measured. Requests are encoded ahead, so that this is not timed."""

    async def describe(self) -> ServedModel:
        """Also opens the connection, so that no timed request pays for that."""

    def encode(self, request: Request) -> bytes: ...

    async def stream(self, payload: bytes, result: Result) -> ReportedUsage | None:
        """Records the answer in `result`. Raises TargetError if there is none."""

    async def aclose(self) -> None: ...
