"""Times what a rank on a CPU computes by itself. Whole steps would not do, since collectives make them equally long."""

import contextlib
import os
import time
from collections.abc import Iterator

from muster.protocol.vitals import Vitals


class TimedVitals(Vitals):
    """Only what leads up to an all-reduce counts. All ranks of a group do that alike, but only one of them samples."""

    _schedstat: int | None = None
    _since: float | None = None
    _computed_s = 0.0

    def can_time(self) -> bool:
        """For the thread that computes. Without the kernel's count of its waits, a busy machine would look slow."""
        with contextlib.suppress(OSError):
            self._schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        return self._schedstat is not None

    def start_timing(self) -> None:
        self._since, self._computed_s = self._own_clock(), 0.0

    def stop_timing(self) -> float:
        self._since = None
        return self._computed_s

    @contextlib.contextmanager
    def in_collective(self, name: str) -> Iterator[None]:
        if self._since is not None and name == "all-reduce":
            self._computed_s += self._own_clock() - self._since
        with super().in_collective(name):
            yield
        if self._since is not None:
            self._since = self._own_clock()

    def _own_clock(self) -> float:
        """It stands still while the thread waits for a core."""
        assert self._schedstat is not None
        while True:
            waited_ns, now = os.pread(self._schedstat, 64, 0).split()[1], time.perf_counter()
            if os.pread(self._schedstat, 64, 0).split()[1] == waited_ns:  # or it has lost its core in between
                return now - int(waited_ns) / 1e9
