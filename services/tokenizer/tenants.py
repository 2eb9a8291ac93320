"""Each tenant's weight, limits and usage. Limits hold for one front door, since front doors do not know each other."""

import math
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from prometheus_client import CollectorRegistry, Counter, Gauge

from kvrelay.shared.errors import Code, RequestError, StartupError, invalid
from kvrelay.shared.request import Owner
from kvrelay.shared.settings import setting, within

DEFAULT_TENANT = ""
TENANT_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)

MAX_LABELLED_TENANTS = 1000
# No tenant can have one of these labels as its name.
_DEFAULT_LABEL = "(default)"
_OVERFLOW_LABEL = "(other)"


def _per_tenant(number: Callable[[str], float]) -> Callable[[str], str]:
    """A parser of `NAME=NUMBER`, or of a bare number for every tenant that is not named."""

    def parse(text: str) -> str:
        name, equals, value = text.rpartition("=")
        if equals and not TENANT_NAME.fullmatch(name):
            raise ValueError("expected a number, or NAME=NUMBER with a name from --tenant-key")
        number(value)
        return text

    return parse


@dataclass(frozen=True, kw_only=True)
class TenantSettings:
    tenant_weight: tuple[str, ...] = setting(
        (),
        "Tenants' shares of busy workers, 1 each by default. A bare number is for all tenants that are not named.",
        parse=_per_tenant(within(0.001, 1000, kind=float)),
        metavar="[NAME=]W[,…]",
    )
    tenant_max_sequences: tuple[str, ...] = setting(
        (),
        "The most sequences that a tenant may have in flight on one front door. 0 is no limit.",
        parse=_per_tenant(within(0, 10**9)),
        metavar="[NAME=]N[,…]",
    )
    tenant_tokens_per_minute: tuple[str, ...] = setting(
        (),
        "The prompt and output tokens that a tenant may use a minute on one front door. 0 is no limit.",
        parse=_per_tenant(within(0, 10**15)),
        metavar="[NAME=]N[,…]",
    )


class _PerTenant:
    """The numbers that one flag gives."""

    def __init__(self, entries: tuple[str, ...], flag: str, default: float) -> None:
        self.by_name: dict[str, float] = {}
        for entry in entries:
            name, _, value = entry.rpartition("=")
            if name in self.by_name:
                raise StartupError(f"{flag} gives two values for {name or 'the tenants that it does not name'}")
            self.by_name[name] = float(value)
        self._for_others = self.by_name.pop("", default)

    def __getitem__(self, name: str) -> float:
        return self.by_name.get(name, self._for_others)


class _TokenBucket:
    """Holds a minute's tokens at most. It can go into debt, since nobody knows ahead how long an answer will be."""

    def __init__(self, per_minute: int) -> None:
        self.per_minute = per_minute
        self._balance = float(per_minute)
        self._refilled_at = monotonic()

    def take(self, num_tokens: int) -> None:
        self._refill()
        self._balance -= num_tokens

    def seconds_until_one_token(self) -> float:
        self._refill()
        return max(0.0, 1 - self._balance) * 60 / self.per_minute

    def _refill(self) -> None:
        now = monotonic()
        self._balance = min(self.per_minute, self._balance + (now - self._refilled_at) * self.per_minute / 60)
        self._refilled_at = now


