"""One rank's cache memory: the slabs, and the tables that lead sequences to their pages and states."""

import torch
from torch import Tensor

from kvrelay.shared.cache.groups import CacheLayout, CheckpointGroup, PageKind
from kvrelay.shared.kernels.batch import LayerKv, LayerState
from kvrelay.shared.models.mesh import Mesh

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
_ALIGNMENT = 4  # This many int32s are 16 bytes. Triton would compile a kernel again for a less aligned pointer.


class Pool:
    """Owns the slabs and the page tables on one device. The allocator decides whose each slab is.

    A slab holds this rank's heads of whichever group has it, so each group sees the same memory in its own shape.
    """

    def __init__(
        self, layout: CacheLayout, mesh: Mesh, device: torch.device, *, num_slabs: int, max_rows: int, max_tokens: int
    ) -> None:
        """`max_tokens` is the length of the longest sequence."""
        self.layout, self.mesh, self.device = layout, mesh, device
        self.dtype = _DTYPES[layout.groups[0].format.dtype]
        values_per_slab = layout.slab_bytes // mesh.size // self.dtype.itemsize
        self.slabs = torch.empty(num_slabs, values_per_slab, dtype=self.dtype, device=device)
        width = -(-layout.pages_for(max_tokens) // _ALIGNMENT) * _ALIGNMENT
        self.page_tables = torch.zeros(layout.num_tables, max_rows, width, dtype=torch.int32, device=device)
        self.state_table = torch.zeros(num_slabs, layout.state_slabs, dtype=torch.int32, device=device)

    def view(self, kind: PageKind) -> Tensor:
        """The slabs as [slabs, KV heads, layers, parts, page size, head size]."""
        page, layers_per_slab = kind.format, kind.places[0].layers_per_slab
        num_heads = self.mesh.num_heads(page.num_heads)
        return self.slabs.view(-1, num_heads, layers_per_slab, page.parts, page.page_size, page.head_dim)

    def cells(self, group: CheckpointGroup) -> Tensor:
        """The slabs as float32 [slabs, cells in a slab, cell size]."""
        shape = group.cells_per_slab, group.format.head_dim
        return self.slabs.view(torch.float32)[:, : shape[0] * shape[1]].unflatten(1, shape)

    def layer_states(self) -> dict[int, LayerState]:
        if (group := self.layout.checkpoint) is None:
            return {}
        numbers = torch.arange(group.num_cells, dtype=torch.int32, device=self.device).view(-1, len(group.layers))
        return {
            layer: LayerState(self.cells(group), self.state_table, numbers[:, index].clone())
            for index, layer in enumerate(group.layers)
        }

    def layer(self, index: int) -> LayerKv:
        group, place = self.layout.locate(index)
        return LayerKv(self.view(group), self.page_tables[group.tables[place.slab]], place.layer)
