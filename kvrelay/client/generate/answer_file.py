"""The output of a run, from which an interrupted run can go on.

Answers are written in the input's order, so the whole lines of the file are always the answers to the first rows. Each
holds a key that depends on all the jobs and on its own position. So the file itself shows which input it belongs to,
and no second file has to be kept in step with it.
"""

import contextlib
import fcntl
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from kvrelay.client.generate.job import Job, Json
from kvrelay.shared.errors import StartupError


def answer_keys(jobs: Sequence[Job]) -> list[str]:
    """Line numbers are left out, so an input that is saved again with other blank lines or line endings is the same."""
    run = hashlib.sha256()
    for job in jobs:
        run.update(json.dumps(vars(job) | {"line": None}, sort_keys=True).encode())
    digest = run.hexdigest()[:16]
    return [f"{digest}-{index}" for index in range(len(jobs))]


def encode(record: Json) -> bytes:
    """A lone surrogate in a carried column is written as the JSON escape that it came from."""
    return json.dumps(record, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace") + b"\n"


@contextlib.contextmanager
def open_answers(path: Path) -> Iterator[BinaryIO]:
    """Opens it for appending, and keeps other runs out. Any error in writing it becomes a StartupError."""
    try:
        with path.open("ab") as file:
            if path.is_file():  # It may also be a pipe or /dev/null.
                _lock(file, path)
            yield file
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from None


def _lock(file: BinaryIO, path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartupError(f"{path}: another `kvrelay generate` is writing it") from None
    except OSError:
        pass  # Some network file systems have no locks.


def earlier_answers(path: Path, jobs: Sequence[Job], keys: Sequence[str]) -> Iterator[tuple[Json, int]]:
    """Each whole line of an earlier run, and its bytes. Raises StartupError at one that is not of these jobs."""
    with path.open("rb") as file:
        for index, line in enumerate(file):
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            has_job = index < len(jobs)
            is_answer = has_job and isinstance(record, dict) and jobs[index].is_answered_by(record, keys[index])
            is_start_of_answer = has_job and record is None and (index > 0 or line.startswith(b"{"))
            if not line.endswith(b"\n") and (is_answer or is_start_of_answer):
                return  # The run was stopped in the middle of this line.
            if not is_answer:
                raise StartupError(
                    f"cannot resume: line {index + 1} of {path} is not this input's answer. The input or the sampling "
                    "flags have changed, or the file was edited. Without --resume it is overwritten"
                )
            yield record, len(line)
