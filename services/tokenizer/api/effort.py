"""Whether a model thinks, how hard and for how long, as every protocol says it."""

import typing
from typing import Literal

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.requests.sampling import INT32_MAX
from kvrelay.shared.errors import invalid

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def thinking_and_effort(switch: bool | None, effort: str | None) -> tuple[bool | None, str | None]:
    """The values of `Chat.thinking` and `Chat.reasoning_effort`. An effort decides only if there is no switch."""
    if effort is None:
        return switch, None
    if effort not in typing.get_args(Effort):
        raise invalid(f"reasoning_effort must be one of {', '.join(typing.get_args(Effort))}", "reasoning_effort")
    thinking = effort != "none" if switch is None else switch
    return thinking, effort if thinking and effort != "none" else None


def thinking_budget(given: int | None, param: str) -> int | None:
    """The value of `Options.thinking_budget`. Other servers take -1 for no limit."""
    limits.check_range(given, -1, INT32_MAX, param)
    return None if given == -1 else given
