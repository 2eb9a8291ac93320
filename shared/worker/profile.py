"""Records a torch profile of the step loop."""

import asyncio
import gzip
import tempfile
from pathlib import Path

from kvrelay.shared.errors import invalid
from kvrelay.shared.worker.worker import Worker

MAX_SECONDS = 30


async def record_profile(worker: Worker, seconds: float) -> bytes:
    """A gzipped Chrome trace. It has operators and kernels, and no tensors' contents."""
    if not 0 < seconds <= MAX_SECONDS:
        raise invalid(f"seconds must be above 0 and at most {MAX_SECONDS}", "seconds")
    worker.serving()
    import torch  # The worker is serving, so torch has loaded.

    profiler = torch.profiler.profile()

    async def record() -> None:
        await worker.ask(profiler.start)  # It sees the operators of the thread that starts it.
        await asyncio.sleep(seconds)
        await worker.ask(profiler.stop)

    def export() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "trace.json"
            profiler.export_chrome_trace(str(path))
            return gzip.compress(path.read_bytes(), compresslevel=3)

    recording = asyncio.create_task(record())
    try:
        await asyncio.shield(recording)
    finally:
        await recording  # A caller that hangs up must not leave the profiler on.
    return await asyncio.to_thread(export)
