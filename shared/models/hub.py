"""Downloads a repository from the Hugging Face hub, through the hub client's cache.

It adds two things that the client lacks: a hub that never answers does not hold up a cached repository, and the partial
files of a download that was stopped are removed.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
import psutil
from huggingface_hub import constants, errors
from huggingface_hub.utils import WeakFileLock, filter_repo_objects

from kvrelay.shared.runtime.logs import Logger

log = Logger(__name__)

# How long the hub may take to say whether a cached repository has changed.
_UPDATE_CHECK_SECONDS = 5.0
# The client names a partial file ETAG.RANDOM.incomplete, and never goes back to one. Its older ETAG.incomplete files
# are resumed, so those do not match.
_PARTIAL_FILES = "*.*.incomplete"
_LOCK_WAIT_SECONDS = 0.1


def download(repository: str, revision: str | None, wanted: Sequence[str], unwanted: Sequence[str] = ()) -> Path:
    """The folder with the files that match `wanted` and not `unwanted`. Raises what the hub client raises."""
    allow, ignore = list(wanted), list(unwanted)

    def snapshot(local_files_only: bool) -> Path:
        folder = huggingface_hub.snapshot_download(
            repository,
            revision=revision,
            allow_patterns=allow,
            ignore_patterns=ignore,
            local_files_only=local_files_only,
        )
        return Path(folder)

    try:
        cached = snapshot(local_files_only=True)
    except errors.LocalEntryNotFoundError:
        cached = None
    _remove_abandoned_files(repository)
    if cached and constants.HF_HUB_OFFLINE:
        return cached
    try:
        # snapshot_download starts with this same question, but waits for the answer without a time limit.
        timeout = _UPDATE_CHECK_SECONDS if cached else constants.HF_HUB_ETAG_TIMEOUT
        info = huggingface_hub.model_info(repository, revision=revision, timeout=timeout)
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        if not cached:
            raise
        log.warning("cannot ask the hub for updates; using the cached copy", model=repository, reason=error)
        return cached
    if cached and cached.name == info.sha:
        listed = (file.rfilename for file in info.siblings or ())
        names = list(filter_repo_objects(listed, allow_patterns=allow, ignore_patterns=ignore))
        if names and all((cached / name).is_file() for name in names):
            return cached
    return snapshot(local_files_only=False)


def blob_folder(repository: str) -> Path:
    """Where the cache keeps the content of the repository's files, whole and partial."""
    return Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "blobs")


def discard_own_partial_files() -> None:
    """Removes the files that this process is downloading. Call it just before exiting without waiting for them."""
    for file in psutil.Process().open_files():
        if Path(file.path).match("blobs/*.incomplete"):
            Path(file.path).unlink(missing_ok=True)


def _remove_abandoned_files(repository: str) -> None:
    """A live download holds the lock of its file's ETag. A partial file whose lock is free has lost its process."""
    blobs = blob_folder(repository)
    locks = Path(constants.HF_HUB_CACHE, ".locks", blobs.parent.name)
    for file in blobs.glob(_PARTIAL_FILES):
        lock = locks / f"{file.name.partition('.')[0]}.lock"
        # The lock's time-out is an OSError, as is a cache that is read-only.
        with contextlib.suppress(OSError), WeakFileLock(lock, timeout=_LOCK_WAIT_SECONDS):
            file.unlink()
