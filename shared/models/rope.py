"""Rotary position embeddings as config.json sets them, in one form whatever the spelling."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.config_values import ConfigValues, count, number, switch

if TYPE_CHECKING:
    from torch import Tensor

ROPE_POSITIONS = "rope positions"
"""The key of the step input that binds `RopePositions`. Without it, a token is rotated by its index."""

NUM_AXES = 3  # M-RoPE's are time, height and width; see `mrope`.


class RopeKind(StrEnum):
    """How the frequencies are scaled. The values are those of config.json, and they enter the page keys."""

    DEFAULT = "default"
    LINEAR = "linear"
    LLAMA3 = "llama3"
    YARN = "yarn"
    PROPORTIONAL = "proportional"  # The frequencies are those of the whole head, but only the fastest of them turn.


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
    fraction: float = 1.0  # The share of a head's dimensions that turn.

    def width(self, head_dim: int) -> int:
        """How many leading dimensions of a head are rotated. The first half of them is paired with the second."""
        return head_dim if self.kind is RopeKind.PROPORTIONAL else int(head_dim * self.fraction)


class RopePositions(NamedTuple):
    """The positions by which a step's tokens are rotated, on the device."""

    positions: "Tensor"  # int32 [tokens], or with `axes` [axes × tokens].
    axes: "Tensor | None"  # int64 [frequencies]: the axis by which each turns. None if all axes agree in this step.

    def rotation(self, rotations: Callable[["Tensor"], "Tensor"]) -> "Tensor":
        """[tokens, 2, frequencies]. `rotations` gives that for any positions on one axis."""
        rotation = rotations(self.positions)
        if self.axes is None:
            return rotation
        by_axis = rotation.unflatten(0, (NUM_AXES, -1))
        return by_axis.gather(0, self.axes.expand(by_axis[:1].shape))[0]


def parse_rope(settings: ConfigValues, default_theta: float, context: int) -> Rope:
    """Reads a `rope_parameters` or `rope_scaling` object."""
    if (fraction := number(settings, "partial_rotary_factor", 1)) > 1:
        raise ValueError(f"partial_rotary_factor is {fraction}, which is more than 1")
    return dataclasses.replace(_parse_scaling(settings, default_theta, context), fraction=fraction)


def _parse_scaling(settings: ConfigValues, default_theta: float, context: int) -> Rope:
    kind = settings.get("rope_type") or settings.get("type") or RopeKind.DEFAULT
    theta = number(settings, "rope_theta", default_theta)
    original = count(settings, "original_max_position_embeddings", context)
    if kind in (RopeKind.DEFAULT, "mrope"):  # M-RoPE has other positions, and the same frequencies.
        return Rope(RopeKind.DEFAULT, theta)
    if kind == RopeKind.LINEAR:
        return Rope(RopeKind.LINEAR, theta, factor=number(settings, "factor"))
    if kind == RopeKind.PROPORTIONAL:
        return Rope(RopeKind.PROPORTIONAL, theta, factor=number(settings, "factor", 1))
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
    raise StartupError(f"RoPE scaling {kind!r} is not supported; linear, llama3, yarn and proportional are")


def _yarn_amplitude(settings: ConfigValues, factor: float) -> float:
    if settings.get("attention_factor") is not None:
        return number(settings, "attention_factor")
    growth = 0.1 * math.log(max(factor, 1.0))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + growth * number(settings, "mscale")) / (1 + growth * number(settings, "mscale_all_dim"))
    return 1 + growth
