"""Names a checkpoint by its content, reading each file only the first time it is seen."""

import contextlib
import hashlib
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.source import weight_files

_DIGEST_BYTES = 32
# File times are coarse, so a file changed this recently could change again and keep its times.
_SETTLED_SECONDS = 2.0


def weights_digest(folder: Path) -> bytes:
    """SHA-256 over the SHA-256 of each weight file. Names, paths and times do not enter it."""
    try:
        with ThreadPoolExecutor() as pool:
            digests = sorted(pool.map(_file_digest, weight_files(folder)))
    except OSError as error:
        raise StartupError(f"cannot read the weights in {folder}: {error}") from error
    return hashlib.sha256(b"".join(digests)).digest()


def _file_digest(path: Path) -> bytes:
    stat = path.stat()
    # ctime catches a rewrite that restores the size and mtime, as `cp -p` and `rsync` do.
    identity = repr((str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "kvrelay" / "digests"
    entry = cache / hashlib.sha256(identity.encode()).hexdigest()
    with contextlib.suppress(OSError):
        if len(digest := entry.read_bytes()) == _DIGEST_BYTES:
            return digest

    settled = time.time() - stat.st_ctime > _SETTLED_SECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    if settled:
        with contextlib.suppress(OSError):  # a read-only home only costs the next start a full read
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=cache, delete=False) as draft:
                draft.write(digest)
            os.replace(draft.name, entry)
    return digest
