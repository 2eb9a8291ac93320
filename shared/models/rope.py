"""Rotary position embeddings as config.json sets them, in one form whatever the spelling."""

import math
from dataclasses import dataclass
from enum import StrEnum

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.config_values import Settings, count, number, switch


class RopeKind(StrEnum):
    """How the frequencies are scaled. The values are those of config.json, and they enter the page keys."""

    DEFAULT = "default"
    LINEAR = "linear"
    LLAMA3 = "llama3"
    YARN = "yarn"


@dataclass(frozen=True)
class Rope:
    """One layer's rotary embeddings. Its fields enter the page keys, so a new one goes last and has a default."""

    kind: RopeKind
    theta: float
    factor: float = 1.0
    original_context: int = 0
    # Dimensions that turn fewer than `slow_turns` times over the original context are slowed by `factor`, those that
    # turn more than `fast_turns` times are left alone, and those between are blended.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    whole_dimensions: bool = False  # YaRN rounds the ends of the blend outwards.
    amplitude: float = 1.0  # It multiplies cos and sin.


def parse_rope(settings: Settings, default_theta: float, context: int) -> Rope:
    """Reads a `rope_parameters` or `rope_scaling` object."""
    kind = settings.get("rope_type") or settings.get("type") or RopeKind.DEFAULT
    theta = number(settings, "rope_theta", default_theta)
    original = count(settings, "original_max_position_embeddings", context)
    if settings.get("partial_rotary_factor") not in (None, 1):
        raise StartupError("partial rotary embeddings are not supported")
    if kind == RopeKind.DEFAULT:
        return Rope(RopeKind.DEFAULT, theta)
    if kind == RopeKind.LINEAR:
        return Rope(RopeKind.LINEAR, theta, factor=number(settings, "factor"))
    if kind == RopeKind.LLAMA3:
        slow, fast = number(settings, "low_freq_factor"), number(settings, "high_freq_factor")
        if fast < slow:
            raise ValueError("high_freq_factor is less than low_freq_factor")
        factor = number(settings, "factor")
        return Rope(RopeKind.LLAMA3, theta, factor=factor, original_context=original, slow_turns=slow, fast_turns=fast)
    if kind == RopeKind.YARN:
        factor = number(settings, "factor", context / original)
        return Rope(
            RopeKind.YARN,
            theta,
            factor=factor,
            original_context=original,
            slow_turns=number(settings, "beta_slow", 1),
            fast_turns=number(settings, "beta_fast", 32),
            whole_dimensions=switch(settings, "truncate", True),
            amplitude=_yarn_amplitude(settings, factor),
        )
    raise StartupError(f"RoPE scaling {kind!r} is not supported; linear, llama3 and yarn are")


def _yarn_amplitude(settings: Settings, factor: float) -> float:
    if settings.get("attention_factor") is not None:
        return number(settings, "attention_factor")
    growth = 0.1 * math.log(max(factor, 1.0))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + growth * number(settings, "mscale")) / (1 + growth * number(settings, "mscale_all_dim"))
    return 1 + growth
