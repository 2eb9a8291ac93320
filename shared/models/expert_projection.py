"""What a block says of one projection of its experts, for the loader that fills it."""

from typing import NamedTuple

from kvrelay.shared.models.quantization.formats import Format


class ExpertPiece(NamedTuple):
    """A region of one of the checkpoint's matrices, or of a stack of them, and its place among a rank's experts."""

    name: str  # This is a module's name, or a stack's own.
    shape: tuple[int, ...]  # [outputs, inputs], or [experts, outputs, inputs] for a stack.
    region: tuple[slice, ...]  # It has a slice with both bounds for each dimension.
    experts: slice  # The region fills these of the rank's experts.
    rows: slice  # It fills these outputs of each of them.
    is_transposed: bool = False  # The checkpoint has floats or fp8 as [experts, inputs, outputs].

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3

    @property
    def is_interleaved(self) -> bool:
        """The piece is every other row."""
        return self.region[-2].step == 2

    @property
    def weight_name(self) -> str:
        return self.name if self.is_stack else f"{self.name}.weight"

    @property
    def bias_name(self) -> str:
        return f"{self.name}_bias" if self.is_stack else f"{self.name}.bias"


class ExpertProjection(NamedTuple):
    """The sizes are one rank's. Its shard of the inputs, and each piece's rows, keep the format's blocks whole."""

    experts: int
    outputs: int
    inputs: int
    format: Format | None
    pieces: list[ExpertPiece]
    bias: bool = False
    adds_bias: bool = True  # Where the ranks' results are summed, only one of them may.
