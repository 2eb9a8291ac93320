"""One service's process, started again whenever it ends."""

import contextlib
import http.client
import signal
import ssl
import subprocess
import time

from kvrelay.launcher.plan import Service
from kvrelay.shared.errors import StartupError
from kvrelay.shared.logs import Logger

log = Logger(__name__)

_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.25, 30.0
_STABLE_SECONDS = 30.0  # a process that was ready for this long has earned a prompt restart
_FIRST_START_TRIES = 3
_MISCONFIGURED = 2  # the exit status of a StartupError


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

    def tend(self) -> None:
        """Starts it when that is due, and notes when it is ready or has ended. Raises if it cannot start at all."""
        now = time.monotonic()
        if self._process is None:
            if now >= self._start_at:
                arguments, environment = self.service.invocation()
                self._process = subprocess.Popen(
                    arguments,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stderr=self._stderr,
                    process_group=self._process_group,
                )
        elif (status := self._process.poll()) is not None:
            self._schedule_restart(status, now)
        elif self._ready_at is None and self._answers_ready():
            self._ready_at, self.has_been_ready = now, True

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

    def _answers_ready(self) -> bool:
        settings, authority = self.service.settings, f"{self.service.host}:{self.service.settings.http_port}"
        connection = http.client.HTTPConnection(authority, timeout=1)
        with contextlib.suppress(OSError, http.client.HTTPException):
            if settings.tls_cert:
                # It is our own child and we send it nothing, while its certificate is for its public name.
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
                context.load_cert_chain(settings.tls_cert, settings.tls_key)
                connection = http.client.HTTPSConnection(authority, timeout=1, context=context)
            with contextlib.closing(connection):
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
        return False
