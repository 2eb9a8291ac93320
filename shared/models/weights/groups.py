"""What becomes of groups of inputs that share a scale, when a rank has only some of the inputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class ShardGroups(NamedTuple):
    size: int
    sources: list[int]  # For each of the shard's groups, the group of the whole matrix that it lies in.

    def select(self, by_group: Tensor) -> Tensor:
        """The shard's part of a tensor whose last dimension is the whole matrix's groups."""
        first, count = self.sources[0], len(self.sources)
        if self.sources[-1] == first + count - 1:
            return by_group[..., first : first + count]
        return by_group.index_select(-1, torch.tensor(self.sources, device=by_group.device))


def shard_groups(group_size: int, inputs: int, columns: slice) -> ShardGroups:
    """Every group of a shard is whole. If the shard cuts one, all are divided evenly and repeat their scales.

    A `group_size` of 0 stands for all inputs.
    """
    start, stop, _ = columns.indices(inputs)
    if not group_size:
        return ShardGroups(stop - start, [0])
    size = math.gcd(group_size, start, stop if stop < inputs else 0)
    return ShardGroups(size, [column // group_size for column in range(start, stop, size)])
