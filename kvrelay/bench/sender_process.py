"""A second process that sends a share of a workload. This module is both the parent's handle and the child's program.

They exchange JSON lines on the child's stdin and stdout: the assignment, "ready", the start time, the results.
"""

import base64
import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from typing import IO, Any

import numpy as np
import uvloop

from kvrelay.bench.sampling import SamplingOptions
from kvrelay.bench.sender import Assignment, send_assignment
from kvrelay.bench.settings import BenchSettings
from kvrelay.bench.target import Result, TargetError
from kvrelay.bench.workloads import Request
from kvrelay.shared.runtime.children import same_imports


class SenderProcess:
    """Owns the child. Call `assign`, `wait_until_ready`, `start` and `results` in that order, and then `close`."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            env=os.environ | same_imports(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout

    def assign(self, assignment: Assignment) -> None:
        requests = [_to_fields(request) for request in assignment.requests]
        settings = dataclasses.asdict(assignment.settings)
        _write(self._input, {"settings": settings, "requests": requests, "concurrency": assignment.concurrency})

    def wait_until_ready(self) -> None:
        self._read()

    def start(self, at: float) -> None:
        _write(self._input, at)

    def results(self) -> list[Result]:
        return [Result(**fields) for fields in self._read()["results"]]

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _read(self) -> Any:
        if not (line := self._output.readline()):
            raise TargetError(f"a load-generating process ended with status {self._process.wait()}")
        if "error" in (message := json.loads(line)):
            raise TargetError(message["error"])
        return message


def _run_child(output: IO[str]) -> None:
    assigned = json.loads(sys.stdin.readline())
    requests = [_from_fields(fields) for fields in assigned["requests"]]
    assignment = Assignment(BenchSettings(**assigned["settings"]), requests, assigned["concurrency"])

    def start_together() -> float:
        _write(output, {"ready": True})
        return json.loads(sys.stdin.readline())

    try:
        results = uvloop.run(send_assignment(assignment, start_together))
    except TargetError as error:
        _write(output, {"error": str(error)})
    else:
        _write(output, {"results": [vars(result) for result in results]})


def _write(pipe: IO[str], message: object) -> None:
    print(json.dumps(message), file=pipe, flush=True)


def _to_fields(request: Request) -> dict[str, Any]:
    return vars(request) | {"prompt": _packed(request.prompt), "options": vars(request.options)}


def _from_fields(fields: dict[str, Any]) -> Request:
    prompt, options = _unpacked(fields.pop("prompt")), SamplingOptions(**fields.pop("options"))
    return Request(prompt, options=options, **fields)


def _packed(token_ids: np.ndarray) -> list[str]:
    """A trace can hold a hundred million ids, which would be slow as JSON numbers."""
    return [token_ids.dtype.name, base64.b64encode(token_ids.tobytes()).decode()]


def _unpacked(packed: list[str]) -> np.ndarray:
    dtype, data = packed
    return np.frombuffer(base64.b64decode(data), dtype)


if __name__ == "__main__":
    # Under PYTHONUNBUFFERED, sys.stdout drops the rest of a line that the pipe takes only a part of.
    with contextlib.suppress(KeyboardInterrupt), open(sys.stdout.fileno(), "w", closefd=False) as buffered:
        _run_child(buffered)
