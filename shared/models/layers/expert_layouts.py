"""The ways in which checkpoints hold a layer's router and experts, and where a rank's shard lies in each."""

from collections.abc import Iterator
from typing import NamedTuple

from kvrelay.shared.models.expert_projection import ExpertPiece

_WEIGHTS_PER_PIECE = 1 << 24  # Stacks are read a few experts at a time, since repacking takes several times the room.


class ExpertShard(NamedTuple):
    """A rank's part of a layer's experts: some of the experts, or some of each one's inner size."""

    num_experts: int
    hidden_size: int
    inner_size: int
    experts: range
    inner: range


class Pieces(NamedTuple):
    """What the experts' two projections are read from."""

    gate_up: list[ExpertPiece]
    down: list[ExpertPiece]


class SeparateExperts(NamedTuple):
    """The modules of a checkpoint that has tensors for each expert. `{}` stands for the expert's number."""

    router: str
    gate: str
    up: str
    down: str

    @property
    def identifying_tensors(self) -> list[str]:
        """A checkpoint in this layout has one of these tensors, whatever its format."""
        return [f"{self.down.format(0)}.{name}" for name in ("weight", "qweight", "weight_packed")]

    def modules(self) -> tuple[str, str]:
        """The names that the formats of the two projections go by."""
        return self.gate.format(0), self.down.format(0)

    def pieces(self, shard: ExpertShard) -> Pieces:
        gate_up, down = [], []
        for place, expert in enumerate(shard.experts):
            names = self.gate.format(expert), self.up.format(expert), self.down.format(expert)
            own = mlp_pieces(names, shard.hidden_size, shard.inner_size, shard.inner, place)
            gate_up += own.gate_up
            down += own.down
        return Pieces(gate_up, down)


class StackedExperts(NamedTuple):
    """A router's module, and the tensors that hold [experts, gate and up, hidden] and [experts, hidden, inner]."""

    router: str
    gate_up: str
    down: str
    is_interleaved: bool = False  # The gate's outputs alternate with the up projection's, and do not precede them.
    is_transposed: bool = False  # Floats and fp8 have their inputs before their outputs.

    @property
    def identifying_tensors(self) -> list[str]:
        return [self.down, f"{self.down}_blocks"]

    def modules(self) -> tuple[str, str]:
        return self.gate_up, self.down

    def pieces(self, shard: ExpertShard) -> Pieces:
        experts, hidden, inner = shard.num_experts, shard.hidden_size, shard.inner_size
        first, last, width, all_hidden = shard.inner.start, shard.inner.stop, len(shard.inner), slice(0, hidden)
        gates, ups = slice(first, last), slice(inner + first, inner + last)
        if self.is_interleaved:
            gates, ups = slice(2 * first, 2 * last, 2), slice(2 * first + 1, 2 * last, 2)
        gate_up, down = [], []
        for own, destination in _runs(shard.experts, max(1, _WEIGHTS_PER_PIECE // (hidden * inner))):
            for source, rows in ((gates, slice(0, width)), (ups, slice(width, 2 * width))):
                shape, region = (experts, 2 * inner, hidden), (own, source, all_hidden)
                gate_up.append(ExpertPiece(self.gate_up, shape, region, destination, rows, self.is_transposed))
            shape, region = (experts, hidden, inner), (own, all_hidden, slice(first, last))
            down.append(ExpertPiece(self.down, shape, region, destination, all_hidden, self.is_transposed))
        return Pieces(gate_up, down)


def mlp_pieces(names: tuple[str, str, str], hidden: int, inner: int, own: range, place: int) -> Pieces:
    """The pieces that make the expert at `place` from some of the inner size of a gate, an up and a down module."""
    (gate, up, down), width = names, len(own)
    destination, all_hidden, own_inner = slice(place, place + 1), slice(0, hidden), slice(own.start, own.stop)
    return Pieces(
        gate_up=[
            ExpertPiece(gate, (inner, hidden), (own_inner, all_hidden), experts=destination, rows=slice(0, width)),
            ExpertPiece(
                up, (inner, hidden), (own_inner, all_hidden), experts=destination, rows=slice(width, 2 * width)
            ),
        ],
        down=[ExpertPiece(down, (hidden, inner), (all_hidden, own_inner), experts=destination, rows=all_hidden)],
    )


def _runs(experts: range, length: int) -> Iterator[tuple[slice, slice]]:
    """Runs of neighbouring experts, as slices of all experts and of these."""
    for place in range(0, len(experts), length):
        run = experts[place : place + length]
        yield slice(run.start, run.stop), slice(place, place + len(run))


Layout = SeparateExperts | StackedExperts

TRANSFORMERS_LAYOUT = StackedExperts("mlp.gate", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")
"""How transformers holds most families in memory, and saves them if told not to use their original format."""

PER_EXPERT_LAYOUT = SeparateExperts(
    router="mlp.gate", gate="mlp.experts.{}.gate_proj", up="mlp.experts.{}.up_proj", down="mlp.experts.{}.down_proj"
)
"""How Qwen, DeepSeek and GLM publish theirs."""

MIXTRAL_LAYOUT = SeparateExperts(
    router="block_sparse_moe.gate",
    gate="block_sparse_moe.experts.{}.w1",
    up="block_sparse_moe.experts.{}.w3",
    down="block_sparse_moe.experts.{}.w2",
)
