"""One service's process, started again whenever it ends or hangs."""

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
_STABLE_SECONDS = 30.0  # a process that was ready for this long has earned a prompt restart
_FIRST_START_TRIES = 3
_MISCONFIGURED = 2  # the exit status of a StartupError
_MAX_GAP_SECONDS = 1.0  # of a longer gap between two calls of `tend`, the rest is our own pause and not the child's


class Child:
    def __init__(self, service: Service, process_group: int, stderr: int | None) -> None:
        self.service = service
        self.has_been_ready = False
        self._process_group = process_group
        self._stderr = stderr
        self._process: subprocess.Popen[bytes] | None = None
        self._ready_at: float | None = None  # of the current process
        self._start_at = 0.0
        self._delay_seconds = _FIRST_DELAY_SECONDS
        self._failures = 0
        self._ready_pipe = ReadyPipe()
        self._tended_at = 0.0
        self._unready_seconds = 0.0  # since the current process was last ready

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
            self._ready_at, self._unready_seconds, self.has_been_ready = self._ready_at or now, 0.0, True
        elif self._ready_at is not None and self._unready_seconds > self._hung_seconds:
            log.warning("killing a worker that hangs", child=self.service.name, seconds=round(self._unready_seconds))
            self._unready_seconds = 0.0
            self._process.kill()

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def terminate(self) -> None:
        if self._process:
            self._process.terminate()
            self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def close(self) -> None:
        self.kill()
        self._ready_pipe.close()

    @property
    def _hung_seconds(self) -> float:
        """Longer than a worker takes to drain. The front door is not ready whenever its workers are not."""
        settings = self.service.settings
        return settings.stuck_seconds + settings.drain_seconds if isinstance(settings, WorkerSettings) else math.inf

    def _start(self) -> None:
        self._ready_pipe.take()  # what the last process left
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
        if self._ready_at is not None and now - self._ready_at > _STABLE_SECONDS:
            self._delay_seconds = _FIRST_DELAY_SECONDS
        log.warning("restarting", child=self.service.name, ended_with=how, in_seconds=self._delay_seconds)
        self._process, self._ready_at, self._start_at = None, None, now + self._delay_seconds
        self._delay_seconds = min(2 * self._delay_seconds, _MAX_DELAY_SECONDS)
