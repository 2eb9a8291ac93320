"""What every format of experts offers, and a layer's experts as blocks hand them to kernels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.routing import SwigluClamp


class StackShape(NamedTuple):
    experts: int
    outputs: int
    inputs: int


class Matrices(ABC):
    """Owns one projection of all of a rank's experts. Each format has a `store`, which fills some of it in place."""

    def __init__(self, shape: StackShape) -> None:
        self.shape = shape
        self.bias: Tensor | None = None  # [experts, outputs]

    @abstractmethod
    def dequantized(self, expert: int) -> Tensor:
        """[outputs, inputs]"""


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertWeights:
    """One rank's experts of one layer. The shared ones, if they run with the others, come last."""

    gate_up: Matrices  # Each has the gate's outputs, and then the up projection's.
    down: Matrices
    activation: Activation
    clamp: SwigluClamp | None = None
