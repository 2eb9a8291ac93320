# mypy: allow-untyped-defs
"""The kernel behind `pinned_copy`."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 256


@triton.jit(do_not_specialize=["target", "source", "count"])
def _copy_words(target, source, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.load(source + offsets, offsets < count), offsets < count)


def copy_words(target: Tensor, source: Tensor) -> None:
    _copy_words[(-(-len(source) // _BLOCK),)](target, source, len(source), _BLOCK)
