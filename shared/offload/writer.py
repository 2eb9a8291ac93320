"""The queue of pages on their way to the store. They stay locked in the tree until their copy has ended."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvrelay.shared.cache.allocator import PageAllocator
from kvrelay.shared.cache.radix import Node
from kvrelay.shared.offload.transfer import PageTransfer
from kvrelay.shared.request import Request
from kvrelay.shared.runtime.inbox import Inbox
from kvrelay.shared.runtime.tracing import on_behalf_of
from kvrelay.shared.store_client.client import PageEntry

_QUEUE_SHARE = 0.5  # of the pool; beyond it a slow store loses pages, rather than requests their room
_GATHER_SECONDS = 0.05  # a write costs the step loop as much of the GIL for one page as for dozens


@dataclass(slots=True)
class _Write:
    nodes: list[Node]  # of one chain, head first
    durable: bool
    cold: bool
    done: Callable[[list[Node], list[bool]], None] | None
    request: Request | None  # of a hand-off


class PageWriter:
    """Called on the step loop. One thread does the writing, in order, and joins small writes into one batch."""

    def __init__(self, transfer: PageTransfer, allocator: PageAllocator, inbox: Inbox) -> None:
        self.num_queued = 0  # pages
        self._transfer = transfer
        self._tree = allocator.tree
        self._max_queued = max(1, int(allocator.num_pages * _QUEUE_SHARE))
        self._inbox = inbox
        self._gathered: list[_Write] = []
        self._due_at = 0.0  # of those
        self._queue: deque[_Write] = deque()
        self._pending = threading.Semaphore(0)
        threading.Thread(target=inbox.guarded(self._run), name="page-writer", daemon=True).start()

    @property
    def has_room(self) -> bool:
        return self.num_queued < self._max_queued and self._transfer.store_id is not None

    def offer(self, nodes: list[Node], *, evicting: bool = False) -> None:
        """Writes those of a chain's pages that the store is not known to have, unless it is down or far behind."""
        store_id = self._transfer.store_id
        if nodes := [node for node in nodes if node.stored_in is None or (store_id and node.stored_in != store_id)]:
            if store_id and (evicting or self.has_room):
                self._enqueue(nodes, False, evicting, None, None)
            else:
                self._transfer.count_dropped(len(nodes))

    def hand_off(
        self, request: Request, nodes: list[Node], durable: bool, done: Callable[[list[Node], list[bool]], None]
    ) -> None:
        """Writes pages that a reader is waiting for. `done` gets each batch, and which of its pages arrived."""
        self._enqueue(nodes, durable, False, done, request)

    def dispatch(self, *, may_gather: bool) -> None:
        """Passes what has been offered on to the thread; or, if nothing is urgent, perhaps at a later call."""
        if not self._gathered or (may_gather and time.monotonic() < self._due_at):
            return
        self._queue += self._gathered
        self._pending.release(len(self._gathered))
        self._gathered = []

    def _enqueue(
        self, nodes: list[Node], durable: bool, cold: bool, done: Callable | None, request: Request | None
    ) -> None:
        store_id = self._transfer.store_id
        for node in nodes:
            node.stored_in = store_id
        self.num_queued += len(nodes)
        if cold or done or self.num_queued >= self._transfer.batch_pages:
            self._due_at = 0.0
        elif not self._gathered:
            self._due_at = time.monotonic() + _GATHER_SECONDS
        for start in range(0, len(nodes), self._transfer.batch_pages):
            batch = nodes[start : start + self._transfer.batch_pages]
            self._tree.lock(batch[-1])
            self._gathered.append(_Write(batch, durable, cold, done, request))

    def _run(self) -> None:
        while self._pending.acquire():
            writes = [self._queue.popleft()]
            nodes = list(writes[0].nodes)
            while (
                self._queue
                and self._queue[0].durable == writes[0].durable
                and len(nodes) + len(self._queue[0].nodes) <= self._transfer.batch_pages
            ):
                self._pending.acquire()
                writes.append(self._queue.popleft())
                nodes += writes[-1].nodes
            unique = list({node.key: node for node in nodes}.values())  # twin hand-offs name the same pages
            entries = [PageEntry(node.key, node.parent.key or None) for node in unique]
            with on_behalf_of(next((write.request for write in writes if write.request), None)):
                results = self._transfer.write(entries, [node.page for node in unique], durable=writes[0].durable)
            arrived = {node.key for node, result in zip(unique, results, strict=True) if result}
            self._inbox.post(partial(self._written, writes, arrived))

    def _written(self, writes: list[_Write], arrived: set[bytes]) -> None:
        for write in writes:
            self.num_queued -= len(write.nodes)
            self._tree.unlock(write.nodes[-1], cold=write.cold)
            for node in write.nodes:
                if node.key not in arrived and not write.cold:  # a page being evicted gets one try
                    node.stored_in = None
            if write.done:
                write.done(write.nodes, [node.key in arrived for node in write.nodes])
