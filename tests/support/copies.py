"""Checks of the page copier that run on the CPU and on a GPU."""

import torch

from kvrelay.shared.cache.arrivals import NO_SLAB
from kvrelay.shared.cache.groups import CacheLayout, EveryPage, LayerCache, LayerCheckpoint, Window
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


def check_snapshots(device, num_snapshots=10):
    """More than the bounce buffer holds, in an fp8 pool whose slabs the cells do not fill. The last is not finite."""
    layout = CacheLayout([*[LayerCheckpoint(4, 20)] * 5, LayerCache(EveryPage(), 2, 16)], "fp8", 4)
    group, num_slabs = layout.checkpoint, 2 * num_snapshots * layout.state_slabs
    pool = Pool(layout, Mesh(), torch.device(device), num_slabs=num_slabs, max_rows=1, max_tokens=1)
    states = torch.randperm(num_slabs).view(-1, layout.state_slabs)
    pool.state_table[states[:, 0]] = states.to(pool.state_table)
    sources, targets = states.view(2, num_snapshots, -1).tolist()
    pool.cells(group).normal_()
    pool.cells(group)[sources[-1][-1], 0, 0] = torch.inf

    def content(slabs):
        """[heads, layers, cell size], as the kernels find it."""
        return torch.stack([layer.cells[layer.locate(slabs[0])] for layer in pool.layer_states().values()], 1).cpu()

    copier, buffers = PageCopier(pool), [memoryview(bytearray(group.format.page_bytes)) for _ in sources]
    *checksums, unsound = copier.save(group, sources, buffers)
    assert unsound is None and copier.load(group, targets, buffers)[:-1] == checksums
    for source, target, buffer in zip(sources, targets, buffers, strict=True):
        assert buffer[group.format.header_bytes :] == content(source).numpy().tobytes()
        assert torch.equal(content(target), content(source))
