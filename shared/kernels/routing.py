"""How a router chooses experts, as blocks describe it to kernels. Blocks import these records without torch."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Scoring(StrEnum):
    """What turns a token's logits into its experts' scores."""

    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"


class ExpertGroups(NamedTuple):
    """The experts form `count` equal groups of neighbours, and a token chooses only within its `kept` best groups."""

    count: int
    kept: int
    ranked_by: int  # A group's score is the sum of this many of its best scores: 1 in DeepSeek V2, and 2 in V3.


@dataclass(frozen=True, slots=True, kw_only=True)
class RouterArgs:
    """The constants of one layer's router. Its tensors are float32 [experts]."""

    top_k: int
    renormalize: bool
    scoring: Scoring = Scoring.SOFTMAX
    groups: ExpertGroups | None = None
    choice_bias: Tensor | None = None  # It is added to the scores for the choice, and not for the weights.
    scale: float = 1.0  # It multiplies the weights, after any renormalizing.
    expert_scales: Tensor | None = None  # So do these.
