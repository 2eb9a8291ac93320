"""An adapter's weights in host memory, packed as the kernels read them, so that one copy fills a device slot."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.shared.errors import invalid
from kvrelay.shared.kernels.reference.lora import RANK_STEP
from kvrelay.shared.lora.files import AdapterFiles, StoredTensor, Target, targets
from kvrelay.shared.models.decoder import Decoder
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.projection import Split

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class AdapterShard(NamedTuple):
    """What one tensor-parallel rank needs of an adapter. See kernels.reference.lora for the layout."""

    values: Tensor
    locators: Tensor  # int64 [layers × targets, 2]. Each holds the padded rank, or 0, and the offset in `values`.


@dataclass(eq=False)
class PackedAdapter:
    """An adapter in host memory, as one shard for each tensor-parallel rank."""

    shards: list[AdapterShard]

    @property
    def nbytes(self) -> int:
        return sum(shard.values.nbytes for shard in self.shards)


class ShardLayout:
    """Says which slices of every target one tensor-parallel rank has, and packs adapters into its shards.

    Adapters are sharded as the weights are, so they need no collective of their own. Where each rank has some of the
    outputs, all compute A x. Where each has some of the inputs, the block's all-reduce adds up their B A x too.
    """

    def __init__(self, decoder: Decoder, mesh: Mesh) -> None:
        self._decoder = decoder
        # A copy from pinned memory to the GPU does not hold up the step loop.
        self._pins = decoder.device.type == "cuda" and mesh == decoder.mesh
        self._slices: dict[str, tuple[slice, slice]] = {}
        self.targets: dict[str, Target] = {}
        for name, whole in targets(decoder.config).items():
            ins = (mesh if whole.split is Split.INPUTS else Mesh()).shard(whole.inputs)
            outs = (mesh if whole.split is Split.OUTPUTS else Mesh()).shard(whole.outputs)
            self._slices[name] = ins, outs
            self.targets[name] = whole._replace(inputs=ins.stop - ins.start, outputs=outs.stop - outs.start)
        self.num_locators = len(decoder.layers) * len(self.targets)

    def capacity(self, rank: int) -> int:
        """The number of values in a shard of an adapter that has this rank everywhere."""
        return len(self._decoder.layers) * sum(self._size(name, rank) for name in self.targets)

    def allocate(self, size: int) -> AdapterShard:
        values = torch.zeros(size, dtype=self._decoder.dtype, pin_memory=self._pins)
        return AdapterShard(values, torch.zeros(self.num_locators, 2, dtype=torch.int64, pin_memory=self._pins))

    def pack(self, files: AdapterFiles) -> AdapterShard:
        size = sum(self._size(name, delta.a.shape[0]) for (_, name), delta in files.deltas.items())
        values, locators = self.allocate(size)
        names, dtype = list(self.targets), self._decoder.dtype
        offset = 0
        for (layer, name), (a, b, scale) in files.deltas.items():
            rank = a.shape[0]
            ins, outs = self._slices[name]
            inputs, outputs = self.targets[name].inputs, self.targets[name].outputs
            whole_a, whole_b = _tensor(a).to(dtype), (_tensor(b).float() * scale).to(dtype)
            if not (whole_a.isfinite().all() and whole_b.isfinite().all()):
                raise invalid(f"the adapter's {name} in layer {layer} has values that are not finite in {dtype}")
            middle = offset + padded(rank) * inputs
            values[offset : offset + rank * inputs].view(rank, inputs).copy_(whole_a[:, ins])
            values[middle : middle + rank * outputs].view(rank, outputs).copy_(whole_b[outs].T)
            locators[layer * len(names) + names.index(name)] = torch.tensor([padded(rank), offset])
            offset += self._size(name, rank)
        return AdapterShard(values, locators)

    def _size(self, name: str, rank: int) -> int:
        return padded(rank) * (self.targets[name].inputs + self.targets[name].outputs)


def padded(rank: int) -> int:
    return rank + -rank % RANK_STEP


def _tensor(stored: StoredTensor) -> Tensor:
    return torch.frombuffer(stored.data, dtype=_DTYPES[stored.dtype]).view(stored.shape)