class _Families:
    """The metrics that have a tenant among their labels."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.tokens = Counter("kvrelay_tenant_tokens_total", "Tokens used.", ["tenant", "kind"], registry=registry)
        self.requests = Counter("kvrelay_tenant_requests_total", "Requests that ended.", ["tenant"], registry=registry)
        self.limited = Counter(
            "kvrelay_tenant_limited_total", "Requests that a limit refused.", ["tenant", "limit"], registry=registry
        )
        self.sequences = Gauge("kvrelay_tenant_sequences", "Sequences in flight.", ["tenant"], registry=registry)


class Tenant:
    """One tenant's account: what it has in flight and what it has spent. Only the event loop may use it."""

    def __init__(
        self, name: str, *, weight: float, max_sequences: int, tokens_per_minute: int, label: str, families: _Families
    ) -> None:
        self.name = name
        self._weight = weight
        self._max_sequences = max_sequences
        self._num_sequences = 0
        self._bucket = _TokenBucket(tokens_per_minute) if tokens_per_minute else None
        self._tokens = {
            kind: families.tokens.labels(label, kind) for kind in ("prompt", "cached", "completion", "embedded")
        }
        self._requests = families.requests.labels(label)
        self._limited_by_sequences = families.limited.labels(label, "sequences")
        self._limited_by_tokens = families.limited.labels(label, "tokens")
        self._sequences = families.sequences.labels(label)

    def new_owner(self) -> Owner:
        """The owner of all the sequences of one client request."""
        return Owner(tenant=self.name, weight=self._weight, job=secrets.randbits(64))

    def reserve_sequences(self, count: int) -> None:
        """Raises RequestError, and reserves none, if they do not all fit."""
        if limit := self._max_sequences:
            if count > limit:
                # Waiting would never help, so this is not a status that clients retry.
                self._limited_by_sequences.inc()
                raise invalid(f"the request has {count} sequences, and its tenant may have {limit} in flight", "n")
            if self._num_sequences + count > limit:
                self._limited_by_sequences.inc()
                message = f"this tenant has {self._num_sequences} sequences in flight, and may have {limit}"
                raise RequestError(Code.RESOURCE_EXHAUSTED, message, retry_after=1)
        self._num_sequences += count
        self._sequences.inc(count)

    def release_sequences(self, count: int) -> None:
        self._num_sequences -= count
        self._sequences.dec(count)

    def check_token_rate(self) -> None:
        """Raises RequestError while the tenant has no token left to spend."""
        if self._bucket and (seconds := math.ceil(self._bucket.seconds_until_one_token())):
            self._limited_by_tokens.inc()
            message = f"this tenant has used its {self._bucket.per_minute} tokens a minute; try again in {seconds} s"
            raise RequestError(Code.RESOURCE_EXHAUSTED, message, retry_after=seconds)

    def spend_tokens(self, count: int) -> None:
        """A negative count gives back tokens that were spent on work that was never done."""
        if self._bucket:
            self._bucket.take(count)

    def record_request(self, *, prompt: int, cached: int, completion: int, embedded: int) -> None:
        """Exports the tokens of a request that has ended."""
        self._requests.inc()
        for kind, count in {"prompt": prompt, "cached": cached, "completion": completion, "embedded": embedded}.items():
            if count:
                self._tokens[kind].inc(count)


class Tenants:
    """Opens each tenant's account at its first request. Names come from the operator's keys, never from a caller."""

    def __init__(self, settings: TenantSettings, registry: CollectorRegistry) -> None:
        self._weights = _PerTenant(settings.tenant_weight, "--tenant-weight", 1)
        self._max_sequences = _PerTenant(settings.tenant_max_sequences, "--tenant-max-sequences", 0)
        self._tokens_per_minute = _PerTenant(settings.tenant_tokens_per_minute, "--tenant-tokens-per-minute", 0)
        self._families = _Families(registry)
        self._accounts: dict[str, Tenant] = {}
        self.get(DEFAULT_TENANT)

    @property
    def configured_names(self) -> set[str]:
        """The tenants that a weight or a limit names."""
        return {*self._weights.by_name, *self._max_sequences.by_name, *self._tokens_per_minute.by_name}

    def get(self, name: str) -> Tenant:
        if name not in self._accounts:
            has_own_label = len(self._accounts) <= MAX_LABELLED_TENANTS
            self._accounts[name] = Tenant(
                name,
                weight=self._weights[name],
                max_sequences=int(self._max_sequences[name]),
                tokens_per_minute=int(self._tokens_per_minute[name]),
                label=(name or _DEFAULT_LABEL) if has_own_label else _OVERFLOW_LABEL,
                families=self._families,
            )
        return self._accounts[name]
