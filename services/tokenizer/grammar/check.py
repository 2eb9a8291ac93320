"""A quick check of a grammar, so that a client's mistake is refused by name before any worker hears of it.

A short grammar can take llguidance minutes and gigabytes, and a thread cannot be stopped. So this module also runs as
a helper process, which forks a child with limits for each grammar. A check that passes a limit decides nothing: the
worker then compiles the grammar under its own, larger limits. Grammars and verdicts travel as lines of JSON.
"""

import os
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import NoReturn

import orjson
import psutil
from llguidance import LLMatcher

from kvrelay.shared.grammar.source import LIMITS
from kvrelay.shared.runtime.children import same_imports

_CPU_SECONDS = 0.1
_USUAL_CHECK_SECONDS = 0.02
_MEMORY_BYTES = 96 << 20
_MAX_PROBLEM_CHARS = 400
_FROZEN_SECONDS = 10


class CheckerBusy(Exception):
    """Another grammar's check is taking long, so this one was not checked."""


class GrammarChecker:
    """Owns the helper process, and starts another if it has died. Any thread may use it, and they take turns."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._check_began = 0.0
        self._helper: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def find_problem(self, grammar: str) -> str | None:
        """llguidance's complaint, "" if it has none, or None if the check passed a limit.

        It blocks, so keep it off the event loop. Raises CheckerBusy rather than wait behind a slow check, since other
        requests need the caller's thread.
        """
        if not self._lock.acquire(timeout=max(0, self._check_began + _USUAL_CHECK_SECONDS - time.monotonic())):
            raise CheckerBusy
        try:
            self._check_began = time.monotonic()
            self._helper = self._helper or _start_helper()
            _, connection = self._helper
            connection.sendall(orjson.dumps(grammar) + b"\n")
            with connection.makefile("rb") as replies:
                return orjson.loads(replies.readline())
        except (OSError, orjson.JSONDecodeError):
            self._stop_helper()
            return None
        finally:
            self._lock.release()

    def _stop_helper(self) -> None:
        if self._helper:
            process, connection = self._helper
            self._helper = None
            connection.close()
            process.kill()
            process.wait()


def _start_helper() -> tuple[subprocess.Popen[bytes], socket.socket]:
    """The helper ends when its socket closes, so it does not outlive the front door."""
    ours, theirs = socket.socketpair()
    ours.settimeout(_FROZEN_SECONDS)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=theirs.fileno(),
            stdout=theirs.fileno(),
            stderr=subprocess.DEVNULL,  # Running out of memory is an expected end, and no event for the log.
            env=os.environ | same_imports(),
            start_new_session=True,
        )
    return process, ours


def _serve() -> None:
    for line in sys.stdin.buffer:
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            _check_and_exit(line, writing)
        os.close(writing)
        with open(reading, "rb") as pipe:
            verdict = pipe.read() or b"null"
        os.waitpid(child, 0)
        sys.stdout.buffer.write(verdict + b"\n")
        sys.stdout.buffer.flush()


def _check_and_exit(line: bytes, pipe: int) -> NoReturn:
    try:
        memory_limit = psutil.Process().memory_info().vms + _MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        problem = LLMatcher.validate_grammar(orjson.loads(line), limits=LIMITS)
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.write(pipe, orjson.dumps(_reason(problem)))
    finally:
        os._exit(0)


def _reason(problem: str) -> str:
    """llguidance's message, without its listing of a grammar that the client never wrote."""
    if not problem:
        return ""
    lines = [line.strip() for line in problem.splitlines() if "|" not in line[:8]]
    reason = re.sub(r"^at \d+\(\d+\): ", "", " ".join(line for line in lines if line.strip("^")))
    return reason[:_MAX_PROBLEM_CHARS] or "llguidance gave no reason"


if __name__ == "__main__":
    _serve()
