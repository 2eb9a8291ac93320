"""Rotary position embeddings: their settings in one canonical form, and the frequencies that follow."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.config_values import Settings, count, number, switch

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Rope:
    kind: str  # default, linear, llama3 or yarn
    theta: float
    factor: float = 1.0
    original_context: int = 0
    # Dimensions that turn fewer than `slow_turns` times over the original context are slowed by `factor`, those that
    # turn more than `fast_turns` times are left alone, and those between are blended.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    whole_dimensions: bool = False  # YaRN rounds the ends of the blend outwards
    amplitude: float = 1.0  # multiplies cos and sin

    def canonical(self) -> str:
        """Part of stored page keys: the same settings must always give the same text."""
        numbers = (self.theta, self.factor, self.original_context, self.slow_turns, self.fast_turns, self.amplitude)
        return " ".join([self.kind, *(f"{number:.12g}" for number in numbers), str(int(self.whole_dimensions))])

    def frequencies(self, head_dim: int) -> "torch.Tensor":
        """Radians per position, [head_dim / 2]. In float32 throughout, as the models were trained."""
        import torch  # the front door reads configs, and need not pay for this import

        base = 1.0 / self.theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
        if self.kind == "llama3":
            turns = self.original_context * base / (2 * math.pi)
            kept = ((turns - self.slow_turns) / (self.fast_turns - self.slow_turns)).clamp(0, 1)
        elif self.kind == "yarn":
            first, last = (
                head_dim * math.log(self.original_context / (turns * 2 * math.pi)) / (2 * math.log(self.theta))
                for turns in (self.fast_turns, self.slow_turns)
            )
            if self.whole_dimensions:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_dim - 1)
            kept = 1 - ((torch.arange(head_dim // 2) - first) / (last - first or 0.001)).clamp(0, 1)
        else:
            return base / self.factor
        return base / self.factor * (1 - kept) + base * kept


def parse_rope(settings: Settings, default_theta: float, context: int) -> Rope:
    """Reads a `rope_parameters` or `rope_scaling` object."""
    kind = settings.get("rope_type") or settings.get("type") or "default"
    theta = number(settings, "rope_theta", default_theta)
    original = count(settings, "original_max_position_embeddings", context)
    if settings.get("partial_rotary_factor") not in (None, 1):
        raise StartupError("partial rotary embeddings are not supported")
    if kind == "default":
        return Rope(kind, theta)
    if kind == "linear":
        return Rope(kind, theta, number(settings, "factor"))
    if kind == "llama3":
        slow, fast = number(settings, "low_freq_factor"), number(settings, "high_freq_factor")
        if fast < slow:
            raise ValueError("high_freq_factor is less than low_freq_factor")
        return Rope(kind, theta, number(settings, "factor"), original, slow, fast)
    if kind == "yarn":
        factor = number(settings, "factor", context / original)
        slow, fast = number(settings, "beta_slow", 1), number(settings, "beta_fast", 32)
        whole = switch(settings, "truncate", True)
        return Rope(kind, theta, factor, original, slow, fast, whole, _yarn_amplitude(settings, factor))
    raise StartupError(f"RoPE scaling {kind!r} is not supported; linear, llama3 and yarn are")


def _yarn_amplitude(settings: Settings, factor: float) -> float:
    if settings.get("attention_factor") is not None:
        return number(settings, "attention_factor")
    growth = 0.1 * math.log(max(factor, 1.0))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + growth * number(settings, "mscale")) / (1 + growth * number(settings, "mscale_all_dim"))
    return 1 + growth
