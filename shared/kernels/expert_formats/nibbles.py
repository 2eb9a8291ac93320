"""The words of the four-bit formats: [experts, runs, outputs, 16], with each expert as `pack_int4` leaves a matrix.

A run is 128 neighbouring inputs. Each half of a word has four codes.
"""

import torch
from torch import Tensor

from kvrelay.shared.kernels.expert_formats.matrices import StackShape
from kvrelay.shared.kernels.packed import INPUT_BLOCK, WORDS_PER_BLOCK, pack_int4, padded_inputs


def empty_words(shape: StackShape, device: torch.device) -> Tensor:
    runs = padded_inputs(shape.inputs) // INPUT_BLOCK
    return torch.empty(shape.experts, runs, shape.outputs, WORDS_PER_BLOCK, dtype=torch.int32, device=device)


def pack_words(codes: Tensor) -> Tensor:
    """`codes` is uint8 [experts, outputs, inputs]."""
    return pack_int4(codes.flatten(0, 1)).unflatten(1, codes.shape[:2]).transpose(0, 1)
