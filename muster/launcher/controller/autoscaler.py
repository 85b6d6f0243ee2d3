"""How many replicas the load calls for: more at once, fewer only after a while. It is given the time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from muster.configs.scaling import ScalingSettings

BUSY = 0.8  # the share of a replica's requests, and of its cache, that it is meant to use
UP_AFTER_S = 2  # a shorter burst is over long before a replica could start


class Demand(NamedTuple):
    requests: int  # open, on a replica or not
    running: int
    width: int  # requests that one replica runs at once
    cache_use: Sequence[float]  # of each replica that serves, from 0 to 1

    def replicas(self) -> int:
        """A request that waits is taken to need as much cache as one that runs."""
        by_cache = sum(self.cache_use) * self.requests / max(self.running, 1)
        return min(self.requests, math.ceil(max(self.requests / self.width, by_cache) / BUSY))


class Autoscaler:
    def __init__(self) -> None:
        self._decided: int | None = None
        self._needed_at: dict[int, float] = {}  # when each count was last called for
        self._short_since: float | None = None

    def decide(self, settings: ScalingSettings, replicas: int, demand: Demand, now: float) -> int:
        """`replicas` is the count that is wanted now. One that was set by hand is held for the delay, too."""
        if replicas != self._decided:
            self._needed_at = {replicas: now}
        needed = settings.bounded(demand.replicas())
        if needed <= replicas:
            self._short_since = None
        elif self._short_since is None:
            self._short_since = now
        if self._short_since is not None and replicas and now - self._short_since < UP_AFTER_S:
            needed = replicas
        else:
            self._short_since = None
        self._needed_at[needed] = now
        self._needed_at = {count: at for count, at in self._needed_at.items() if now - at < settings.scale_down_delay}
        self._decided = settings.bounded(max(self._needed_at))
        return self._decided
