"""The ranks of a tensor-parallel worker, as one of them sees them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch.distributed as dist
from torch import Tensor

# Above this, gloo's ring is used, in which no rank has to move every other's bytes.
_MAX_SMALL_ALL_REDUCE_BYTES = 64 << 10


@dataclass(frozen=True)
class Mesh:
    """Says which shard of a weight is this rank's, and owns the collectives. All ranks must call those in one order."""

    rank: int = 0
    size: int = 1
    # An all-reduce with less overhead, for small tensors on the CPU.
    small_all_reduce: Callable[[Tensor], None] | None = field(default=None, compare=False, repr=False)

    def shard(self, width: int) -> slice:
        """This rank's indices along a dimension of that width."""
        return slice(width * self.rank // self.size, width * (self.rank + 1) // self.size)

    def shard_size(self, width: int) -> int:
        shard = self.shard(width)
        return shard.stop - shard.start

    def heads(self, num_heads: int) -> slice:
        """This rank's heads. Where there are more ranks than heads, neighbouring ranks hold copies of one."""
        own = self.shard(num_heads)
        return slice(own.start, max(own.stop, own.start + 1))

    def num_heads(self, num_heads: int) -> int:
        """How many of a layer's heads this rank holds."""
        own = self.heads(num_heads)
        return own.stop - own.start

    def is_first_holder(self, num_heads: int) -> bool:
        """Whether no lower rank holds a copy of this rank's heads."""
        return self.rank % max(1, self.size // num_heads) == 0

    def all_reduce(self, tensor: Tensor) -> None:
        if self.small_all_reduce and tensor.is_cpu and 0 < tensor.nbytes <= _MAX_SMALL_ALL_REDUCE_BYTES:
            self.small_all_reduce(tensor)
        else:
            dist.all_reduce(tensor)

    def broadcast(self, tensor: Tensor) -> None:
        """Copies rank 0's tensor to the other ranks."""
        dist.broadcast(tensor, 0)
