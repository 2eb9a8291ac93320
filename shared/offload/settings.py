"""When pages go to the store, and how long a request waits for stored ones."""

from dataclasses import dataclass
from enum import StrEnum

from kvrelay.shared.rpc.settings import default_address
from kvrelay.shared.settings import address_or_none, seconds, setting, within


class WritePolicy(StrEnum):
    WRITE_THROUGH = "write_through"
    WRITE_THROUGH_SELECTIVE = "write_through_selective"
    WRITE_BACK = "write_back"


class PrefetchPolicy(StrEnum):
    ADAPTIVE = "adaptive"
    BEST_EFFORT = "best_effort"
    WAIT_COMPLETE = "wait_complete"
    TIMEOUT = "timeout"


@dataclass(frozen=True, kw_only=True)
class TierSettings:
    store: str = setting(
        default_address("cache-store"), "The cache store, or `none`.", parse=address_or_none, metavar="HOST:PORT"
    )
    write_policy: WritePolicy = setting(
        WritePolicy.WRITE_THROUGH,
        "When a page goes to the store: once made, once reused, or when the device evicts it.",
        choices=tuple(WritePolicy),
    )
    prefetch_policy: PrefetchPolicy = setting(
        PrefetchPolicy.ADAPTIVE,
        "How long a request waits for stored pages: while that beats computing them, not at all, "
        "until they are in, or for --prefetch-timeout.",
        choices=tuple(PrefetchPolicy),
    )
    prefetch_timeout: float = setting(2.0, "Seconds that the `timeout` policy waits.", parse=seconds)
    prefetch_slack: float | None = setting(
        None,
        "Seconds that the `adaptive` policy lets loading fall behind computing. By default 0.5, or 0.15 on CUDA.",
        parse=seconds,
    )
    prefetch_threshold: int = setting(1, "The fewest stored pages that are worth pulling.", parse=within(1))
    prefetch_fraction: float = setting(
        0.5, "The share of the pool that pages pulled for waiting requests may hold.", parse=within(0, 1, float)
    )

    @property
    def first_lookup_seconds(self) -> float:
        """How long the backend may hold up the answer about the arena. The rest of the slack is for the store."""
        return (self.prefetch_slack or 0) / 5
