"""The decoder's operations as Triton kernels, under the names and signatures of their `twins`."""

from kvrelay.shared.kernels.triton.attention import attend, tile_shapes
from kvrelay.shared.kernels.triton.elementwise import add_norm, embed, gate, rotate_and_store, rotations
from kvrelay.shared.kernels.triton.launch import compile_only
from kvrelay.shared.kernels.triton.matmul import gated_linear, linear

__all__ = [
    "add_norm",
    "attend",
    "compile_only",
    "embed",
    "gate",
    "gated_linear",
    "linear",
    "rotate_and_store",
    "rotations",
    "tile_shapes",
]
