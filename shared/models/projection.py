"""What a block says of its matrices, for those who load them, adapt them or count them."""

from collections.abc import Mapping
from enum import Enum, auto
from types import MappingProxyType
from typing import NamedTuple


class Split(Enum):
    """How tensor parallelism divides a projection."""

    OUTPUTS = auto()  # A rank has some of the outputs of each segment (column parallel).
    INPUTS = auto()  # A rank has some of the inputs, and the ranks' results are summed (row parallel).
    NONE = auto()  # Every rank has the whole of it.


class Piece(NamedTuple):
    """Neighbouring outputs of one segment."""

    segment: str
    rows: slice

    @property
    def width(self) -> int:
        return self.rows.stop - self.rows.start


class Shard(NamedTuple):
    """One rank's part of a projection. Its outputs are those of its pieces, one after another."""

    columns: slice
    pieces: list[Piece]

    @property
    def inputs(self) -> int:
        return self.columns.stop - self.columns.start

    @property
    def outputs(self) -> int:
        return sum(piece.width for piece in self.pieces)


class Projection(NamedTuple):
    """One matmul. The checkpoint may hold it as several segments that take the same input, such as Q, K and V."""

    inputs: int
    segments: dict[str, int]  # Each segment's number of outputs, by its name within the layer.
    split: Split
    bias: bool = False
    # The number of heads of those segments that may have fewer than there are ranks. Neighbours then share a head.
    heads: Mapping[str, int] = MappingProxyType({})
    # The widths of the sections of those segments that join several, each of which is divided among the ranks.
    sections: Mapping[str, tuple[int, ...]] = MappingProxyType({})

    @property
    def num_parameters(self) -> int:
        return self.inputs * sum(self.segments.values())

    def shard(self, rank: int, num_ranks: int) -> Shard:
        pieces = []
        for segment, outputs in self.segments.items():
            shares = min(num_ranks, self.heads.get(segment, num_ranks)) if self.split is Split.OUTPUTS else 1
            first = 0
            for width in self.sections.get(segment, (outputs,)):
                pieces.append(Piece(segment, _share(first, width, rank * shares // num_ranks, shares)))
                first += width
        columns = _share(0, self.inputs, rank, num_ranks) if self.split is Split.INPUTS else slice(0, self.inputs)
        return Shard(columns, pieces)


def _share(first: int, width: int, index: int, shares: int) -> slice:
    return slice(first + width * index // shares, first + width * (index + 1) // shares)
