"""Asks the store how far a prompt could resume from its pages. It blocks, so it runs off the step loop."""

from typing import NamedTuple

from kvrelay.shared.cache.groups import CacheLayout, PageKind
from kvrelay.shared.store_client.client import StoreClient

_MAX_PROBES = 64  # Each one that fails moves the edge back by up to a window.


class Found(NamedTuple):
    edge: int  # The longest at which every group can resume.
    chain_depth: int  # How far the pages of full attention reach, which is further if a window's are missing.
    in_pages_of_all_layers: bool = False


def find_in_store(
    store: StoreClient, layout: CacheLayout, keys: list[bytes], *, device_edge: int = 0, device_depth: int = 0
) -> Found:
    """The device can resume at `device_edge` by itself, and has the key chain up to `device_depth`."""

    def first_missing(kind: PageKind, start: int, end: int) -> int:
        return start + store.exists([kind.stored_key(key) for key in keys[start:end]]).count

    depth = first_missing(layout.chain, device_depth, len(keys)) if layout.chain else device_depth
    edge = depth if layout.chain else len(keys)
    for _ in range(_MAX_PROBES):
        if edge <= device_edge:
            break
        gap = min((first_missing(group, group.first_needed(edge), edge) for group in layout.windows), default=edge)
        if gap == edge:
            break
        edge = gap  # Every edge between the two needs the missing page.
    else:
        edge = device_edge
    edge = max(edge, device_edge)

    if layout.all_layers and edge < len(keys) and (count := first_missing(layout.all_layers, 0, len(keys))) > edge:
        return Found(count, max(depth, count), in_pages_of_all_layers=True)
    return Found(edge, depth)
