"""An adapter's weights in host memory, packed as the kernels read them, so that one copy fills a device slot."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.shared.errors import invalid
from kvrelay.shared.kernels.reference.lora import RANK_STEP
from kvrelay.shared.lora.files import AdapterFiles, Stored, Target, targets
from kvrelay.shared.models.decoder import Decoder
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.projection import Split

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Share(NamedTuple):
    """What one tensor-parallel rank needs of an adapter. See kernels.reference.lora for the layout."""

    values: Tensor
    places: Tensor  # int64 [layers × targets, 2]: the padded rank, or 0, and the offset in `values`


@dataclass(eq=False)
class Packed:
    shares: list[Share]

    @property
    def nbytes(self) -> int:
        return sum(share.values.nbytes for share in self.shares)


class Layout:
    """One rank's share of every target. It is cut as the weights are, so ranks need no extra exchange: where each has
    some outputs, all compute A x; where each has some inputs, the ranks' sum adds up the parts of B A x too."""

    def __init__(self, decoder: Decoder, mesh: Mesh) -> None:
        self._decoder = decoder
        # Pinned, a copy to the GPU does not hold up the step loop.
        self._pins = decoder.device.type == "cuda" and mesh == decoder.mesh
        self._cuts: dict[str, tuple[slice, slice]] = {}
        self.targets: dict[str, Target] = {}
        for name, whole in targets(decoder.config).items():
            ins = (mesh if whole.split is Split.INPUTS else Mesh()).part(whole.inputs)
            outs = (mesh if whole.split is Split.OUTPUTS else Mesh()).part(whole.outputs)
            self._cuts[name] = ins, outs
            self.targets[name] = whole._replace(inputs=ins.stop - ins.start, outputs=outs.stop - outs.start)
        self.num_places = len(decoder.layers) * len(self.targets)

    def capacity(self, rank: int) -> int:
        """The values of an adapter that has this rank everywhere."""
        return len(self._decoder.layers) * sum(self._size(name, rank) for name in self.targets)

    def allocate(self, size: int) -> Share:
        values = torch.zeros(size, dtype=self._decoder.dtype, pin_memory=self._pins)
        return Share(values, torch.zeros(self.num_places, 2, dtype=torch.int64, pin_memory=self._pins))

    def pack(self, files: AdapterFiles) -> Share:
        size = sum(self._size(name, update.a.shape[0]) for (_, name), update in files.updates.items())
        values, places = self.allocate(size)
        offset, names, dtype = 0, list(self.targets), self._decoder.dtype
        for (layer, name), (a, b, scale) in files.updates.items():
            rank, (ins, outs), (*_, inputs, outputs) = a.shape[0], self._cuts[name], self.targets[name]
            whole_a, whole_b = _tensor(a).to(dtype), (_tensor(b).float() * scale).to(dtype)
            if not (whole_a.isfinite().all() and whole_b.isfinite().all()):
                raise invalid(f"the adapter's {name} in layer {layer} has values that are not finite in {dtype}")
            middle = offset + padded(rank) * inputs
            values[offset : offset + rank * inputs].view(rank, inputs).copy_(whole_a[:, ins])
            values[middle : middle + rank * outputs].view(rank, outputs).copy_(whole_b[outs].T)
            places[layer * len(names) + names.index(name)] = torch.tensor([padded(rank), offset])
            offset += self._size(name, rank)
        return Share(values, places)

    def _size(self, name: str, rank: int) -> int:
        return padded(rank) * (self.targets[name].inputs + self.targets[name].outputs)


def padded(rank: int) -> int:
    return rank + -rank % RANK_STEP


def _tensor(stored: Stored) -> Tensor:
    return torch.frombuffer(stored.data, dtype=_DTYPES[stored.dtype]).view(stored.shape)
