"""The worker's handle on a matcher process, and how one step's work is spread over several."""

import contextlib
import itertools
import select
import signal
import socket
import threading
import time
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import psutil
from numpy.typing import NDArray

from kvrelay.shared.errors import Code, RequestError, invalid
from kvrelay.shared.grammar import protocol
from kvrelay.shared.grammar.protocol import Action, Batch, CompileOrder, Greeting, Report
from kvrelay.shared.runtime.tasks import spawn_thread

_GREETING_SECONDS = 120  # The fork server may still be downloading the tokenizer.
# The process enforces its own limits of CPU time. One that is silent for this many times as long is frozen.
_FROZEN_FACTOR = 10
_MIN_FROZEN_SECONDS = 5
_PEEK_BYTES = 4096
_MEASURE_SECONDS = 0.02  # A process reports its size only with its masks, so a late one is measured this often.


class LimitExceeded(Exception):
    """The process died while it compiled, for lack of time or memory."""


@dataclass(frozen=True, eq=False)
class Mask:
    """What llguidance allows at one place in a grammar. Sequences and steps share it, so nothing may change it."""

    bits: NDArray[np.uint32]  # There is a bit for each token, lowest first.
    is_complete: bool  # The text so far is a whole match.


@dataclass(slots=True)
class Move:
    """Work for one sequence's matcher. `run_moves` fills in `masks` or `error`, and then sets `is_done`."""

    process: "MatcherProcess"
    matcher_id: int
    action: Action
    token_ids: list[int]
    masks: list[Mask] = field(default_factory=list)
    error: RequestError | None = None
    is_done: bool = False


class ProcessGroup:
    """The processes charged to one request. Together they may take about what one may. Any thread may use it."""

    def __init__(self, memory_bytes: int) -> None:
        self.late_turn = threading.Lock()  # Only its holder works on moves that are late.
        self._memory_bytes = memory_bytes
        self._lock = threading.Lock()
        self._sizes = weakref.WeakKeyDictionary["MatcherProcess", int]()
        self._largest_bytes = 0

    def has_room_beside(self, num_processes: int) -> bool:
        """Whether one more would fit, if all became as large as the largest so far."""
        return not num_processes or (num_processes + 1) * self._largest_bytes <= self._memory_bytes

    def note_size(self, process: "MatcherProcess") -> bool:
        """Returns whether the process may stay. One that is alone always may."""
        with self._lock:
            self._sizes[process] = process.grown_bytes
            self._largest_bytes = max(self._largest_bytes, process.grown_bytes)
            sizes = [size for each, size in self._sizes.items() if each.is_alive]
        return len(sizes) == 1 or sum(sizes) <= self._memory_bytes

    def others_than(self, process: "MatcherProcess") -> list["MatcherProcess"]:
        with self._lock:
            return [each for each in self._sizes if each is not process]

    def discard(self, process: "MatcherProcess") -> None:
        with self._lock:
            self._sizes.pop(process, None)


