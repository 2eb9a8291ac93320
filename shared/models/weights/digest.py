"""Names a checkpoint by its content, reading each file only the first time it is seen."""

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.files import weight_files

_DIGEST_BYTES = 32
# File times are coarse, so a file changed this recently could change again and keep its times.
_SETTLED_SECONDS = 2.0


class WeightsWatch:
    """Makes sure that a digest names the weights that were loaded. Make it before they are opened."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with _reading(folder):
            self._files = weight_files(folder)
            self._identities = self._identify(self._files)
            is_settled = all(_is_settled(path.stat()) for path in self._files)
            # A file that has not settled could change and keep its times, so its content is noted too.
            self._digest = None if is_settled else weights_digest(self._files)

    @classmethod
    def once_settled(cls, folder: Path) -> "WeightsWatch":
        """Waits until any further write would change the files' times, so that `check_unchanged` is proof enough."""
        with _reading(folder):
            if not all(_is_settled(path.stat()) for path in weight_files(folder)):
                time.sleep(_SETTLED_SECONDS)
        return cls(folder)

    def digest(self) -> bytes:
        """Call it once all ranks have loaded their weights."""
        with _reading(self._folder):
            digest = weights_digest(self._files)
        self.check_unchanged()
        if self._digest not in (None, digest):
            raise self._changed()
        return digest

    def check_unchanged(self) -> None:
        """It reads only which files there are, and their sizes and times."""
        with _reading(self._folder):
            if self._identify(weight_files(self._folder)) != self._identities:
                raise self._changed()

    def _changed(self) -> StartupError:
        return StartupError(f"the checkpoint in {self._folder} changed while it was loaded; start again")

    def _identify(self, files: list[Path]) -> list[str]:
        return [_identity(path, path.stat()) for path in (self._folder / "config.json", *files)]


def weights_digest(files: list[Path]) -> bytes:
    """The SHA-256 of the sorted SHA-256 digests of the weight files. Names, paths and times do not enter it."""
    with ThreadPoolExecutor() as pool:
        digests = sorted(pool.map(_file_digest, files))
    return hashlib.sha256(b"".join(digests)).digest()


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot read the weights in {folder}: {error}") from error


def _identity(path: Path, stat: os.stat_result) -> str:
    """ctime catches a rewrite that restores the size and mtime, as `cp -p` and `rsync` do."""
    return repr((str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def _is_settled(stat: os.stat_result) -> bool:
    return time.time() - stat.st_ctime > _SETTLED_SECONDS


def _file_digest(path: Path) -> bytes:
    stat = path.stat()
    identity = _identity(path, stat)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "kvrelay" / "digests"
    entry = cache / hashlib.sha256(identity.encode()).hexdigest()
    with contextlib.suppress(OSError):
        if len(digest := entry.read_bytes()) == _DIGEST_BYTES:
            return digest

    is_settled = _is_settled(stat)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    if is_settled and _identity(path, path.stat()) == identity:
        with contextlib.suppress(OSError):  # A read-only home only costs the next start a full read.
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=cache, delete=False) as unfinished:
                unfinished.write(digest)
            os.replace(unfinished.name, entry)
    return digest
