"""Removes one tenant's pages from a tier.

A page does not say whose it is, but it names its parent, and a chain's first page names its tenant's marker. The
backend keeps each page's parent, so this holds across restarts. A page whose line of parents breaks off, or that was
written without a marker, is *unattributed*. It could be the tenant's, and would hit again once the gap was filled,
so it is removed too.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

from kvrelay.services.cache_store.breaker import BackendUnavailable
from kvrelay.services.cache_store.memory_tier import MemoryTier
from kvrelay.services.cache_store.store import FLUSH_DRAIN_SECONDS, Store
from kvrelay.shared.cache.keys import is_tenant_marker, tenant_marker
from kvrelay.shared.errors import Code, RequestError

_LISTING_STALL_SECONDS = 600.0

Parents = Mapping[bytes, bytes | None]
"""Each page's parent, or else another of its ancestors, by the page's key."""


@runtime_checkable
class _ListsParents(Protocol):
    def list_parents(self) -> Parents:
        """Of every page that is there throughout the call. It counts as no use of them."""


class Doomed(NamedTuple):
    """The keys that one tenant's flush removes."""

    own: set[bytes]
    unattributed: set[bytes]


def find_doomed(parents: Parents, tenant: str) -> Doomed:
    children = defaultdict(list)
    for key, parent in parents.items():
        children[parent].append(key)
    markers = [parent for parent in children if parent and is_tenant_marker(parent)]

    def descendants(marker: bytes) -> set[bytes]:
        found = children.pop(marker, [])
        for key in found:  # The list grows as it is walked.
            found += children.pop(key, [])
        return set(found)

    own = descendants(tenant_marker(tenant))
    return Doomed(own, set(parents).difference(own, *map(descendants, markers)))


async def flush_tenants_memory(store: Store, tenant: str) -> Doomed:
    """As in a whole flush, pinned pages stay, and the backend's queue is written out first."""
    await store.write_behind.drain(FLUSH_DRAIN_SECONDS)
    memory = store.memory
    pinned = {page.key for page in memory.pins}
    own, unattributed = (keys - pinned for keys in find_doomed(_parents_in(memory), tenant))
    for page in filter(None, map(memory.pages.get, own | unattributed)):
        memory.remove(page)
    return Doomed(own, unattributed)


async def flush_tenants_backend(store: Store, tenant: str) -> Doomed:
    """Raises BackendUnavailable, or RequestError if the backend cannot list its pages."""
    breaker, write_behind = store.breaker, store.write_behind
    if not isinstance(breaker.backend, _ListsParents):
        message = "the store's backend cannot list its pages, so it can be flushed only for all tenants"
        raise RequestError(Code.FAILED_PRECONDITION, message)
    if not breaker.available:
        raise BackendUnavailable
    in_memory = _parents_in(store.memory)
    own, unattributed = find_doomed(in_memory, tenant)
    await write_behind.withdraw(own | unattributed)
    find = partial(_doomed_in_backend, breaker.backend, in_memory, tenant)
    doomed = await breaker.call(find, _LISTING_STALL_SECONDS)
    if not await write_behind.delete([*doomed.own, *doomed.unattributed]):
        raise BackendUnavailable("it still has pages that it was told to delete, and may be read-only")
    await breaker.probe()
    return doomed


def _parents_in(memory: MemoryTier) -> Parents:
    return {page.key: page.marker or page.parent for page in memory.pages}


def _doomed_in_backend(backend: _ListsParents, in_memory: Parents, tenant: str) -> Doomed:
    """Runs on a thread, while pages are still being written. The arena's pages bridge gaps in the backend's chains."""
    listed = backend.list_parents()
    own, unattributed = find_doomed({**listed, **in_memory}, tenant)
    if not unattributed.isdisjoint(listed):
        # A listing can have a new page and lack its parent, which was written just before. The next has the parent.
        own, unattributed = find_doomed({**backend.list_parents(), **listed, **in_memory}, tenant)
    return Doomed(own.intersection(listed), unattributed.intersection(listed))
