"""Where the engine meets the store: which pages are written and when, and the progress of hand-offs."""

from collections.abc import Callable
from functools import partial
from itertools import islice

from kvrelay.shared.cache.allocator import PageAllocator
from kvrelay.shared.cache.radix import Node
from kvrelay.shared.engine.scheduling.sequence import Handoff, Sequence
from kvrelay.shared.offload.prefetcher import Prefetcher
from kvrelay.shared.offload.settings import TierSettings
from kvrelay.shared.offload.transfer import PageTransfer
from kvrelay.shared.offload.writer import PageWriter
from kvrelay.shared.runtime.inbox import Inbox


class Tiers:
    def __init__(
        self,
        settings: TierSettings,
        transfer: PageTransfer,
        allocator: PageAllocator,
        inbox: Inbox,
        seconds_per_page: Callable[[], float],
        report: Callable[[Sequence, bool], None],
    ) -> None:
        """`report(seq, is_last)` is called when a hand-off has got further, or as far as it can."""
        self.writer = PageWriter(transfer, allocator, inbox)
        self.prefetcher = Prefetcher(settings, transfer, allocator, inbox, seconds_per_page, self._write_back)
        self._policy = settings.write_policy
        self._transfer = transfer
        self._allocator = allocator
        self._report = report

    def may_start(self, seq: Sequence, num_cached_pages: int) -> bool:
        num_new = self._allocator.pages_for(len(seq.token_ids)) - num_cached_pages
        return self._write_back(num_new) and self.prefetcher.may_start(seq, num_cached_pages)

    def started(self, seq: Sequence) -> None:
        self.prefetcher.remove(seq)
        if handoff := seq.handoff:
            handoff.cached_pages = min(seq.node.depth, handoff.cached_pages if seq.sources else len(seq.keys))
            self._hand_off(seq, handoff, seq.node.path(handoff.stored_pages))
        elif self._policy == "write_through":
            self._write_through(seq)  # mends gaps in its cached prefix
        elif self._policy == "write_through_selective":
            self.writer.offer(seq.node.path())  # these are being reused

    def published(self, seq: Sequence, nodes: list[Node]) -> None:
        if handoff := seq.handoff:
            self._hand_off(seq, handoff, nodes)  # even those that the store had: it may have lost or dropped them
        elif self._policy == "write_through":
            self._write_through(seq)

    def released(self, seq: Sequence) -> None:
        if self._policy == "write_through" and not seq.handoff:
            self.writer.offer(seq.node.path(seq.num_offered))
            seq.num_offered = 0

    def retracted(self, seq: Sequence) -> None:
        if self._policy != "write_through":
            self.writer.offer(seq.node.path())  # they are about to be evicted, and will be wanted
        self.prefetcher.add(seq)

    def poll(self, num_running: int) -> None:
        self._write_back(num_running)  # each may take a page in the next step
        self.prefetcher.poll()

    def flush(self) -> None:
        """Writes what the policy has put off, because the worker is stopping."""
        if self._policy == "write_back":
            for node in list(self._allocator.tree.coldest()):
                if not node.children:
                    self.writer.offer(node.path(), evicting=True)

    def _write_through(self, seq: Sequence) -> None:
        """While the store is down or behind, the pages wait: the sequence keeps them until it is released anyway."""
        if self.writer.has_room:
            self.writer.offer(seq.node.path(seq.num_offered))
            seq.num_offered = seq.node.depth

    def _write_back(self, num_pages: int) -> bool:
        """Under write_back, writes the pages that allocating `num_pages` would evict. True if none is left to write."""
        store_id = self._transfer.store_id if self._policy == "write_back" else None
        if store_id is None or num_pages <= self._allocator.num_free:
            return True
        if not self.writer.num_queued:  # pages being written are locked, so a second look would pick warmer ones
            for node in list(islice(self._allocator.tree.coldest(), num_pages - self._allocator.num_free)):
                if node.stored_in != store_id:
                    self.writer.offer(node.path(), evicting=True)
        return not self.writer.num_queued

    def _hand_off(self, seq: Sequence, handoff: Handoff, nodes: list[Node]) -> None:
        self.writer.hand_off(seq.request, nodes, handoff.durable, partial(self._handed_off, seq, handoff))

    def _handed_off(self, seq: Sequence, handoff: Handoff, nodes: list[Node], arrived: list[bool]) -> None:
        for node, is_stored in zip(nodes, arrived, strict=True):
            if is_stored and node.depth == handoff.stored_pages + 1:
                handoff.stored_pages += 1
        self._report(seq, handoff.stored_pages == len(seq.keys) or not all(arrived))
