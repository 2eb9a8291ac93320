"""Records a torch profile of the step loop."""

import asyncio
import contextlib
import gzip
import importlib
import io
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kvrelay.shared.engine.scheduling.hooks import Hook
from kvrelay.shared.engine.scheduling.scheduler import Scheduler
from kvrelay.shared.errors import invalid
from kvrelay.shared.worker.worker import Worker

MAX_SECONDS = 30

# Each event takes about 1.6 KB, and holds the step loop for 5 µs when the recording ends. So a recording has at most so
# many passes through a layer. On a GPU, a pass is a few kernels of a graph, and makes far fewer events.
_MAX_LAYER_PASSES = {"cpu": 500, "cuda": 5000}
_PASSES_FOR_THE_REST_OF_A_STEP = 4


class _StepLimit(Hook):
    """Calls `on_reached` once, on the step loop, when more than `max_steps` have been planned."""

    def __init__(self, scheduler: Scheduler, max_steps: int, on_reached: Callable[[], object]) -> None:
        self._scheduler = scheduler
        self._steps_left = max_steps
        self._on_reached = on_reached

    def planned(self) -> None:
        if self._scheduler.running:
            self._steps_left -= 1
            if self._steps_left == -1:
                self._on_reached()


async def record_profile(worker: Worker, seconds: float) -> bytes:
    """A gzipped Chrome trace. It has operators and kernels, and no tensors' contents."""
    if not 0 < seconds <= MAX_SECONDS:
        raise invalid(f"seconds must be above 0 and at most {MAX_SECONDS}", "seconds")
    loaded = worker.serving()
    import torch  # The worker is serving, so torch has loaded.

    # The profiler's first start imports this, which takes seconds. On the step loop, every stream would wait.
    await asyncio.to_thread(importlib.import_module, "torch._inductor.config")
    profiler, engine, is_full = torch.profiler.profile(), loaded.engine, asyncio.Event()
    passes_per_step = loaded.config.num_layers + _PASSES_FOR_THE_REST_OF_A_STEP
    max_steps = _MAX_LAYER_PASSES[torch.device(loaded.settings.device).type] // passes_per_step
    limit = _StepLimit(
        engine.scheduler, max_steps, partial(asyncio.get_running_loop().call_soon_threadsafe, is_full.set)
    )

    def start() -> None:
        profiler.start()  # It sees the operators of the thread that starts it.
        engine.hooks.append(limit)

    def stop() -> None:
        engine.hooks.remove(limit)
        profiler.stop()

    async def record() -> None:
        await worker.ask(start)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(is_full.wait(), seconds)
        await worker.ask(stop)

    def export() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "trace.json"
            profiler.export_chrome_trace(str(path))
            packed = io.BytesIO()
            with path.open("rb") as trace, gzip.open(packed, "wb", compresslevel=3) as packer:
                shutil.copyfileobj(trace, packer)
            return packed.getvalue()

    recording = asyncio.create_task(record())
    try:
        await asyncio.shield(recording)
    finally:
        await recording  # A caller that hangs up must not leave the profiler on.
    return await asyncio.to_thread(export)
