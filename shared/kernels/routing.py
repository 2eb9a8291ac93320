"""How experts are chosen and gated, as blocks describe it to kernels. Blocks import these without torch."""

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
    """The experts form a `number` of equal groups of neighbours, and a token chooses within its `kept` best."""

    number: int
    kept: int
    ranked_by: int  # A group's score is the sum of this many of its best scores: 1 in DeepSeek V2, and 2 in V3.


class SwigluClamp(NamedTuple):
    """gpt-oss's gating: g × sigmoid(alpha × g) × (u + 1), where the gate g is at most `limit`, and so is |u|."""

    limit: float
    alpha: float


@dataclass(frozen=True, slots=True, kw_only=True)
class RouterArgs:
    """The constants of one layer's router."""

    num_experts: int  # The shared ones are not counted.
    top_k: int
    renormalize: bool
    scoring: Scoring = Scoring.SOFTMAX
    groups: ExpertGroups | None = None
    choice_bias: Tensor | None = None  # float32 [experts]. It is added to the scores for the choice alone.
    scale: float = 1.0  # It multiplies the weights, after any renormalizing.
    expert_scales: Tensor | None = None  # float32 [experts]. So do these.
    num_shared: int = 0  # Every token also goes to so many experts, whose ids follow the others'.
    gates_shared: bool = False  # Their weight is not 1, but the sigmoid of the logit that follows the experts'.
    part: range | None = None  # The experts that this rank has, unless it has a shard of each. Their ids start at 0.
    usage: Tensor | None = None  # The layer's counts; see `expert_usage`.

    @property
    def num_slots(self) -> int:
        """The experts that one token goes to."""
        return self.top_k + self.num_shared

    @property
    def num_own(self) -> int:
        """The routed experts that this rank has."""
        return self.num_experts if self.part is None else len(self.part)
