"""Who is named, from the paces, checksums and answers that ranks report."""

from types import SimpleNamespace

import pytest

from muster.configs.model import Precision
from muster.launcher.controller.answers import Answers
from muster.launcher.controller.phases import ReplicaPhase
from muster.launcher.registry.journal import Journal
from muster.launcher.workloads.native.comparison import WINDOW_S, Checksums, Stragglers
from muster.protocol.vitals import Answer, Pace, Vitals


class Rank:
    def __init__(self, work="", heads=1):
        self.vitals, self.straggles, self.slowdown = Vitals(pace=Pace(work, (heads,))), False, None
        self.place = SimpleNamespace(pp_rank=0, attn_dp_rank=None)


def slow_after_each(windows, ranks):
    stragglers, slow = Stragglers(ranks, 0), []
    for number, times in enumerate(windows, 1):
        for rank, seconds in zip(ranks, times, strict=True):
            pace = rank.vitals.pace
            rank.vitals.pace = pace._replace(samples=pace.samples + 10, seconds=pace.seconds + seconds)
        stragglers.observe(number * WINDOW_S)
        slow.append([index for index, rank in enumerate(ranks) if rank.straggles])
    return slow


def test_a_rank_is_slow_after_three_windows_and_until_it_keeps_up():
    windows = [(1, 1.5, 1), (9, 13, 9), (1, 1.5, 1), (1, 1.25, 1), (1, 1.1, 1)]
    assert slow_after_each(windows, [Rank(), Rank(), Rank()]) == [[], [], [1], [1], []]


def test_neither_bursts_nor_other_work_nor_a_larger_shard_make_a_rank_slow():
    assert not any(slow_after_each([(1, 5), (1, 5), (1, 1)] * 3, [Rank(), Rank()]))
    assert not any(slow_after_each([(1, 2, 2)] * 5, [Rank("H100"), Rank("A100"), Rank("H100", heads=2)]))


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        (["aaa", "bbb", "ccc", "dxd", "exe"], [1]),
        (["aa", "bb", "cc", "dx", "ex"], [0, 1]),
        (["aaa", "bbb", "ccc", "dxd", "eee", "fxf"], []),
        (["ab", "cd", "ef", "gh", "ij", "kl"], []),
    ],
    ids=["one of three", "no majority", "never twice in a row", "they have never agreed"],
)
def test_checksums_name_the_rank_that_comes_to_differ(steps, named):
    ranks, found = [Rank() for _ in steps[0]], []
    checksums = Checksums(ranks)
    for number, sums in enumerate(steps, 1):
        for rank, checksum in zip(ranks, sums, strict=True):
            rank.vitals.checksums += ((number, ord(checksum)),)
            found += checksums.compare(rank)
    assert found == [ranks[index] for index in named]


@pytest.mark.parametrize(
    ("dtype", "rounds", "doubted"),
    [
        ("float32", [[0], [0.01], [0.1]], [0]),
        ("bfloat16", [[0], [0.3], [-0.3]], []),
        ("float32", [[0], [(0, 3)]], []),
        ("float32", [[0, 0], [0, 1], [0, 0]], [1]),
        ("float32", [[0, 1], [0, 1], [0, 0]], []),
        ("float32", [[1, 0, 0], [1, 0, 0]], [0]),
    ],
    ids=["alone", "rounding", "one try of two", "it changes", "two that never agreed", "a majority"],
)
def test_answers_name_the_replica_that_changes_or_is_outvoted(dtype, rounds, doubted):
    answers, found = Answers(Journal(aloud=False)), []
    placement = SimpleNamespace(plan=SimpleNamespace(precision=Precision(dtype, False, False)))
    for number, values in enumerate(rounds):
        replicas = []
        for id, value in enumerate(values):
            tries = tuple((each, each) for each in (value if isinstance(value, tuple) else [value]))
            attempt = SimpleNamespace(answer=Answer(number, 0, tries), doubt=lambda _, id=id: found.append(id))
            state = SimpleNamespace(id=id, revision=1, phase=ReplicaPhase.SERVING, placement=placement)
            replicas.append(SimpleNamespace(state=state, attempt=attempt))
        answers.observe(replicas)
    assert found == doubted
