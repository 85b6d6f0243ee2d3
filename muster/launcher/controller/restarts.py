"""Whether and when a replica is started again. Pure functions of its past lives."""

import itertools
from collections.abc import Collection, Sequence

from muster.launcher.controller.state import FailedAttempt
from muster.launcher.workloads.base import Policy

LASTING_S = 60  # a life that served this long ends a run of short ones
_STABLE_S = 1.0  # one that served this long was sound, so the next start need not back off
_MOST_BACK_OFF_S = 30
_MOST_REPLACEMENT_DELAY_S = 600
_GIVING_UP_KEPT_S = 3600


def with_life(lives: Sequence[FailedAttempt], life: FailedAttempt, policy: Policy) -> list[FailedAttempt]:
    """Keeps no more than a verdict can need, also after a refund."""
    return [*lives, life][-(policy.restarts + 8) :]


def refunded(lives: Sequence[FailedAttempt], attempts: Collection[int]) -> list[FailedAttempt]:
    return [life for life in lives if life.attempt not in attempts]


def is_spent(lives: Sequence[FailedAttempt], policy: Policy) -> bool:
    """Too many in the window; or too many short ones in a row, which slow starts would keep out of any window."""
    recent = sum(lives[-1].ended - life.ended <= policy.window_s for life in lives)
    return max(recent, _run_shorter_than(lives, LASTING_S)) > policy.restarts


def back_off_s(lives: Sequence[FailedAttempt], policy: Policy) -> float:
    if not policy.backs_off or not (run := _run_shorter_than(lives, _STABLE_S)):
        return 0
    return min(_MOST_BACK_OFF_S, 0.25 * 2 ** min(run, 8))


def with_giving_up(times: Sequence[float], now: float) -> list[float]:
    return [*(time for time in times if now - time < _GIVING_UP_KEPT_S), now][-8:]


def replacement_delay_s(times: Sequence[float]) -> float:
    """After a replica was given up for its crashes, at the last of these times."""
    return min(_MOST_REPLACEMENT_DELAY_S, _MOST_BACK_OFF_S * 2 ** (len(times) - 1))


def _run_shorter_than(lives: Sequence[FailedAttempt], seconds: float) -> int:
    return sum(1 for _ in itertools.takewhile(lambda life: life.served_s < seconds, reversed(lives)))