class MatcherProcess:
    """Owns the socket to the process of one grammar.

    `compile`, `run_if_free` and `run_moves` block, on any thread. The other methods return at once, and belong to the
    event loop.
    """

    # These are set by `compile`.
    greeting: Greeting
    first_mask: Mask

    def __init__(self, connection: socket.socket, order: CompileOrder, group: ProcessGroup) -> None:
        self.is_alive = True
        self.is_late = False  # It has moves that no step waits for, and may be stopped until its turn.
        self.grown_bytes = 0
        self._order = order
        self._group = group
        self._connection = connection
        self._stream = connection.makefile("rb")
        self._child: psutil.Process | None = None
        self._bytes_at_fork = 0
        self._has_made_room = False
        self._exchanging = threading.Lock()  # It is held from sending a batch until its report has been read.
        self._num_started = 0  # The pieces of work that the process has begun in this exchange.
        self._reported: dict[int, Mask] = {}  # The last report's masks, by their numbers.
        self._mask_numbers = itertools.count()
        self._matcher_ids = itertools.count()
        self._open_matcher_ids: set[int] = set()
        self._closed_matcher_ids: deque[int] = deque()  # The process has not been told of these yet.
        # `kill` cannot close the socket: another thread may be about to use its number, which would be reused.
        weakref.finalize(self, self._stream.close)
        weakref.finalize(self, connection.close)

    def compile(self) -> None:
        """Raises LimitExceeded, RequestError for a bad grammar or tokenizer, or OSError if there is no process."""
        self._connection.settimeout(_GREETING_SECONDS)
        self.greeting = Greeting(**protocol.read_fields(self._stream))
        if self.greeting.error:
            message = f"Structured output needs a tokenizer that it can use: {self.greeting.error}"
            raise RequestError(Code.FAILED_PRECONDITION, message)
        with contextlib.suppress(psutil.NoSuchProcess):
            self._child = psutil.Process(self.greeting.pid)
            self._bytes_at_fork = self._child.memory_info().vms
        self._expect_work_of(self._order.compile_seconds)
        protocol.send_message(self._connection, self._order)
        try:
            [[self.first_mask]] = self._read_masks()
        except ConnectionError:
            raise LimitExceeded from None
        self._group.note_size(self)
        self._expect_work_of(self._order.batch_seconds)

    def open_matcher(self) -> int:
        """The id of a new matcher at the grammar's start. The process makes it at its first move."""
        matcher_id = next(self._matcher_ids)
        self._open_matcher_ids.add(matcher_id)
        return matcher_id

    def close_matcher(self, matcher_id: int) -> None:
        # In this order, no move for the matcher can reach the process after the news that it is closed.
        self._open_matcher_ids.remove(matcher_id)
        self._closed_matcher_ids.append(matcher_id)

    def move_to(self, group: ProcessGroup) -> None:
        if group is not self._group:
            previous, self._group = self._group, group
            previous.discard(self)
            group.note_size(self)

    def run_if_free(self, move: Move, wait_seconds: float) -> bool:
        """Runs the move to its end, unless the process stays busy with others for `wait_seconds`."""
        if not self._exchanging.acquire(timeout=wait_seconds):
            return False
        self._finish_exchange(self._send([move]))
        return True

    def kill(self) -> None:
        """Any thread may call it. A thread that waits for the process gets an error."""
        self.is_alive = False
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._signal(signal.SIGKILL)

    def make_room(self) -> None:
        """Kills it for another process's sake. Its sequences are all handed back, and none is blamed."""
        self._has_made_room = True
        self.kill()

    def _expect_work_of(self, cpu_seconds: float) -> None:
        self._connection.settimeout(max(_MIN_FROZEN_SECONDS, _FROZEN_FACTOR * cpu_seconds))

    def _send(self, moves: list[Move]) -> list[Move]:
        """Returns the moves that were sent. The others are done, with an error."""
        self._num_started = 0
        closed_ids = [self._closed_matcher_ids.popleft() for _ in range(len(self._closed_matcher_ids))]
        wanted = []
        for move in moves:
            if move.matcher_id in self._open_matcher_ids:
                wanted.append(move)
            else:
                move.error = RequestError(Code.CANCELLED, "the sequence has ended")
                move.is_done = True
        if not wanted:
            self._closed_matcher_ids.extend(closed_ids)
            return []
        batch = Batch(closed_ids, [(move.action, move.matcher_id, move.token_ids) for move in wanted])
        try:
            protocol.send_message(self._connection, batch)
        except OSError:
            self.kill()  # Reading its report then fails.
        return wanted

    def _reports_by(self, deadline: float) -> bool:
        """Whether its report, or its end, comes in time. The stream's buffer is empty until the report is read."""
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        try:
            while poller.poll(max(0.0, deadline - time.monotonic()) * 1000):
                arrived = self._connection.recv(_PEEK_BYTES, socket.MSG_PEEK)
                if not arrived or arrived.lstrip(protocol.STARTED):
                    return True
                self._num_started += len(self._connection.recv(len(arrived)))
        except OSError:
            return True
        return False

    def _run_when_free(self, moves: list[Move], patience_seconds: float) -> None:
        self._exchanging.acquire()
        self._finish_by(time.monotonic() + patience_seconds, self._send(moves))

    def _finish_by(self, deadline: float, moves: list[Move]) -> None:
        """Ends the exchange, or leaves it to a thread at the deadline."""
        if not moves or self._reports_by(deadline):
            self._finish_exchange(moves)
        else:
            self.is_late = True
            spawn_thread(partial(self._finish_late, moves), "late moves")

    def _finish_late(self, moves: list[Move]) -> None:
        """Stops the process until its turn, so that one request's slow grammars take one core, and not all."""
        turn = self._group.late_turn  # The process may move to another group meanwhile.
        if not turn.acquire(blocking=False):
            self._signal(signal.SIGSTOP)
            self._measure()
            turn.acquire()
            self._signal(signal.SIGCONT)
        try:
            self._watch_until_it_reports()
            self._finish_exchange(moves)
        finally:
            turn.release()

    def _watch_until_it_reports(self) -> None:
        """Ends the request's other processes if this one outgrows the memory that they share."""
        heard_at, num_started = time.monotonic(), self._num_started
        while not self._reports_by(time.monotonic() + _MEASURE_SECONDS):
            if self._num_started > num_started:
                heard_at, num_started = time.monotonic(), self._num_started
            if time.monotonic() - heard_at > (self._connection.gettimeout() or 0):
                self.kill()
            elif not self._measure():
                for other in self._group.others_than(self):
                    other.make_room()

    def _measure(self) -> bool:
        """Returns whether its group is within its limit."""
        if self._child:
            with contextlib.suppress(psutil.Error):  # It has ended already.
                self.grown_bytes = max(self.grown_bytes, self._child.memory_info().vms - self._bytes_at_fork)
        return self._group.note_size(self)

    def _signal(self, number: signal.Signals) -> None:
        if self._child:
            with contextlib.suppress(psutil.Error, OSError):  # It has ended already.
                self._child.send_signal(number)

    def _finish_exchange(self, moves: list[Move]) -> None:
        try:
            if moves:
                self._receive(moves)
        finally:
            self.is_late = False
            self._exchanging.release()
        for move in moves:
            move.is_done = True

    def _receive(self, moves: list[Move]) -> None:
        size_before = self.grown_bytes
        try:
            for move, masks in zip(moves, self._read_masks(), strict=True):
                move.masks = masks
            if self.grown_bytes > size_before and not self._group.note_size(self):
                self.kill()  # Its sequences are handed back at their next move, and then wait for room.
            return
        except RequestError as error:
            reason = error.message
        except OSError:
            reason = (
                f"The grammar is too complex: one step's masks took more than {self._order.batch_seconds:g} s, "
                f"or more than {self._order.memory_bytes >> 20} MiB."
            )
        self._give_up(moves)
        if self._num_started and not self._has_made_room:
            moves[self._num_started - 1].error = invalid(reason)

    def _give_up(self, moves: list[Move]) -> None:
        """The front door answers UNAVAILABLE by resuming each sequence, which then gets a new process."""
        self.kill()
        for move in moves:
            move.error = RequestError(Code.UNAVAILABLE, "the process of the request's grammar has ended")

    def _read_masks(self) -> list[list[Mask]]:
        """The masks of each piece of work. Raises RequestError if llguidance gave up on the last one started."""
        while protocol.read_exactly(self._stream, 1) == protocol.STARTED:
            self._num_started += 1
        report = Report(**protocol.read_fields(self._stream))
        if report.error:
            raise invalid(f"The grammar is invalid or too complex: {report.error}")
        self.grown_bytes = max(self.grown_bytes, report.grown_bytes)
        words = np.frombuffer(protocol.read_frame(self._stream), np.uint32)
        known = self._reported
        for bits, is_complete in zip(words.reshape(-1, self._order.mask_bytes // 4), report.is_complete, strict=True):
            known[next(self._mask_numbers)] = Mask(bits.copy(), is_complete)  # A view would keep all of the frame.
        self._reported = {number: known[number] for numbers in report.mask_numbers for number in numbers}
        return [[known[number] for number in numbers] for numbers in report.mask_numbers]


def run_moves(moves: list[Move], patience_seconds: float | None = None) -> None:
    """Gives every process its moves before it waits for any, so that they work in parallel. It waits without the GIL.

    Moves that outlast the patience are late. They go on in the background, and each is done in its own time.
    Only one thread, the step loop, may pass the moves of several processes, or two could wait for each other's locks.
    """
    deadline = None if patience_seconds is None else time.monotonic() + patience_seconds
    by_process: defaultdict[MatcherProcess, list[Move]] = defaultdict(list)
    for move in moves:
        by_process[move.process].append(move)
    sent = []
    for process, own_moves in by_process.items():
        if process._exchanging.acquire(blocking=patience_seconds is None):
            sent.append((process, process._send(own_moves)))
        # A preview is of no use later, and it could be overtaken by its matcher's next move.
        elif own_moves := [move for move in own_moves if move.action is not Action.PREVIEW]:
            assert patience_seconds is not None
            spawn_thread(
                partial(process._run_when_free, own_moves, patience_seconds), "moves that wait for their process"
            )
    for process, own_moves in sent:
        if deadline is None:
            process._finish_exchange(own_moves)
        else:
            process._finish_by(deadline, own_moves)
