"""A check of the page copier that runs on the CPU and on a GPU."""

import torch

from kvrelay.shared.cache.arrivals import NO_SLAB
from kvrelay.shared.cache.groups import CacheLayout, EveryPage, LayerCache, Window
from kvrelay.shared.engine.execution.pool import Pool
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.offload.copier import PageCopier


def check_pages_of_several_slabs(device, num_pages=20):
    """More pages than the bounce buffer holds, of a group whose last slab is padded, and of all layers together."""
    rules = [Window(9), Window(9), EveryPage(), Window(9), Window(9), EveryPage(), Window(9)]
    layout = CacheLayout([LayerCache(rule, 2, 8) for rule in rules], "bfloat16", 4)
    pool = Pool(layout, Mesh(), torch.device(device), num_slabs=8 * num_pages, max_rows=1, max_tokens=1)
    copier = PageCopier(pool)
    for kind in layout.kinds:
        slabs = pool.view(kind).normal_()
        sources, targets = torch.randperm(len(slabs))[: 2 * num_pages * kind.num_slabs].view(2, num_pages, -1).tolist()
        targets[0][0] = NO_SLAB if kind.num_slabs > 1 else targets[0][0]
        before = slabs.cpu().clone()
        buffers = [memoryview(bytearray(kind.format.page_bytes)) for _ in sources]
        checksums = copier.save(kind, sources, buffers)
        assert copier.load(kind, targets, buffers) == checksums

        expected = before.clone()
        for source, target, buffer in zip(sources, targets, buffers, strict=True):
            page = torch.stack([before[source[place.slab], :, place.layer] for place in kind.places], dim=1)
            assert buffer[kind.format.header_bytes :] == page.view(torch.uint8).numpy().tobytes()
            for place in kind.places:
                if target[place.slab] != NO_SLAB:
                    expected[target[place.slab], :, place.layer] = before[source[place.slab], :, place.layer]
        assert torch.equal(slabs.cpu(), expected)
