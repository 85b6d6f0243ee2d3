"""Turning signals into an orderly stop."""

import contextlib
import signal
from collections.abc import Callable, Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StopSignals:
    """Ctrl-C raises KeyboardInterrupt, once. So does SIGTERM, unless `on_sigterm` gives it something gentler to do."""

    def __init__(self) -> None:
        self.on_sigterm: Callable[[], None] | None = None
        self._interruptible = True

    def hold(self) -> None:
        """From here on, nothing interrupts the clean-up."""
        self._interruptible = False

    def _handle(self, number: int, _: object) -> None:
        gentle, self.on_sigterm = self.on_sigterm, None
        if number == signal.SIGTERM and gentle is not None:
            gentle()
        elif self._interruptible:
            self.hold()
            raise KeyboardInterrupt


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
