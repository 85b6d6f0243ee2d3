"""When the agent of a detached deployment starts a controller. One that is not needed finds that out, and exits."""

from typing import Literal

from muster.protocol.agents import ANOTHER_IS_IN_CHARGE, DEPLOYMENT_IS_OVER
from muster.system.processes import Activity

TAKEOVER_S = 10  # of silence from a controller elsewhere; its own agent restarts it well within this
_HUNG_S = 60
_STABLE_S = 10
_MOST_BACK_OFF_S = 30


class Standby:
    def __init__(self, now: float, *, first: bool, jitter_s: float) -> None:
        self._jitter_s = jitter_s  # so that not all nodes try at once
        self._heard_at = now - (TAKEOVER_S + jitter_s) if first else now
        self._started_at, self._short_lives = now, 0
        self.lacks_record = False  # a full disk kept it from the last controller, which then takes it for ended

    def hear(self, now: float) -> None:
        self._heard_at = now

    def decide(
        self, now: float, *, present: bool, status: int | None, activity: Activity | None
    ) -> Literal["start", "kill", "end"] | None:
        """The other arguments describe this node's own controller, which is present until another replaces it."""
        if present and status is None:
            hung = now - max(self._heard_at, self._started_at) > _HUNG_S
            return "kill" if activity == "stopped" or hung else None
        if status == DEPLOYMENT_IS_OVER and not self.lacks_record:
            return "end"
        waits = not present or status == ANOTHER_IS_IN_CHARGE
        if waits and now - self._heard_at < TAKEOVER_S + self._jitter_s:
            self._short_lives = 0
            return None
        if present and now - self._started_at < min(_MOST_BACK_OFF_S, 2**self._short_lives - 1):
            return None
        was_heard = self._heard_at > self._started_at + (0 if status is None or status < 0 else _STABLE_S)
        self._short_lives = 0 if was_heard or not present else min(self._short_lives + 1, 8)
        self._started_at = now
        return "start"
