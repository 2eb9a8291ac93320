"""The paged allocator. It counts in pages and never touches their memory."""

from kvrelay.shared.cache.radix import RadixTree


class PageAllocator:
    """Each page is free, cached (in the tree and evictable) or used (locked in the tree, or one holder's own)."""

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self.tree = RadixTree()
        self.num_evicted = 0
        self._free = list(reversed(range(num_pages)))  # a stack, so that a lightly used pool touches little memory

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_available(self) -> int:
        return len(self._free) + self.tree.num_evictable

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def allocate(self, count: int) -> list[int] | None:
        """`count` pages, evicting cached ones if need be; or None, with nothing evicted, if there are too few."""
        if count > self.num_available:
            return None
        self.evict(count - len(self._free))
        return [self._free.pop() for _ in range(count)]

    def extend(self, pages: list[int], num_tokens: int) -> bool:
        """Grows a sequence's `pages` to hold `num_tokens`: by a whole prompt, or by one decoded token."""
        extra = self.allocate(max(0, self.pages_for(num_tokens) - len(pages)))
        pages += extra or ()
        return extra is not None

    def free(self, pages: list[int]) -> None:
        """Takes back pages that are not in the tree."""
        self._free += reversed(pages)

    def evict(self, count: int) -> None:
        for _ in range(count):
            self._free.append(self.tree.evict())
            self.num_evicted += 1
