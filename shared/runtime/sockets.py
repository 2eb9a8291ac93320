"""Room for many connections."""

import contextlib
import resource

_OTHER_FILES = 256


def allow_sockets(count: int) -> int:
    """Raises the limit on open files, usually 1,024 or fewer, towards `count` sockets. Returns how many fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + _OTHER_FILES if hard == resource.RLIM_INFINITY else min(count + _OTHER_FILES, hard)
    if soft == resource.RLIM_INFINITY:
        return count
    if soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a ceiling that it does not report.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return min(count, max(0, soft - _OTHER_FILES))
