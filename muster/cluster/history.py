"""What follows from a cluster's history of incidents. These are pure functions, so all controllers agree."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter

from msgspec.structs import replace

from muster.cluster.placement import ALL_GPUS, GpuKey
from muster.protocol.health import CLEARED, Incident, Part, Unwell

BREAKER_SHARE = 0.25  # of a cluster's GPUs, the most that are retired
_SAME_S = 600  # a signal that comes again within this is the same incident
_KEPT_S, _MOST_KEPT = 90 * 24 * 3600, 500


def in_order(incidents: Iterable[Incident]) -> list[Incident]:
    return sorted(incidents, key=attrgetter("time", "name", "signal"))


def open_incidents(history: Iterable[Incident]) -> list[Incident]:
    """For each part, the first that retires it since it was last cleared. Oldest first."""
    first: dict[Part, Incident] = {}
    for incident in in_order(history):
        if incident.signal == CLEARED:
            first.pop(incident.part, None)
        elif incident.retires:
            first.setdefault(incident.part, incident)
    return list(first.values())


def unwell(history: Iterable[Incident], gpus: Mapping[str, int]) -> list[Unwell]:
    """`gpus` counts those of each node that the cluster has now.

    This is the breaker: once the retired parts would pass their share, later ones are only suspect. The first part is
    retired however small the cluster is.
    """
    found, taken, most, has_tripped = [], Counter[str](), BREAKER_SHARE * sum(gpus.values()), False
    for incident in open_incidents(history):
        is_first, own = not taken.total(), gpus.get(incident.node, 0)
        taken[incident.node] = own if incident.gpu is None else min(own, taken[incident.node] + 1)
        has_tripped |= taken.total() > most and not is_first
        found.append(Unwell("suspect" if has_tripped else "retired", incident))
    return found


def retired_keys(parts: Iterable[Unwell]) -> set[GpuKey]:
    """As `placement.without` takes them."""
    incidents = (each.incident for each in parts if each.state == "retired")
    return {(each.node, each.uuid or each.gpu or ALL_GPUS) for each in incidents}


def is_news(incident: Incident, history: Iterable[Incident]) -> bool:
    """Agents repeat what they have seen, and the agents of several deployments see the same."""
    own = [each for each in history if each.part == incident.part]
    cleared_at = max((each.time for each in own if each.signal == CLEARED), default=0)
    alike = [each for each in own if each.signal == incident.signal]
    if incident.retires:
        return incident.time > cleared_at and all(each.time <= cleared_at for each in alike)
    return all(incident.time > each.time + _SAME_S for each in alike)


def clearing(history: Collection[Incident], incidents: Iterable[Incident], detail: str, now: float) -> list[Incident]:
    """What closes those open incidents, even if a node's clock is ahead of this one."""
    closers = []
    for incident in incidents:
        latest = max(each.time for each in history if each.part == incident.part)
        closers.append(replace(incident, time=max(now, latest + 0.001), signal=CLEARED, detail=detail, retires=False))
    return closers


def undraining(history: Collection[Incident], node: str, now: float) -> list[Incident]:
    there = [each for each in open_incidents(history) if each.node == node]
    return clearing(history, there, "was cleared by muster undrain", now)


def outdated(history: Collection[Incident], now: float) -> list[Incident]:
    """The oldest go first, so that no incident outlives what cleared it. Open ones stay."""
    still_open = set(open_incidents(history))
    others = [each for each in in_order(history) if each not in still_open]
    return [each for age, each in enumerate(reversed(others)) if age >= _MOST_KEPT or now - each.time > _KEPT_S]
