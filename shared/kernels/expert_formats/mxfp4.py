"""Experts in MXFP4: weight = e2m1 value × a power of two for each group of 32 inputs.

A code's four bits, put where a bfloat16 has its sign and the bits around its exponent's end, are its value × 2⁻¹²⁶.
So the bits of a half word's four codes are placed where shifts and masks bring them there:

    bit    15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
    code    0  3  3  1  3  3  2  0  0  0  1  1  1  2  2  2
    part    s  s  m  s  e  e  s  e  e  m  e  e  m  e  e  m

One multiplication then applies both 2¹²⁶ and the group's scale. For their product to fit a bfloat16, each row's
exponents are kept relative to its largest, and the rest is a scale for the row's result.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.shared.kernels.expert_formats.matrices import Matrices, StackShape
from kvrelay.shared.kernels.expert_formats.nibbles import empty_words, pack_words
from kvrelay.shared.kernels.packed import INPUT_BLOCK, unpack_int4

_GROUP = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # A code's highest bit is its sign.
EXPONENT_BIAS = 127
_TOP_EXPONENT = 254  # A row's largest exponent becomes this.
_CODE_EXPONENT = -126
# The bit that each bit of a half word goes to, where code i was nibble i.
_PLACES = (6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 13, 10, 11, 14)
_ORIGINS = tuple(_PLACES.index(bit) for bit in range(16))


class Mxfp4Matrices(Matrices):
    def __init__(self, shape: StackShape, device: torch.device) -> None:
        super().__init__(shape)
        self.values = empty_words(shape, device)
        self.exponents = self.values.new_empty(self.values.shape[:-1])  # A word has a byte for each group of a run.
        self.row_scales = torch.empty(shape.experts, shape.outputs, device=device)

    def store(self, experts: slice, rows: slice, codes: Tensor, exponents: Tensor) -> None:
        """`codes` is uint8 [experts, rows, inputs], and `exponents` is uint8 [experts, rows, groups], with the bias."""
        self.values[experts, :, rows] = _move_bits(pack_words(codes), _PLACES)
        largest = exponents.amax(-1, keepdim=True).int()
        relative = (exponents - largest + _TOP_EXPONENT).to(torch.uint8)
        padded = F.pad(relative, (0, -relative.shape[-1] % (INPUT_BLOCK // _GROUP))).contiguous()
        self.exponents[experts, :, rows] = padded.view(torch.int32).mT
        self.row_scales[experts, rows] = torch.exp2((largest[..., 0] - _TOP_EXPONENT - _CODE_EXPONENT).double())

    def dequantized(self, expert: int) -> Tensor:
        inputs = self.shape.inputs
        codes = unpack_int4(_move_bits(self.values[expert], _ORIGINS))[:, :inputs]
        table = torch.tensor([*MAGNITUDES, *(-each for each in MAGNITUDES)], device=codes.device)
        values = table[codes.int()].unflatten(1, (-1, _GROUP))
        exponents = self.exponents[expert].T.flatten().view(torch.uint8).view(len(values), -1)[:, : inputs // _GROUP]
        scales = torch.exp2(exponents.float() - EXPONENT_BIAS + _CODE_EXPONENT) * self.row_scales[expert, :, None]
        return (values * scales[..., None]).flatten(1)


def _move_bits(words: Tensor, places: tuple[int, ...]) -> Tensor:
    """In each half of the words, bit b becomes bit `places[b]`."""
    return _move_table(places, words.device)[words.contiguous().view(torch.uint16).int()].view(torch.int32)


@functools.cache
def _move_table(places: tuple[int, ...], device: torch.device) -> Tensor:
    halves = torch.arange(1 << 16)
    return torch.stack([(halves >> bit & 1) << place for bit, place in enumerate(places)]).sum(0).short().to(device)
