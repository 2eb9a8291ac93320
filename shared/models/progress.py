"""Shows that a download is advancing. The hub's client draws bars, which suit a terminal and garble a log."""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.utils import disable_progress_bars

from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.settings import format_size

log = Logger(__name__)


@contextlib.contextmanager
def download_progress(model: str, every_seconds: float = 5.0) -> Iterator[None]:
    """The cache's files are measured, since another process may be the one that fetches them."""
    if sys.stderr.isatty():
        yield
        gc.collect()  # only this closes the bars, which would otherwise be drawn again over later lines
        return
    disable_progress_bars()
    blobs = Path(constants.HF_HUB_CACHE) / f"models--{model.replace('/', '--')}" / "blobs"
    done = threading.Event()

    def report() -> None:
        while not done.wait(every_seconds):
            with contextlib.suppress(OSError):  # a file was renamed as it became whole
                held = sum(file.stat().st_size for file in blobs.glob("*"))
                log.info("downloading the model", model=model, so_far=format_size(held))

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()
