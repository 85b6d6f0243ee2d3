"""Comparing what the replicas answer to the fixed prompt, with each other and with their own first answers."""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from muster.configs.model import Precision
from muster.launcher.controller.phases import ReplicaPhase
from muster.launcher.controller.replica import Replica
from muster.launcher.registry.journal import Journal
from muster.protocol.vitals import Answer

# The mean difference of a token's log-probability that is still rounding. That depends on what else is in the step.
_FLOAT32, _COARSER = 0.02, 0.5


class _Heard(NamedTuple):
    model: tuple[int, int, Precision | None]  # its revision, the version of its weights, and its number formats
    first: Answer
    latest: Answer


class Answers:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._heard: dict[int, _Heard] = {}  # by replica
        self._told: set[int] = set()

    def observe(self, replicas: Iterable[Replica]) -> None:
        present = set()
        for replica in replicas:
            state, attempt = replica.state, replica.attempt
            present.add(state.id)
            if attempt is None or (answer := attempt.answer) is None or state.phase is not ReplicaPhase.SERVING:
                continue
            model, before = (state.revision, answer.version, state.placement.plan.precision), self._heard.get(state.id)
            if before is None or before.latest != answer:
                self._heard[state.id] = _Heard(
                    model, before.first if before and before.model == model else answer, answer
                )
                if detail := self._judge(state.id):
                    attempt.doubt(detail)
        for id in self._heard.keys() - present:
            del self._heard[id]

    def _judge(self, id: int) -> str | None:
        """Why its answer is wrong. One that any other replica shares is not."""
        own, precision = self._heard[id], self._heard[id].model[2]
        others = [each.latest for other, each in self._heard.items() if other != id and each.model == own.model]
        is_fine = precision is not None and precision.dtype == "float32" and not precision.fp8_cache
        tolerance = _FLOAT32 if is_fine else _COARSER
        if any(distance(own.latest, other) <= tolerance for other in others):
            return None
        if (moved := distance(own.latest, own.first)) > tolerance:
            del self._heard[id]  # so that it is no witness, and its next start is judged anew
            return f"its replica's answer to a fixed prompt has changed, by {moved:.2g} in a token's log-probability"
        if any(distance(one, other) <= tolerance for one, other in itertools.combinations(others, 2)):
            del self._heard[id]
            return "its replica's answer to a fixed prompt differs from that of the other replicas"
        if others and id not in self._told:
            self._told.add(id)
            message = f"Replica {id} answers a fixed prompt unlike any other, and no majority says which is right"
            self._journal.note(message, "warning")
        return None


def distance(one: Answer, other: Answer) -> float:
    """Between the nearest of their tries."""
    return min(_mean_difference(*pair) for pair in itertools.product(one.tries, other.tries))


def _mean_difference(one: Sequence[float], other: Sequence[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(one, other, strict=False))
