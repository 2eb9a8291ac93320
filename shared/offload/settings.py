"""When pages go to the store, and how long a request waits for stored ones."""

from dataclasses import dataclass

from kvrelay.shared.rpc.settings import default_address
from kvrelay.shared.settings import address_or_none, seconds, setting, within


@dataclass(frozen=True, kw_only=True)
class TierSettings:
    store: str = setting(
        default_address("cache-store"), "The cache store, or `none`.", parse=address_or_none, metavar="HOST:PORT"
    )
    write_policy: str = setting(
        "write_through",
        "When a page goes to the store: once made, once reused, or when the device evicts it.",
        choices=("write_through", "write_through_selective", "write_back"),
    )
    prefetch_policy: str = setting(
        "adaptive",
        "How long a request waits for stored pages: while that beats computing them, not at all, "
        "until they are in, or for --prefetch-timeout.",
        choices=("adaptive", "best_effort", "wait_complete", "timeout"),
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
