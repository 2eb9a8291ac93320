"""A worker's role, as the launcher, the front door and the worker itself all name it."""

from enum import StrEnum


class Role(StrEnum):
    """The values are also the workers' commands, and the words of heartbeats, logs and metrics."""

    PREFILL = "prefill"
    DECODE = "decode"
