"""The code that runs outside the worker: the fork server's loop, and a matcher process's.

Each ends when its socket closes, so neither outlives the worker. A matcher process that passes its limit of CPU time
dies of SIGPROF, and one that passes its limit of memory aborts.
"""

import itertools
import os
import resource
import signal
import socket
import time
from typing import NoReturn

import psutil

from kvrelay.shared.errors import StartupError
from kvrelay.shared.grammar import protocol
from kvrelay.shared.grammar.fork_server import kill_children
from kvrelay.shared.grammar.matcher import Matcher, MatcherError, TwinTokenizer
from kvrelay.shared.grammar.protocol import Action, Batch, CompileOrder, Greeting, Report
from kvrelay.shared.models.source import resolve_model

_MEASURE_SECONDS = 0.005  # Memory is measured again after this much CPU time, in which it grows by about 1 MiB.

_Mask = tuple[bytes, bool]
"""A bit for each token that may come next, and whether the text so far is complete."""


def serve_forks(control: socket.socket, model: str, revision: str | None) -> None:
    """Forks a matcher process for each socket that the worker passes over `control`."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    tokenizer = _load(model, revision)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if isinstance(tokenizer, str):  # The cause may have passed, such as a hub that did not answer.
            tokenizer = _load(model, revision)
        with socket.socket(fileno=descriptors[0]) as connection:
            try:
                if isinstance(tokenizer, str):
                    protocol.send_message(connection, Greeting(error=tokenizer))
                elif os.fork() == 0:
                    control.close()
                    _become_matcher_process(connection, tokenizer)
            except OSError:  # The worker has hung up, or there is no room for a process. It sees the socket close.
                continue
    kill_children(os.getpid())


def _load(model: str, revision: str | None) -> TwinTokenizer | str:
    """The tokenizer, or why there is none. A worker without one still serves requests that have no grammar."""
    try:
        return TwinTokenizer(resolve_model(model, revision, weights=False))
    except (StartupError, ValueError, KeyError, TypeError) as error:
        return str(error)


def _become_matcher_process(connection: socket.socket, tokenizer: TwinTokenizer) -> NoReturn:
    try:
        # Running out of memory is an expected end. It must leave no core file, and no text in the worker's log.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        protocol.send_message(connection, Greeting(os.getpid(), tokenizer.size, tokenizer.eos_ids))
        _Matchers(connection).serve(tokenizer)
    finally:
        os._exit(0)


class _Matchers:
    """One compiled grammar, and a matcher for each sequence that follows it.

    An error in one copy of a matcher can break all of them, so the process ends at its first error.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._stream = connection.makefile("rb")
        self._order = CompileOrder(**protocol.read_fields(self._stream))
        self._process = psutil.Process()
        self._memory_at_fork = self._process.memory_info()
        self._measured_at = 0.0
        self._reported: dict[_Mask, int] = {}  # The last report's masks, and their numbers.
        self._num_masks_sent = 0
        self._by_id: dict[int, Matcher] = {}
        self._most_matchers = 0  # The memory limit follows this, since freed memory seldom goes back to the system.

    def serve(self, tokenizer: TwinTokenizer) -> None:
        try:
            self._set_limits(self._order.compile_seconds)
            self._connection.sendall(protocol.STARTED)
            at_start = Matcher.compile(tokenizer, self._order.grammar)
            self._report([[self._mask(at_start)]], self._grown_bytes())
            while True:
                self._run_batch(Batch(**protocol.read_fields(self._stream)), at_start)
        except MatcherError as error:
            self._connection.sendall(protocol.DONE)
            protocol.send_message(self._connection, Report(error=str(error)))

    def _run_batch(self, batch: Batch, at_start: Matcher) -> None:
        for matcher_id in batch.closed_matcher_ids:
            self._by_id.pop(matcher_id, None)
        new_ids = [matcher_id for _, matcher_id, _ in batch.moves if matcher_id not in self._by_id]
        self._most_matchers = max(self._most_matchers, len(self._by_id) + len(new_ids))
        self._set_limits(self._order.batch_seconds)
        results = []
        for action, matcher_id, token_ids in batch.moves:
            self._connection.sendall(protocol.STARTED)
            if matcher_id not in self._by_id:
                self._by_id[matcher_id] = at_start.copy()
            results.append(self._move(self._by_id[matcher_id], action, token_ids))
        # Measuring takes longer than a usual mask, so it is not done for every batch.
        is_due = new_ids or batch.closed_matcher_ids or time.process_time() > self._measured_at + _MEASURE_SECONDS
        self._report(results, self._grown_bytes() if is_due else 0)

    def _move(self, matcher: Matcher, action: str, token_ids: list[int]) -> list[_Mask]:
        if action == Action.ADVANCE:
            matcher.consume(token_ids)
            return [self._mask(matcher)]
        if action == Action.REPLAY:
            return [self._mask(matcher)] if matcher.try_consume(token_ids) else []
        ahead = matcher.copy()  # Not every grammar can roll back.
        masks: list[_Mask] = []
        for token_id in token_ids:  # The worker has checked the first.
            if masks and not protocol.has_token(masks[-1][0], token_id):
                break
            ahead.consume([token_id])
            masks.append(self._mask(ahead))
        return masks

    def _mask(self, matcher: Matcher) -> _Mask:
        bits, is_complete = matcher.mask()
        size = self._order.mask_bytes
        return bits[:size].ljust(size, b"\0"), is_complete

    def _report(self, results: list[list[_Mask]], grown_bytes: int) -> None:
        signal.setitimer(signal.ITIMER_PROF, 0)
        known, new_masks = self._reported, []
        self._reported = {}
        for mask in itertools.chain.from_iterable(results):
            if mask not in known:
                known[mask] = self._num_masks_sent
                self._num_masks_sent += 1
                new_masks.append(mask)
            self._reported[mask] = known[mask]
        report = Report(
            mask_numbers=[[known[mask] for mask in masks] for masks in results],
            is_complete=[is_complete for _, is_complete in new_masks],
            grown_bytes=grown_bytes,
        )
        self._connection.sendall(protocol.DONE)
        protocol.send_message(self._connection, report)
        protocol.send_frame(self._connection, b"".join(bits for bits, _ in new_masks))

    def _set_limits(self, cpu_seconds: float) -> None:
        allowance = self._order.memory_bytes + self._most_matchers * self._order.memory_bytes_per_matcher
        limit = self._memory_at_fork.vms + allowance
        _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
        if hard_limit != resource.RLIM_INFINITY:
            limit = min(limit, hard_limit)
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard_limit))
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)

    def _grown_bytes(self) -> int:
        self._measured_at = time.process_time()
        return max(0, self._process.memory_info().vms - self._memory_at_fork.vms)
