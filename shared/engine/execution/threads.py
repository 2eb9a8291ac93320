"""How many threads a step on the CPU uses."""

import time

import psutil
import torch

_WINDOW_SECONDS = 0.2  # The system counts idle time in ticks of 10 ms, so a shorter window would be noisy.


class ThreadShare:
    """Uses half of the threads while other programs, such as a second worker, keep the cores busy.

    Every operation ends with its threads waiting for each other, so one that has lost its core holds up all of them.
    """

    def __init__(self) -> None:
        self._most = self._current = torch.get_num_threads()
        self._measured_at, self._spare_seconds = time.monotonic(), _spare_seconds()

    def adjust(self) -> None:
        """Call it on the thread that runs the steps, and between layers too, since a step can take seconds."""
        if self._most == 1 or (elapsed := time.monotonic() - self._measured_at) < _WINDOW_SECONDS:
            return
        before, self._spare_seconds = self._spare_seconds, _spare_seconds()
        self._measured_at += elapsed
        spare_cores = (self._spare_seconds - before) / elapsed
        wanted = self._most if spare_cores > 0.75 * self._most else self._most // 2
        if wanted != self._current:
            torch.set_num_threads(wanted)
            self._current = wanted


def _spare_seconds() -> float:
    """The cores' time that no other process has used."""
    system = psutil.cpu_times()
    return system.idle + getattr(system, "iowait", 0.0) + time.process_time()
