"""A tokenized request and its results, as the front door and the workers both hold them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from kvrelay.shared.errors import RequestError

MAX_TOP_LOGPROBS = 20
MAX_PIN_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How to choose tokens and when to stop. The front door has applied defaults and checked ranges."""

    max_tokens: int = 16  # output tokens in all, those made before a resume included
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int = 0  # unsigned, 64 bits
    choice: int = 0  # which of a request's n choices this is
    min_tokens: int = 0  # stop_token_ids cannot be drawn before this many tokens
    stop_token_ids: frozenset[int] = frozenset()  # the model's EOS ids too, unless they are ignored
    logprobs: int | None = None  # None is off; otherwise the drawn token's and this many of the best
    prompt_logprobs: int | None = None  # the same for each prompt token but the first
    grammar: str = ""  # in llguidance's format; empty is off


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter. A worker that lacks `id` reads it from `path`, and checks that the content matches."""

    id: str
    path: str


@dataclass(frozen=True, slots=True)
class Prompt:
    """Tokens, with everything else that their KV depends on."""

    token_ids: list[int]
    salt: bytes = b""  # the tenant's and the request's cache salt together
    adapter: Adapter | None = None
    # What cache.keys.prompt_keys has worked out, by key space.
    page_keys: dict[bytes, list[bytes]] = field(default_factory=dict, init=False, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Owner:
    """Whom a sequence is computed for. When work queues, tenants take turns, and so do the jobs of one tenant."""

    tenant: str = ""
    weight: float = 1.0  # of the tenant: twice the weight gets twice the tokens
    job: int = 0  # unsigned, 64 bits. The same for all prompts and choices of one client request.


@dataclass(frozen=True, slots=True)
class Request:
    """One sequence to generate. A request with n choices becomes n of these."""

    request_id: str  # for logs; need not be unique
    prompt: Prompt
    sampling: SamplingParams
    priority: int = 0  # among its tenant's requests, lower goes first
    output_token_ids: list[int] = field(default_factory=list)  # what an earlier worker generated
    traceparent: str = ""  # the span that work for it goes under; empty while tracing is off
    owner: Owner = Owner()


class Pooling(StrEnum):
    LAST = "last"
    MEAN = "mean"


class FinishReason(StrEnum):
    STOP = "stop"  # a stop token, which is the last of the output's tokens, or the grammar's end
    LENGTH = "length"


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """Log-probabilities under the model's own distribution, before temperature, penalties and masks."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]] = field(default_factory=list)  # best first


class Tier(StrEnum):
    """Where a page is cached. The values name fields of TokenSources, and are the words of metrics and admin calls."""

    DEVICE = "device"
    MEMORY = "memory"
    BACKEND = "backend"


@dataclass(slots=True)
class TokenSources:
    """Where a prompt's KV came from, in tokens. The fields sum to the prompt's length."""

    device: int = 0
    memory: int = 0
    backend: int = 0
    handoff: int = 0  # just made by a prefill worker, so no cache hit
    computed: int = 0

    @property
    def cached(self) -> int:
        return self.device + self.memory + self.backend


@dataclass(slots=True)
class Timing:
    """Where a request's time went, in seconds."""

    queue: float = 0.0
    prefill: float = 0.0
    pull: float = 0.0
    decode: float = 0.0


@dataclass(slots=True)
class Output:
    """What is new for one sequence. Its last output has `finish_reason` or `error`."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None  # one for each of token_ids, if asked for
    prompt_logprobs: Sequence[TokenLogprob] | None = None  # whole, in the first output; workers give PackedLogprobs
    sources: TokenSources | None = None  # in the first output
    timing: Timing | None = None  # in the first output; `decode` is left for the front door to measure
    finish_reason: FinishReason | None = None
    error: RequestError | None = None
