"""The ranks of a tensor-parallel worker, as one of them sees them."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Mesh:
    """Says which part of a weight is this rank's, and owns the collectives. All ranks must call those in one order."""

    rank: int = 0
    size: int = 1

    def part(self, width: int) -> slice:
        return slice(width * self.rank // self.size, width * (self.rank + 1) // self.size)

    def share(self, width: int) -> int:
        part = self.part(width)
        return part.stop - part.start

    def all_reduce(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor)

    def broadcast(self, tensor: Tensor) -> None:
        """From rank 0."""
        dist.broadcast(tensor, 0)
