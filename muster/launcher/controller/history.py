"""The load of the last few minutes, for the status."""

from collections import deque

from muster.protocol.status import LoadSample
from muster.system.clock import Clock

_EVERY_S, _KEPT = 5, 60


class History:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.samples: deque[LoadSample] = deque(maxlen=_KEPT)
        self._last: tuple[float, float] | None = None  # when, and the count of tokens then
        self._most_requests = 0

    def observe(self, *, requests: int, tokens: float, replicas: int) -> None:
        """`tokens` counts all that were ever generated."""
        now = self._clock.monotonic()
        self._most_requests = max(self._most_requests, requests)
        then, before = self._last = self._last or (now, tokens)
        if now - then >= _EVERY_S:
            rate = round(max(0, tokens - before) / (now - then), 1)
            self.samples.append(
                LoadSample(time=self._clock.time(), requests=self._most_requests, tokens_per_s=rate, replicas=replicas)
            )
            self._last, self._most_requests = (now, tokens), requests
