"""Keeps the services' log lines out of the middle of the demo's answer."""

import contextlib
import os
import queue
import sys
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def relayed_stderr(terminal: threading.Lock) -> Iterator[int]:
    """Yields a descriptor whose lines go to stderr whenever `terminal` is free. Its writers never wait for that."""
    reading, writing = os.pipe()
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def collect() -> None:
        with open(reading, "rb") as pipe:
            for line in pipe:
                lines.put(line)
        lines.put(b"")

    def show() -> None:
        for line in iter(lines.get, b""):
            with terminal, contextlib.suppress(OSError):
                sys.stderr.buffer.write(line)
                sys.stderr.flush()

    threads = [threading.Thread(target=target, daemon=True) for target in (collect, show)]
    for thread in threads:
        thread.start()
    try:
        yield writing
    finally:
        os.close(writing)
        threads[-1].join(timeout=1)
