"""The time, for code that a simulation runs on a clock of its own. The module `time` is the real one."""

from typing import Protocol


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def time(self) -> float:
        """Since the epoch."""
