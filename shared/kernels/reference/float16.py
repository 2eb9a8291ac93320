"""Float32 matmuls on the CPU over weights that are kept in float16.

Decoding is bound by reading the weights, and most checkpoints have only 16 bits a weight. FBGEMM widens them in its
registers, so the arithmetic stays float32 and needs no half-precision units.
"""

from typing import Any

import torch
from torch import Tensor

_HAS_FBGEMM = "fbgemm" in torch.backends.quantized.supported_engines  # That is x86-64 with AVX2.
# Float16 drops the last bits of a bfloat16 weight below 2^-17. No weight may move by more than this share of the
# largest, which is about what float32's own rounding does to a sum.
_TOLERANCE = 2.0**-21
_CHECKED_ROWS = 1024  # So many are compared at a time, which bounds the memory that it takes.
# This is the operator without its Python wrappers, which choose among overloads on each call.
_matmul: Any = torch.ops.quantized.linear_dynamic_fp16.default._op if _HAS_FBGEMM else None


class Float16Matrix:
    """Owns a float32 weight, [outputs, inputs], in float16 and in FBGEMM's layout.

    FBGEMM reads a matrix once for every six tokens. So one that outgrows the cache is best kept in blocks of rows.
    """

    def __init__(self, weight: Tensor, block_rows: int | None = None) -> None:
        blocks = weight.split(block_rows or len(weight))
        self._blocks = [torch.ops.quantized.linear_prepack_fp16(block, None) for block in blocks]

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        # Otherwise torch asks the packed weight for `__torch_function__`, which throws a C++ exception on each call.
        with torch._C.DisableTorchFunctionSubclass():
            if len(self._blocks) == 1:
                result = _matmul(x, self._blocks[0])
            else:
                result = torch.cat([_matmul(x, block) for block in self._blocks], -1)
        return result if bias is None else result.add_(bias)

    def to_dense(self) -> Tensor:
        return torch.cat([torch.ops.quantized.linear_unpack_fp16(block)[0] for block in self._blocks])


def narrowed(weight: Tensor, block_rows: int | None = None) -> Tensor | Float16Matrix:
    """The weight in float16 if it is float32, on a CPU that gains by it, and loses nothing. Otherwise itself."""
    if not (_HAS_FBGEMM and weight.is_cpu and weight.dtype == torch.float32 and weight.numel()):
        return weight
    lowest, highest = weight.aminmax()
    allowed = _TOLERANCE * max(-lowest, highest)
    fits = all((rows.half() - rows).abs_().max() <= allowed for rows in weight.split(_CHECKED_ROWS))
    return Float16Matrix(weight, block_rows) if fits else weight
