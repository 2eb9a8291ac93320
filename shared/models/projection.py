"""What a block says of its matrices, for those who load them, adapt them or count them."""

from enum import Enum, auto
from typing import NamedTuple


class Split(Enum):
    """How tensor parallelism divides a projection."""

    OUTPUTS = auto()  # A rank has some of the outputs of each segment (column parallel).
    INPUTS = auto()  # A rank has some of the inputs, and the ranks' results are summed (row parallel).
    NONE = auto()


class Projection(NamedTuple):
    """One matmul. The checkpoint may hold it as several segments that take the same input, such as Q, K and V."""

    inputs: int
    segments: dict[str, int]  # Each segment's number of outputs, by its name within the layer.
    split: Split
    bias: bool = False

    @property
    def num_parameters(self) -> int:
        return self.inputs * sum(self.segments.values())
