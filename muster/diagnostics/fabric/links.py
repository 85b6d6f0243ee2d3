"""Testing the links between nodes, and pinning what is wrong on a node or a link."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from muster.configs.wording import counted, listed
from muster.diagnostics.fabric.rounds import blame, pairings
from muster.diagnostics.fabric.session import Session
from muster.diagnostics.report import Finding, Link, error, warning

_SLOWER = 5  # times the median link; a busy node makes smaller differences
_MOST_LINKS = 16

_FIREWALL_FIX = "allow TCP on all ports between the nodes (firewall, security group, routes), or choose another --nic"
_MTU_FIX = "give the NICs and every switch port between them the same MTU"


def survey_links(session: Session, *, all_pairs: bool) -> tuple[list[Link], int]:
    """Tries every link in one round, since that is cheap. Speed is measured with each node in one pair at a time.

    Returns the links, and the number of rounds of pairs.
    """
    nodes = session.nodes
    tried = session.try_links(
        {node: {other: session.addresses[other] for other in nodes if other != node} for node in nodes}
    )
    links = {(link.source, link.target): link for link in tried}
    rounds = pairings(session.nodes, all_pairs=all_pairs)
    for pairs in rounds:
        for ways in (pairs, [(target, source) for source, target in pairs]):
            measured = session.measure_links([way for way in ways if way in links and not links[way].error])
            links |= {(link.source, link.target): link for link in measured}
    return list(links.values()), len(rounds)


def check_links(links: Sequence[Link]) -> Iterator[Finding]:
    broken = {(link.source, link.target): link for link in links if link.error}
    for end, far_end, verb in ((1, 0, "cannot be reached from"), (0, 1, "cannot reach")):
        ways = {(link.source, link.target) for link in links}
        working = {way[far_end] for way in ways - broken.keys()}
        totals, failures = Counter(way[end] for way in ways), Counter(way[end] for way in broken)
        for node in [node for node, count in failures.items() if count == totals[node]]:
            own = [way for way in broken if way[end] == node]
            # Only partners that do well with others show that this node is the one at fault.
            if sum(way[far_end] in working for way in own) > 1:
                example = broken[own[0]]
                message = f"{node} {verb} {listed([way[far_end] for way in own])}: {example.error}"
                yield error(node, "links", message, _fix(example))
                broken = {way: link for way, link in broken.items() if way not in own}
    singly = [link for way, link in broken.items() if way[::-1] not in broken or way < way[::-1]]
    if len(singly) > _MOST_LINKS:
        message = f"{counted(len(singly), 'link')} fail, such as {_name(singly[0])}: {singly[0].error}"
        yield error(None, "links", message, _fix(singly[0]))
        return
    for link in singly:
        both = (link.target, link.source) in broken
        which = f"between {link.source} and {link.target} fails both ways" if both else f"{_name(link)} fails"
        yield error(link.source, "links", f"the link {which}: {link.error}", _fix(link))


def check_speeds(links: Sequence[Link]) -> Iterator[Finding]:
    speeds: dict[tuple[str, str], float] = {}  # each pair's slower way
    for link in links:
        if link.gbit_per_s is not None:
            pair = (min(link.source, link.target), max(link.source, link.target))
            speeds[pair] = min(link.gbit_per_s, speeds.get(pair, link.gbit_per_s))
    if not speeds:
        return
    # Among three nodes a slow one is in most of the pairs, so the yardstick is the median of each node's best.
    nodes = {node for pair in speeds for node in pair}
    usual = statistics.median_high(max(speed for pair, speed in speeds.items() if node in pair) for node in nodes)
    culprits, pairs = blame(speeds, [pair for pair, speed in speeds.items() if speed * _SLOWER < usual])
    fix = "check the cable, the switch port and the speed that ethtool shows, and look for other traffic"
    for node in culprits:
        best = max(speed for pair, speed in speeds.items() if node in pair)
        yield warning(node, "links", f"its links carry {best:.3g} Gbit/s at best, and others' {usual:.3g}", fix)
    for one, other in pairs:
        message = f"the link between {one} and {other} carries {speeds[one, other]:.3g} Gbit/s, and others {usual:.3g}"
        yield warning(one, "links", message, fix)


def connected(nodes: Sequence[str], links: Sequence[Link]) -> list[str]:
    """`nodes` less a few, so that no broken link is left among them."""
    broken = [{link.source, link.target} for link in links if link.error]
    kept = list(nodes)
    while ends := Counter(node for pair in broken if pair <= set(kept) for node in pair):
        kept.remove(max(reversed(kept), key=ends.__getitem__))
    return kept


def check_lost(session: Session) -> Iterator[Finding]:
    for node, reason in session.lost.items():
        yield error(node, "links", f"its links could not be tested: {reason}", "mend that, and test again")


def _name(link: Link) -> str:
    return f"from {link.source} to {link.target}"


def _fix(link: Link) -> str:
    return _MTU_FIX if "large ones" in (link.error or "") else _FIREWALL_FIX
