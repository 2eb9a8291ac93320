"""One rank's KV memory: the slabs, and the page tables that lead sequences to them."""

import torch
from torch import Tensor

from kvrelay.shared.cache.groups import CacheLayout, PageKind
from kvrelay.shared.kernels.batch import LayerKv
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

    def view(self, kind: PageKind) -> Tensor:
        """The slabs as [slabs, KV heads, layers, K and V, page size, head size]."""
        page, layers_per_slab = kind.format, kind.places[0].layers_per_slab
        num_heads = self.mesh.shard_size(page.num_heads)
        return self.slabs.view(-1, num_heads, layers_per_slab, 2, page.page_size, page.head_dim)

    def layer(self, index: int) -> LayerKv:
        group, place = self.layout.locate(index)
        return LayerKv(self.view(group), self.page_tables[group.tables[place.slab]], place.layer)
