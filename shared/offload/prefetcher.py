"""Pulls a waiting sequence's pages from the store into the tree, and decides how long it waits for them.

Pulled pages are ordinary evictable cache. So a pull that fails, is late or is evicted only makes the match shorter.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from kvrelay.shared.cache.allocator import PageAllocator
from kvrelay.shared.cache.radix import Node
from kvrelay.shared.engine.scheduling.sequence import Sequence
from kvrelay.shared.offload.settings import TierSettings
from kvrelay.shared.offload.transfer import PageTransfer
from kvrelay.shared.runtime.inbox import Inbox
from kvrelay.shared.runtime.tracing import on_behalf_of

_MAX_HOLD_SECONDS = 600.0  # the front door ends a hold; this is for one that forgets to
_MAX_LATE_PULLS = 2  # at admission, for pages that the cap kept out or that were evicted meanwhile


@dataclass(slots=True, eq=False)
class _Fetch:
    seq: Sequence
    keys: list[bytes]
    reachable: int  # leading pages believed to be on the device or in the store
    looked_up: bool
    since: float  # when it began to wait for the store alone
    counted_until: float = 0.0  # its wait up to here is in its timing, or was not for the store
    busy: bool = False  # a look-up or a pull is under way for it
    num_held: int = 0  # pages pulled for it, which count against the cap
    num_late_pulls: int = 0


@dataclass(slots=True, eq=False)
class _Pull:
    fetches: list[_Fetch]  # its owner, then twins that want the same pages
    node: Node  # locked; the last page that has landed
    keys: list[bytes]
    pages: list[int]
    num_landed: int = 0
    cancelled: bool = False


class Prefetcher:
    """Called on the step loop. Its threads only call the store, and post what they find."""

    def __init__(
        self,
        settings: TierSettings,
        transfer: PageTransfer,
        allocator: PageAllocator,
        inbox: Inbox,
        seconds_per_page: Callable[[], float],
        may_allocate: Callable[[int], bool],
    ) -> None:
        """`seconds_per_page` is the measured cost of computing one. `may_allocate` can put off a pull of so many."""
        self._settings = settings
        self._transfer = transfer
        self._allocator = allocator
        self._tree = allocator.tree
        self._inbox = inbox
        self._seconds_per_page = seconds_per_page
        self._may_allocate = may_allocate
        self._fetches: dict[Sequence, _Fetch] = {}
        self._deferred: dict[_Fetch, int] = {}  # in line for this many pages under the cap
        self._pulls: dict[bytes, _Pull] = {}  # by each key that is on its way
        self._late: set[_Fetch] = set()  # those that fit, and wait only for a pull
        self._cap = int(allocator.num_pages * settings.prefetch_fraction)
        self._num_held = 0
        self._lookers = ThreadPoolExecutor(2, "page-lookup")
        self._pullers = ThreadPoolExecutor(2, "page-puller")  # one copies while the other calls the store

    @property
    def num_pulling(self) -> int:
        return sum(fetch.busy for fetch in list(self._fetches.values()))

    def add(self, seq: Sequence) -> None:
        keys = seq.reusable_keys
        reachable = max(self._tree.match(keys).depth, seq.handoff.found_pages if seq.handoff else 0)
        fetch = self._fetches[seq] = _Fetch(seq, keys, reachable, seq.handoff is not None, time.monotonic())
        seq.ready_at = fetch.since + _MAX_HOLD_SECONDS
        self._proceed(fetch)

    def hint(self, seq: Sequence, stored_pages: int, cached_pages: int, ended: bool) -> None:
        """Takes a prefill worker's progress."""
        if not seq.held:
            return
        # A prefill worker that was lost may have stored more than it lived to report.
        seq.handed_over = range(cached_pages, len(seq.reusable_keys) if ended else stored_pages)
        if ended:
            seq.held, seq.queued_at = False, time.monotonic()
        if (fetch := self._fetches.get(seq)) is None:  # it is still being prepared, and will look for itself
            return
        fetch.reachable = max(fetch.reachable, min(stored_pages, len(fetch.keys)))
        if ended:
            fetch.since = seq.queued_at
            fetch.looked_up = fetch.reachable == len(fetch.keys)
            self._wait(fetch, self._transfer.batch_pages)
        self._proceed(fetch)

    def may_start(self, seq: Sequence, num_cached_pages: int) -> bool:
        """False if a sequence that now fits should first pull pages that it could not pull, or keep, earlier."""
        fetch = self._fetches[seq]
        if fetch.busy or fetch.num_late_pulls == _MAX_LATE_PULLS or self._policy(seq) == "best_effort":
            return True
        if not self._worth_it(seq, fetch.reachable - num_cached_pages):
            return True
        if self._num_held - fetch.num_held <= self._cap or not self._pulls:
            fetch.num_late_pulls += 1
            fetch.since = time.monotonic()
            self._pull(fetch, self._tree.match(fetch.keys))
            if fetch.busy:
                self._late.add(fetch)
        return False

    def remove(self, seq: Sequence) -> None:
        """The sequence has started or ended."""
        if (fetch := self._fetches.pop(seq, None)) is None:
            return
        if fetch.busy:
            self._count_wait(fetch)
            self._give_up(fetch)
        self._deferred.pop(fetch, None)
        self._num_held -= fetch.num_held

    def poll(self) -> None:
        """Ends overdue pulls whose pages their own sequences need, and starts deferred ones that now have room."""
        for fetch in [fetch for fetch in self._late if fetch.seq.ready_at < time.monotonic()]:
            self._give_up(fetch)
        while self._deferred and self._has_room(self._deferred[fetch := next(iter(self._deferred))]):
            del self._deferred[fetch]
            self._proceed(fetch)

    def _give_up(self, fetch: _Fetch) -> None:
        """Its pull stops after the batch under way, unless a twin still wants it."""
        fetch.reachable, fetch.looked_up = 0, True
        self._late.discard(fetch)
        for pull in {self._pulls[key] for key in fetch.keys if key in self._pulls}:
            pull.cancelled = not any(each.reachable for each in pull.fetches)

    def _proceed(self, fetch: _Fetch) -> None:
        if fetch.busy:
            return
        seq, node = fetch.seq, self._tree.match(fetch.keys)
        if not seq.held:
            seq.ready_at = 0.0
        if self._worth_it(seq, missing := fetch.reachable - node.depth):
            if self._has_room(missing):
                self._pull(fetch, node)
            else:
                self._deferred[fetch] = missing
        elif not seq.held and not fetch.looked_up and self._worth_it(seq, len(fetch.keys) - node.depth):
            fetch.busy = fetch.looked_up = True
            self._wait(fetch, 0)
            self._lookers.submit(self._inbox.guarded(partial(self._look_up, fetch, node.depth)))

    def _worth_it(self, seq: Sequence, num_pages: int) -> bool:
        threshold = 1 if seq.handed_over else self._settings.prefetch_threshold
        return num_pages >= threshold and self._transfer.store_id is not None

    def _has_room(self, num_pages: int) -> bool:
        """Whether a pull now would stay under the cap, and evict nothing that was pulled for others."""
        fits = self._num_held + num_pages <= min(self._cap, self._allocator.num_available)
        return fits and self._may_allocate(num_pages)

    def _policy(self, seq: Sequence) -> str:
        policy = self._settings.prefetch_policy
        return "adaptive" if policy == "best_effort" and seq.handed_over else policy  # those pages were made for it

    def _wait(self, fetch: _Fetch, num_pages: int) -> None:
        """Sets how long the sequence waits for a call that has just begun, and will first bring `num_pages`."""
        if fetch.seq.held:
            return
        match self._policy(fetch.seq):
            case "best_effort":
                deadline = 0.0
            case "timeout":
                deadline = fetch.since + self._settings.prefetch_timeout
            case "adaptive":
                # `_landed` extends this by what each page saves, so it stays ahead only while loading is the faster.
                saved = num_pages * self._seconds_per_page()
                deadline = time.monotonic() + (self._settings.prefetch_slack or 0) + saved
            case _:
                deadline = math.inf  # each call to the store is bounded
        fetch.seq.ready_at = deadline

    def _count_wait(self, fetch: _Fetch) -> None:
        if not fetch.seq.held:
            now = time.monotonic()
            fetch.seq.timing.pull += now - max(fetch.since, fetch.counted_until)
            fetch.counted_until = now

    def _look_up(self, fetch: _Fetch, start: int) -> None:
        count = self._transfer.store.exists(fetch.keys[start:]).count if fetch.seq in self._fetches else 0
        self._inbox.post(partial(self._looked_up, fetch, start + count))

    def _looked_up(self, fetch: _Fetch, reachable: int) -> None:
        fetch.reachable = reachable
        self._resume(fetch)

    def _resume(self, fetch: _Fetch) -> None:
        fetch.busy = False
        self._late.discard(fetch)
        if self._fetches.get(fetch.seq) is fetch:
            self._count_wait(fetch)
            self._proceed(fetch)

    def _pull(self, fetch: _Fetch, node: Node) -> None:
        keys = fetch.keys[node.depth : fetch.reachable]
        if twin := self._pulls.get(keys[0]):
            twin.fetches.append(fetch)
        else:
            self._tree.lock(node)
            if (pages := self._allocator.allocate(len(keys))) is None:
                self._tree.unlock(node)
                return
            pull = _Pull([fetch], node, keys, pages)
            self._pulls.update(dict.fromkeys(keys, pull))
            fetch.num_held += len(pages)
            self._num_held += len(pages)
            self._pullers.submit(self._inbox.guarded(partial(self._load, pull)))
        fetch.busy, fetch.counted_until = True, time.monotonic()
        self._deferred.pop(fetch, None)
        self._wait(fetch, min(len(keys), self._transfer.batch_pages))

    def _load(self, pull: _Pull) -> None:
        """Goes on after a short batch, since a small arena or a slow backend serves only so much at a time."""
        start, failed = 0, False
        while start < len(pull.keys) and not (failed or pull.cancelled):
            pages = pull.pages[start : start + self._transfer.batch_pages]
            with on_behalf_of(pull.fetches[0].seq.request):
                tiers = self._transfer.pull(pull.keys[start:], pages)
            self._inbox.post(partial(self._landed, pull, tiers))
            start, failed = start + len(tiers), not tiers
        self._inbox.post(partial(self._pulled, pull, failed))

    def _landed(self, pull: _Pull, tiers: list[str]) -> None:
        owner = pull.fetches[0].seq
        for index, tier in enumerate(tiers, pull.num_landed):
            owner.pulled[pull.node.depth] = tier
            pull.node = self._tree.extend(pull.node, pull.keys[index], pull.pages[index])
            pull.node.stored_in = self._transfer.store_id
            if pull.node.page != pull.pages[index]:  # it was computed meanwhile
                self._allocator.free([pull.pages[index]])
        pull.num_landed += len(tiers)
        saved = len(tiers) * self._seconds_per_page()
        for fetch in self._fetches.values():  # they share the store and the device, so all gain by it
            if fetch.busy and self._policy(fetch.seq) == "adaptive" and not fetch.seq.held:
                fetch.seq.ready_at += saved

    def _pulled(self, pull: _Pull, failed: bool) -> None:
        for key in pull.keys:
            if self._pulls.get(key) is pull:
                del self._pulls[key]
        self._allocator.free(pull.pages[pull.num_landed :])
        self._tree.unlock(pull.node)
        depth = pull.node.depth
        for fetch in pull.fetches:
            if failed and fetch.keys[depth : depth + 1] == [pull.keys[pull.num_landed]]:  # a twin would fare no better
                fetch.reachable, fetch.looked_up = min(fetch.reachable, depth), True
            self._resume(fetch)
