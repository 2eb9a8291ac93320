"""Shows that a download is advancing. The hub's client draws bars, which suit a terminal and garble a log."""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator

from huggingface_hub.utils import disable_progress_bars

from kvrelay.shared.models.hub import blob_folder
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.settings import format_size

log = Logger(__name__)


@contextlib.contextmanager
def download_progress(model: str, every_seconds: float = 5.0) -> Iterator[None]:
    """Logs the size of the model's files in the cache, so that it also shows another process's download."""
    if sys.stderr.isatty():
        yield
        gc.collect()  # Only a collection closes the bars, which would otherwise be redrawn over later lines.
        return
    disable_progress_bars()
    blobs = blob_folder(model)
    done = threading.Event()

    def report() -> None:
        while not done.wait(every_seconds):
            with contextlib.suppress(OSError):  # A file may be renamed meanwhile, as it becomes whole.
                held = sum(file.stat().st_size for file in blobs.glob("*"))
                log.info("downloading the model", model=model, so_far=format_size(held))

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()
