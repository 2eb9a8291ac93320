"""Spreading one call's pages over several threads. The system calls that move the bytes release the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from kvrelay.shared.runtime.cores import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

WRITE_THREADS = 4
# The store has four reads under way at once already, and threads beyond the cores only contend for the GIL.
READ_THREADS = max(1, min(4, usable_cores() // 4))
# Moving less than this takes no longer than waking a thread.
_MIN_SHARE_BYTES = 1 << 20
# Threads start on demand. There are enough for all of the store's calls at once, so no read waits for a stuck write.
_pool = ThreadPoolExecutor(16 * WRITE_THREADS, "backend-share")


def in_parallel(
    work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item], num_bytes: int, max_threads: int
) -> list[Result]:
    """Calls `work` on shares of the items, which come to `num_bytes`. Returns a result for each item, in order.

    It raises only once every share has ended, since the caller's buffers are valid no longer than its call.
    """
    num_shares = min(max_threads, len(items), num_bytes // _MIN_SHARE_BYTES)
    if num_shares <= 1:
        return work(items)
    others = []
    try:
        # Items are dealt out in turn, so that the heads of a chain go first.
        for first in range(1, num_shares):
            others.append(_pool.submit(work, items[first::num_shares]))
        own_results = work(items[::num_shares])
    finally:
        wait(others)
    shares = [own_results, *(future.result() for future in others)]
    return [shares[index % num_shares][index // num_shares] for index in range(len(items))]
