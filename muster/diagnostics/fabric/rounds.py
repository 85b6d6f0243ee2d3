"""Which nodes to test together, and what their failures say. Nothing here touches a network."""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence

Pair = tuple[str, str]
Group = tuple[str, ...]
# Runs one round, in which no node is in two groups, and says for each group whether it passed.
Round = Callable[[Sequence[Group]], list[bool]]


def pairings(nodes: Sequence[str], *, all_pairs: bool) -> list[list[Pair]]:
    """The rounds of a round-robin tournament: all of them, or the first 1 + log2(nodes)."""
    if len(nodes) < 2:
        return []
    seats: list[str | None] = [*nodes]
    if len(seats) % 2:
        seats.append(None)
    count = len(seats) - 1 if all_pairs else min(len(seats) - 1, 1 + math.ceil(math.log2(len(nodes))))
    rounds = []
    for _ in range(count):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        rounds.append([(one, other) for one, other in facing if one is not None and other is not None])
        seats.insert(1, seats.pop())
    return rounds


def blame(tested: Collection[Pair], failed: Collection[Pair]) -> tuple[list[str], list[Pair]]:
    """The nodes at fault, and the failed pairs that they do not explain.

    A node is at fault if it failed with all of its partners, of whom at least two did well with another.
    """
    bad = set(failed)
    sound = {node for pair in tested if pair not in bad for node in pair}
    witnesses = Counter(node for pair in bad for node, partner in (pair, pair[::-1]) if partner in sound)
    nodes = [node for node, count in witnesses.items() if count > 1 and node not in sound]
    return sorted(nodes), [pair for pair in failed if not set(pair) & set(nodes)]


def narrow(nodes: Sequence[str], run: Round, *, all_pairs: bool) -> list[Group]:
    """Given that `nodes` fail together, the smallest groups that do: a node, the two ends of a link, or more.

    Without `all_pairs` it takes at most 2 log2(nodes) + 4 rounds, and stops at the first link that it finds.
    """
    if len(nodes) == 1:
        return [tuple(nodes)]
    alone: list[Group] = [(node,) for node in nodes]
    if failing := [group for group, fine in zip(alone, run(alone), strict=True) if not fine]:
        return failing
    if all_pairs and len(nodes) > 2:
        results = {
            pair: fine
            for pairs in pairings(nodes, all_pairs=True)
            for pair, fine in zip(pairs, run(pairs), strict=True)
        }
        culprits, links = blame(results, [pair for pair, fine in results.items() if not fine])
        return [*((node,) for node in culprits), *links] or [tuple(nodes)]
    return [_bisect(nodes, run)]


def _bisect(nodes: Sequence[str], run: Round) -> Group:
    known: dict[frozenset[str], bool] = {frozenset(nodes): False}

    def fails(*group: str) -> bool:
        if frozenset(group) not in known:
            known[frozenset(group)] = run([group])[0]
        return not known[frozenset(group)]

    # The shortest failing prefix ends in one culprit, and the shortest that fails together with it ends in the other.
    last = bisect.bisect_left(range(len(nodes) - 1), True, lo=1, key=lambda end: fails(*nodes[: end + 1]))
    first = bisect.bisect_left(range(last - 1), True, key=lambda end: fails(*nodes[: end + 1], nodes[last]))
    pair = (nodes[first], nodes[last])
    if not fails(*pair):
        return (*nodes[: first + 1], nodes[last])
    if (third := next((node for node in nodes if node not in pair), None)) is None:
        return pair
    with_any_partner = tuple(node for node in pair if fails(node, third))
    return with_any_partner if len(with_any_partner) == 1 else pair
