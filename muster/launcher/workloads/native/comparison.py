"""Comparing the ranks of one replica with each other: their pace, and their checksums of what they hold alike."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from muster.launcher.workloads.native.watch import RankWatch
from muster.protocol.vitals import Pace

WINDOW_S = 10
_WINDOWS, _LEAST_SAMPLES = 3, 5
_SLOW, _WELL = 4 / 3, 1.2  # times its peers' time
_AGREEMENTS_TO_TRUST, _DIFFERENCES_TO_BLAME = 3, 2


class Stragglers:
    """A rank is slow from its third slow window in a row, until one in which it keeps up."""

    def __init__(self, ranks: Sequence[RankWatch], now: float) -> None:
        self._ranks, self._began = ranks, now
        self._before: dict[RankWatch, Pace] = {}
        self._slow_windows = Counter[RankWatch]()

    def observe(self, now: float) -> list[RankWatch]:
        """Returns those that have just become slow."""
        if now - self._began < WINDOW_S:
            return []
        paces = {rank: rank.vitals.pace for rank in self._ranks if rank.vitals.pace}
        times = {}
        for rank, pace in paces.items():
            before = self._before.get(rank, Pace(pace.work))
            if pace.samples - before.samples >= _LEAST_SAMPLES:
                times[rank] = (pace.seconds - before.seconds) / (pace.samples - before.samples)
        if len(times) < 2:  # the window goes on until there has been work
            return []
        self._began, self._before, found = now, paces, []
        for rank, seconds in times.items():
            peers = [peer for peer in times if peer is not rank and paces[peer].work == paces[rank].work]
            allowed_s = [times[peer] * _excess(paces[rank], paces[peer]) for peer in peers]
            if not peers or (usual_s := statistics.median(allowed_s)) <= 0:
                continue
            rank.slowdown = seconds / usual_s
            self._slow_windows[rank] = self._slow_windows[rank] + 1 if rank.slowdown > _SLOW else 0
            if self._slow_windows[rank] >= _WINDOWS and not rank.straggles:
                found.append(rank)
            rank.straggles = rank in found or (rank.straggles and rank.slowdown > _WELL)
        return found


def _excess(own: Pace, peer: Pace) -> float:
    """How many times its peer's work a rank may have, at most."""
    return max([1.0, *(share / max(1, other) for share, other in zip(own.shares, peer.shares, strict=True))])


class Checksums:
    """Of the hidden states that the last stage's groups end a step with.

    Unlike processors, and some all-reduces, round differently on each rank. So a group counts only if its processors
    are alike, and once it has agreed.
    """

    def __init__(self, ranks: Sequence[RankWatch]) -> None:
        groups: dict[tuple[int, int | None], list[RankWatch]] = defaultdict(list)
        for rank in ranks:
            groups[rank.place.pp_rank, rank.place.attn_dp_rank].append(rank)
        self._groups = {rank: group for group in groups.values() for rank in group}
        # By each group's first rank:
        self._compared = Counter[RankWatch]()  # the last step
        self._agreements, self._differences = Counter[RankWatch](), Counter[RankWatch]()

    def compare(self, heard: RankWatch) -> list[RankWatch]:
        """Returns the ranks that have just come to differ from most, or all of a group that has no majority."""
        first, *_ = group = self._groups[heard]
        if not heard.vitals.checksums or heard.vitals.checksums[-1][0] <= self._compared[first]:
            return []
        if len({rank.vitals.pace and rank.vitals.pace.work for rank in group}) > 1:
            return []
        known = {rank: dict(rank.vitals.checksums) for rank in group}
        for step in sorted(set.intersection(*map(set, known.values()))):
            if step <= self._compared[first]:
                continue
            self._compared[first] = step
            ((usual, count),) = Counter(sums[step] for sums in known.values()).most_common(1)
            if count == len(group):
                self._agreements[first] += 1
                self._differences[first] = 0
            elif self._agreements[first] >= _AGREEMENTS_TO_TRUST:
                self._differences[first] += 1
                if self._differences[first] == _DIFFERENCES_TO_BLAME:
                    return [rank for rank in group if known[rank][step] != usual or 2 * count <= len(group)]
        return []
