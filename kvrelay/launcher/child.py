"""One service's process, started again whenever it ends or hangs."""

import enum
import math
import signal
import subprocess
import time

from kvrelay.launcher.plan import Service
from kvrelay.shared.errors import StartupError
from kvrelay.shared.rpc.ready_pipe import ReadyPipe
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.worker.settings import WorkerSettings

log = Logger(__name__)

_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.25, 30.0
_STABLE_SECONDS = 30.0  # A process that was ready for this long is restarted after the first delay again.
_FIRST_START_TRIES = 3
_MISCONFIGURED = 2  # A command exits with this status after a StartupError.
# A longer gap between two calls of `tend` means that the launcher was suspended, and does not count against the child.
_MAX_GAP_SECONDS = 1.0


class _State(enum.Enum):
    WAITING = enum.auto()  # There is no process, and the next one starts at `_start_at`.
    LOADING = enum.auto()  # The process has not been ready yet.
    SERVING = enum.auto()  # The process has been ready since `_ready_at`, and counts as hung if it stops saying so.


class Child:
    """Owns a service's process and its ready pipe. Only the launcher's main thread uses it, by calling `tend` often."""

    def __init__(self, service: Service, process_group: int, stderr: int | None) -> None:
        self.service = service
        self.has_been_ready = False  # This stays true across restarts.
        self._process_group = process_group
        self._stderr = stderr
        self._state = _State.WAITING
        self._process: subprocess.Popen[bytes] | None = None
        self._start_at = 0.0
        self._ready_at = 0.0
        self._delay_seconds = _FIRST_DELAY_SECONDS
        self._failures = 0
        self._ready_pipe = ReadyPipe()
        self._tended_at = 0.0
        self._unready_seconds = 0.0  # The time since the process last said that it is ready.

    def tend(self) -> None:
        """Starts it when that is due, and notes when it is ready or has ended. Raises if it cannot start at all."""
        now = time.monotonic()
        self._unready_seconds += min(now - self._tended_at, _MAX_GAP_SECONDS)
        self._tended_at = now
        if self._process is None:
            if now >= self._start_at:
                self._start()
        elif (status := self._process.poll()) is not None:
            self._schedule_restart(status, now)
        elif self._ready_pipe.take():
            self._note_ready(now)
        elif self._state is _State.SERVING and self._unready_seconds > self._hung_seconds:
            log.warning("killing a worker that hangs", child=self.service.name, seconds=round(self._unready_seconds))
            self._unready_seconds = 0.0
            self._process.kill()

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def terminate(self) -> None:
        if self._process:
            self._process.terminate()
            self._process.send_signal(signal.SIGCONT)  # A stopped process would not act on SIGTERM.

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def close(self) -> None:
        self.kill()
        self._ready_pipe.close()

    @property
    def _hung_seconds(self) -> float:
        """This is longer than a worker takes to drain. The front door never counts as hung, since it is not ready
        whenever its workers are not."""
        settings = self.service.settings
        return settings.stuck_seconds + settings.drain_seconds if isinstance(settings, WorkerSettings) else math.inf

    def _note_ready(self, now: float) -> None:
        if self._state is _State.LOADING:
            self._state = _State.SERVING
            self._ready_at = now
        self._unready_seconds = 0.0
        self.has_been_ready = True

    def _start(self) -> None:
        self._state = _State.LOADING
        self._ready_pipe.take()  # This discards what the last process wrote.
        arguments, environment = self.service.invocation()
        self._process = subprocess.Popen(
            arguments,
            env=environment | self._ready_pipe.environment,
            stdin=subprocess.DEVNULL,
            stderr=self._stderr,
            pass_fds=[self._ready_pipe.writing],
            process_group=self._process_group,
        )

    def _schedule_restart(self, status: int, now: float) -> None:
        how = f"signal {-status}" if status < 0 else f"status {status}"
        self._failures += 1
        if not self.has_been_ready and (status == _MISCONFIGURED or self._failures == _FIRST_START_TRIES):
            hint = "the system may be out of memory" if status == -signal.SIGKILL else "its message is above"
            raise StartupError(f"{self.service.name} could not start ({how}); {hint}")
        if self._state is _State.SERVING and now - self._ready_at > _STABLE_SECONDS:
            self._delay_seconds = _FIRST_DELAY_SECONDS
        log.warning("restarting", child=self.service.name, ended_with=how, in_seconds=self._delay_seconds)
        self._state = _State.WAITING
        self._process = None
        self._start_at = now + self._delay_seconds
        self._delay_seconds = min(2 * self._delay_seconds, _MAX_DELAY_SECONDS)
