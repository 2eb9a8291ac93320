"""Where a prompt's pages would come from if it were sent now. It blocks, so it runs off the step loop."""

from collections import Counter
from collections.abc import Sequence

from kvrelay.shared.cache.groups import CacheLayout
from kvrelay.shared.offload.lookup import find_edge
from kvrelay.shared.request import Tier
from kvrelay.shared.store_client.client import StoreClient


class _Inspector:
    """Answers `find_edge` without using any page, and notes the tier of each that it finds."""

    def __init__(self, store: StoreClient, peers: Sequence[str]) -> None:
        self.tiers: dict[bytes, Tier] = {}
        self._store = store
        self._peers = peers

    def count_leading(self, keys: list[bytes]) -> int:
        found = self._inspect(keys, leading=True)
        return found.index(False) if False in found else len(found)

    def find_first(self, keys: list[bytes]) -> int | None:
        found = self._inspect(keys, leading=False)
        return found.index(True) if True in found else None

    def _inspect(self, keys: list[bytes], *, leading: bool) -> list[bool]:
        tiers = self._store.tiers(keys, self._peers, leading=leading)
        self.tiers |= {key: tier for key, tier in zip(keys, tiers, strict=True) if tier}
        return [tier is not None for tier in tiers]


def forecast_stored_pages(
    store: StoreClient,
    layout: CacheLayout,
    keys: list[bytes],
    *,
    device_edge: int,
    device_depth: int,
    peers: Sequence[str] = (),
) -> Counter[Tier]:
    """By how many pages each of the store's tiers would lengthen the device's hit, as the prefetcher counts them."""
    inspector = _Inspector(store, peers)
    found = find_edge(layout, keys, device_edge, device_depth, inspector.count_leading, inspector.find_first)
    positions = range(device_edge, found.edge)
    if found.in_pages_of_all_layers:
        return Counter(inspector.tiers[keys[position]] for position in positions)
    pulled: dict[int, Tier] = {}
    for group in (layout.chain, *layout.leaf_groups):
        if group:
            first = device_depth if group is layout.chain else max(device_edge, group.first_needed(found.edge))
            pulled |= {at: inspector.tiers[group.stored_key(keys[at])] for at in range(first, found.edge)}
    # A position without a page of its own hits because of the window or the snapshot at the edge.
    return Counter(pulled.get(position) or pulled[found.edge - 1] for position in positions)
