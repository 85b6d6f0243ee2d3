"""Turning signals into an orderly stop."""

import contextlib
import signal
from collections.abc import Callable, Iterator

from muster.system.slurm import is_in_slurm_job

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class SlurmRepeats:
    """At a time limit Slurm sends SIGTERM twice, and the second does not mean "hurry"."""

    def __init__(self) -> None:
        self._has_had_one = False

    def is_one(self, number: int) -> bool:
        if number != signal.SIGTERM or not is_in_slurm_job():
            return False
        is_repeat, self._has_had_one = self._has_had_one, True
        return is_repeat


class StopSignals:
    """Ctrl-C raises KeyboardInterrupt, once. So does SIGTERM, unless `on_sigterm` gives it something gentler to do."""

    def __init__(self) -> None:
        self.on_sigterm: Callable[[], None] | None = None
        self._interruptible, self._repeats = True, SlurmRepeats()

    def hold(self) -> None:
        """From here on, nothing interrupts the clean-up."""
        self._interruptible = False

    def _handle(self, number: int, _: object) -> None:
        if self._repeats.is_one(number):
            return
        gentle, self.on_sigterm = self.on_sigterm, None
        if number == signal.SIGTERM and gentle is not None:
            gentle()
        elif self._interruptible:
            self.hold()
            raise KeyboardInterrupt


def block_slurms_sigterm() -> None:
    """Slurm ends a job with a SIGTERM to every process in it, and only the command should act on that.

    Call it before any thread starts. All that this process starts inherits the block, whatever handler it sets.
    """
    if is_in_slurm_job():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def unblock_sigterm_for_children() -> None:
    """This process still outlasts a SIGTERM that was blocked."""
    if signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        signal.signal(signal.SIGTERM, lambda *_: None)  # unlike SIG_IGN, a handler is not inherited
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


@contextlib.contextmanager
def stop_signals() -> Iterator[StopSignals]:
    signals = StopSignals()
    previous = {number: signal.getsignal(number) for number in _SIGNALS}
    for number, handler in previous.items():
        if number != signal.SIGHUP or handler != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signals._handle)
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
