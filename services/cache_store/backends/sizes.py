"""Learning a stored page's size, which tells a sound page of another size from a damaged one.

`Backend.get` reports both as damaged, and its interface is stable. So the question is asked beside it: directly of a
backend that can answer, and through `peek` and `get` of any other.
"""

from typing import Protocol, runtime_checkable

from kvrelay.services.cache_store.backends.base import Backend, Miss

MAX_PAGE_BYTES = 1 << 30
_FIRST_PEEK_BYTES = 1 << 20


@runtime_checkable
class _KnowsSizes(Protocol):
    def stored_page_size(self, key: bytes) -> int | Miss:
        """As the function of this name, without reading the page."""


def stored_page_size(backend: Backend, key: bytes) -> int | Miss:
    """The size with which `get` would return the page, or why no size would do. It blocks."""
    if isinstance(backend, _KnowsSizes):
        return backend.stored_page_size(key)
    limit = _FIRST_PEEK_BYTES
    while (start := backend.peek(key, limit)) and len(start) == limit < MAX_PAGE_BYTES:
        limit *= 4
    size = len(start) if start else 1
    (found,) = backend.get([key], [memoryview(bytearray(size))])
    return found if isinstance(found, Miss) else size
