"""The order in which four-bit formats keep their codes: the one that tensor cores take their left operand in.

An expert is [runs, outputs, 16] words of 32 bits, where a run is 128 neighbouring inputs. Of a run's row, each of four
threads loads four words at once. Its word j has the codes of inputs 32 j + 8 i + 2 × thread + h, for i below 4 and h
below 2. Code i of the word's half h goes into half h of a register, so one mask or shift unpacks two codes.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.shared.kernels.expert_formats.matrices import StackShape

RUN = 128
WORDS_PER_RUN = 16


def empty_words(shape: StackShape, device: torch.device) -> Tensor:
    runs = math.ceil(shape.inputs / RUN)
    return torch.empty(shape.experts, runs, shape.outputs, WORDS_PER_RUN, dtype=torch.int32, device=device)


def by_half_word(codes: Tensor) -> Tensor:
    """uint8 [experts, outputs, inputs] as int16 [4, experts, runs, outputs, 32]: each of the half words' four codes."""
    padded = F.pad(codes, (0, -codes.shape[-1] % RUN))
    split = padded.unflatten(-1, (-1, 4, 4, 4, 2))  # [experts, outputs, runs, j, i, thread, h]
    return split.permute(4, 0, 2, 1, 5, 3, 6).flatten(-3).short()


def by_input(codes: Tensor, inputs: int) -> Tensor:
    """Undoes `by_half_word` for one expert: [4, runs, outputs, 32] as [outputs, inputs]."""
    return codes.unflatten(-1, (4, 4, 2)).permute(2, 1, 4, 0, 3, 5).flatten(1)[:, :inputs]
