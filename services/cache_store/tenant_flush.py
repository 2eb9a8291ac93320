"""Removes one tenant's pages from a tier.

A page does not say whose it is, but it names its parent, and a chain's first page names its tenant's marker. The
backend keeps each page's parent, so this holds across restarts. A page whose line of parents breaks off, or that was
written without a marker, is *unattributed*. It could be the tenant's, and would hit again once the gap was filled,
so it is removed too.

Following the parents of a million pages takes seconds, so it is done on a thread while the store goes on serving.
"""

import asyncio
from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

from kvrelay.services.cache_store.breaker import BackendUnavailable
from kvrelay.services.cache_store.memory_tier import Page
from kvrelay.services.cache_store.store import FLUSH_DRAIN_SECONDS, Store
from kvrelay.shared.cache.keys import is_tenant_marker, tenant_marker
from kvrelay.shared.errors import Code, RequestError

_LISTING_STALL_SECONDS = 600.0

Parents = Mapping[bytes, bytes | None]
"""Each page's parent, or else another of its ancestors, by the page's key."""


@runtime_checkable
class _ListsParents(Protocol):
    def list_parents(self) -> Parents:
        """Of every page that is there throughout the call."""


class Doomed(NamedTuple):
    """The keys that one tenant's flush removes."""

    own: set[bytes]
    unattributed: set[bytes]


def find_doomed(parents: Parents, tenant: str) -> Doomed:
    doomed, own_marker = Doomed(own=set(), unattributed=set()), tenant_marker(tenant)
    for key, marker in _markers(parents).items():
        if marker == own_marker:
            doomed.own.add(key)
        elif marker is None:
            doomed.unattributed.add(key)
    return doomed


async def flush_tenants_memory(store: Store, tenant: str) -> Doomed:
    """As in a whole flush, pinned pages stay, and the backend's queue is written out first."""
    await store.write_behind.drain(FLUSH_DRAIN_SECONDS)
    store.fetcher.abandon_transfers()  # Whose a page is cannot be told before it has come.
    pages = list(store.memory.pages)
    own, unattributed = await asyncio.to_thread(lambda: find_doomed(_parents_of(pages), tenant))
    removed = await store.memory.flush(page for page in pages if page.key in own or page.key in unattributed)
    removed_keys = {page.key for page in removed}
    return Doomed(own & removed_keys, unattributed & removed_keys)


async def flush_tenants_backend(store: Store, tenant: str) -> Doomed:
    """Raises BackendUnavailable, or RequestError if the backend cannot list its pages."""
    breaker, write_behind = store.breaker, store.write_behind
    if not isinstance(breaker.backend, _ListsParents):
        message = "the store's backend cannot list its pages, so it can be flushed only for all tenants"
        raise RequestError(Code.FAILED_PRECONDITION, message)
    if not breaker.available:
        raise BackendUnavailable
    in_memory = await asyncio.to_thread(_parents_of, list(store.memory.pages))
    own, unattributed = await asyncio.to_thread(find_doomed, in_memory, tenant)
    await write_behind.withdraw(own | unattributed)
    find = partial(_doomed_in_backend, breaker.backend, in_memory, tenant)
    doomed = await breaker.call(find, _LISTING_STALL_SECONDS)
    if not await write_behind.delete([*doomed.own, *doomed.unattributed]):
        raise BackendUnavailable("it still has pages that it was told to delete, and may be read-only")
    await breaker.probe()
    return doomed


def _parents_of(pages: Iterable[Page]) -> Parents:
    return {page.key: page.marker or page.parent for page in pages}


def _markers(parents: Parents) -> dict[bytes, bytes | None]:
    """The marker that each page's parents lead to, or None. No page is visited twice."""
    markers: dict[bytes, bytes | None] = {}
    for key in parents:
        path = []
        ancestor: bytes | None = key
        while ancestor and ancestor in parents and ancestor not in markers:
            markers[ancestor] = None  # This is what a loop of parents finds when it comes round.
            path.append(ancestor)
            ancestor = parents[ancestor]
        if ancestor:
            marker = ancestor if is_tenant_marker(ancestor) else markers.get(ancestor)
            for descendant in path:
                markers[descendant] = marker
    return markers


def _doomed_in_backend(backend: _ListsParents, in_memory: Parents, tenant: str) -> Doomed:
    """Runs on a thread, while pages are still being written. The arena's pages bridge gaps in the backend's chains."""
    listed = backend.list_parents()
    own, unattributed = find_doomed({**listed, **in_memory}, tenant)
    if not unattributed.isdisjoint(listed):
        # A listing can have a new page and lack its parent, which was written just before. The next has the parent.
        own, unattributed = find_doomed({**backend.list_parents(), **listed, **in_memory}, tenant)
    return Doomed(own.intersection(listed), unattributed.intersection(listed))
