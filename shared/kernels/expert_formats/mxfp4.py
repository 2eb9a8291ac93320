"""Experts in MXFP4: weight = e2m1 value × a power of two for each group of 32 inputs.

A code's four bits, put where a bfloat16 has its sign and the bits around its exponent's end, are its value × 2⁻¹²⁶.
So the bits of a half word's four codes are placed where shifts and masks bring them there:

    bit    15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
    code    0  3  3  1  3  3  2  0  0  0  1  1  1  2  2  2
    part    s  s  m  s  e  e  s  e  e  m  e  e  m  e  e  m

One multiplication then applies both 2¹²⁶ and the group's scale. For their product to fit a bfloat16, each row's
exponents are kept relative to its largest, and the rest is a scale for the row's result.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.shared.kernels.expert_formats.matrices import Matrices, StackShape
from kvrelay.shared.kernels.expert_formats.nibbles import RUN, by_half_word, by_input, empty_words

_GROUP = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # A code's highest bit is its sign.
EXPONENT_BIAS = 127
_TOP_EXPONENT = 254  # A row's largest exponent becomes this.
_CODE_EXPONENT = -126


class Mxfp4Matrices(Matrices):
    def __init__(self, shape: StackShape, device: torch.device) -> None:
        super().__init__(shape)
        self.values = empty_words(shape, device)
        self.exponents = self.values.new_empty(self.values.shape[:-1])  # A word has a byte for each group of a run.
        self.row_scales = torch.empty(shape.experts, shape.outputs, device=device)

    def store(self, experts: slice, rows: slice, codes: Tensor, exponents: Tensor) -> None:
        """`codes` is uint8 [experts, rows, inputs], and `exponents` is uint8 [experts, rows, groups], with the bias."""
        first, second, third, fourth = by_half_word(codes)
        halves = (fourth & 8) << 11 | (fourth & 6) << 9 | (fourth & 1) << 13
        for code, shift in ((first, 0), (second, 3), (third, 6)):
            halves |= (code & 8) << (12 - shift) | (code & 7) << (6 - shift)
        self.values.view(torch.int16)[experts, :, rows] = halves

        largest = exponents.amax(-1, keepdim=True).int()
        relative = (exponents - largest + _TOP_EXPONENT).to(torch.uint8)
        padded = F.pad(relative, (0, -relative.shape[-1] % (RUN // _GROUP))).contiguous()
        self.exponents[experts, :, rows] = padded.view(torch.int32).mT
        self.row_scales[experts, rows] = torch.exp2((largest[..., 0] - _TOP_EXPONENT - _CODE_EXPONENT).double())

    def dequantized(self, expert: int) -> Tensor:
        halves, inputs = self.values[expert].view(torch.int16), self.shape.inputs
        codes = [halves >> (12 - shift) & 8 | halves >> (6 - shift) & 7 for shift in (0, 3, 6)]
        codes.append(halves >> 11 & 8 | halves >> 9 & 6 | halves >> 13 & 1)
        table = torch.tensor([*MAGNITUDES, *(-each for each in MAGNITUDES)], device=halves.device)
        values = table[by_input(torch.stack(codes), inputs).int()].unflatten(1, (-1, _GROUP))
        exponents = self.exponents[expert].T.flatten().view(torch.uint8).view(len(values), -1)[:, : inputs // _GROUP]
        scales = torch.exp2(exponents.float() - EXPONENT_BIAS + _CODE_EXPONENT) * self.row_scales[expert, :, None]
        return (values * scales[..., None]).flatten(1)
