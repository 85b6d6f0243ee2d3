"""Pairing and narrowing, over simulated clusters of every size."""

import itertools
import math
import random

import pytest

from muster.diagnostics.fabric.links import check_links, check_speeds, connected
from muster.diagnostics.fabric.rounds import narrow, pairings
from muster.diagnostics.report import Link
from tests.diagnostics.machines import problems

SIZES = [2, 3, 4, 5, 8, 9, 33, 256]


def names(count):
    return [f"n{index}" for index in range(count)]


def narrowed(nodes, fails, all_pairs=False):
    rounds = []

    def run(groups):
        members = [node for group in groups for node in group]
        assert len(members) == len(set(members))
        rounds.append(groups)
        return [not fails(group) for group in groups]

    found = narrow(nodes, run, all_pairs=all_pairs)
    assert all_pairs or len(rounds) <= 2 * math.ceil(math.log2(len(nodes))) + 4
    return [set(group) for group in found]


def mesh(count, broken):
    ways = itertools.permutations(names(count), 2)
    return [Link(source=one, target=other, error="timed out" if broken(one, other) else None) for one, other in ways]


@pytest.mark.parametrize("count", SIZES)
def test_rounds_grow_as_the_logarithm_unless_every_pair_is_asked_for(count):
    nodes = names(count)
    few, every = pairings(nodes, all_pairs=False), pairings(nodes, all_pairs=True)
    assert len(few) <= 1 + math.ceil(math.log2(count))
    assert all(sum(node in pair for pairs in few for pair in pairs) >= min(2, count - 1) for node in nodes)
    assert all(len({node for pair in pairs for node in pair}) == 2 * len(pairs) for pairs in every)
    assert sorted(sorted(pair) for pairs in every for pair in pairs) == sorted(
        map(sorted, itertools.combinations(nodes, 2))
    )


@pytest.mark.parametrize("count", SIZES)
def test_a_failing_collective_is_narrowed_to_its_link_or_node(count):
    nodes, rng = names(count), random.Random(count)
    for _ in range(20):
        link, bad = set(rng.sample(nodes, 2)), rng.choice(nodes)
        for all_pairs in {False, count < 100}:
            assert narrowed(nodes, lambda group, link=link: link <= set(group), all_pairs) == [link]
            assert narrowed(nodes, lambda group, bad=bad: bad in group, all_pairs) == [{bad}]
            cut_off = narrowed(nodes, lambda group, bad=bad: bad in group and len(group) > 1, all_pairs)
            assert cut_off == [{bad} if count > 2 else set(nodes)]


def test_a_link_that_only_a_rings_neighbours_use_is_found():
    nodes = names(16)
    for link in map(set, itertools.pairwise(nodes)):

        def fails(group, link=link):
            return any({one, other} == link for one, other in itertools.pairwise((*group, group[0])))

        assert narrowed(nodes, fails) == [link]


def test_a_failure_that_no_pair_shows_blames_no_pair():
    assert narrowed(names(8), lambda group: len(group) >= 5) == [set(names(5))]


@pytest.mark.parametrize(
    ("count", "broken", "expected"),
    [
        (4, lambda one, other: other == "n2", [("n2", "n2 cannot be reached from n0, n1, n3")]),
        (4, lambda one, other: one == "n2", [("n2", "n2 cannot reach n0, n1, n3")]),
        (3, lambda *way: "n1" in way, [("n1", "n1 cannot be reached"), ("n1", "n1 cannot reach")]),
        (4, lambda *way: way == ("n3", "n1"), [("n3", "the link from n3 to n1 fails")]),
        (4, lambda *way: set(way) == {"n1", "n3"}, [("n1", "the link between n1 and n3 fails both ways")]),
        (2, lambda *way: True, [("n0", "the link between n0 and n1")]),
        (40, lambda *way: True, [(None, "780 links fail")]),
    ],
)
def test_broken_links_are_pinned(count, broken, expected):
    links = mesh(count, broken)
    findings = list(check_links(links))
    assert [each.node for each in findings] == [node for node, _ in expected]
    assert all(each.message.startswith(said) for each, (_, said) in zip(findings, expected, strict=True))
    kept = connected(names(count), links)
    assert len(kept) == (1 if count == 40 else count - 1)
    assert not any(broken(*way) for way in itertools.permutations(kept, 2))


@pytest.mark.parametrize("count", [3, 8])
def test_a_slow_node_is_told_from_a_slow_link(count):
    def speeds(slow):
        ways = itertools.permutations(names(count), 2)
        return list(check_speeds([Link(source=a, target=b, gbit_per_s=1 if slow(a, b) else 20) for a, b in ways]))

    assert problems(speeds(lambda *way: "n2" in way)) == [("warning", "n2", "links")]
    (finding,) = speeds(lambda *way: way == ("n2", "n1"))
    assert "between n1 and n2 carries 1 Gbit/s, and others 20" in finding.message
    assert speeds(lambda *way: True) == []
