"""From the spec and what is observed to what must be done. One pure function, which the controller calls in a loop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from muster.launcher.controller.restarts import back_off_s, is_spent
from muster.launcher.controller.state import ReplicaState, Shortfall
from muster.launcher.workloads.base import Policy
from muster.protocol.spec import Chore, Spec

RETRY_S = 2  # between a replica's searches for hardware
REGROW_S = 10  # the same, for a replica that is missing
LAST_REQUESTS_S = 3600  # for requests that no other replica could finish


@dataclass(frozen=True)
class ReplicaView:
    state: ReplicaState
    policy: Policy
    busy: bool = False  # a front has, or may yet send, a request that needs it
    needed: bool = False  # it is leaving, and no replica that stays could take those requests up
    lost: bool = False  # it has a lost node
    doubtful: bool = False  # or a GPU that has been retired
    drained: bool = False  # or a node that is to be emptied
    crowded: bool = False  # it would be better off on a node that has come back
    has_obeyed: bool = True  # its ranks have all answered the latest directive


@dataclass(frozen=True)
class Observed:
    replicas: Sequence[ReplicaView]
    has_served: bool = True
    busy: bool = False  # a request is open
    drained: bool = False  # the fronts hold new requests back, and the others have ended
    growing: bool = False
    shortfall: Shortfall | None = None  # of the last growth, unless hardware or the spec has changed since


@dataclass(frozen=True)
class Grow:
    """Finds hardware for all of these new replicas, or for none. A count of None is the settings' own."""

    revision: int
    count: int | None


@dataclass(frozen=True)
class Order:
    verb: Literal["start", "move", "retire", "keep", "clear", "remove", "give_up"]
    replica: int


@dataclass(frozen=True)
class Conclude:
    """`settle`: all is as the spec says. `revert`: the change under way has failed. `fail`: so has the deployment.

    `advance`: a stage of the chore is over.
    """

    verb: Literal["settle", "advance", "revert", "fail", "finish"]
    culprit: int | None = None  # a replica; without one, the cause is the shortfall


Action = Grow | Order | Conclude

_RUNNING = ("starting", "serving")


def reconcile(spec: Spec, observed: Observed, now: float) -> list[Action]:
    replicas = [seen.state for seen in observed.replicas]
    stopping = spec.stop_by is not None and (not observed.busy or now >= spec.stop_by)
    if stopping or (replicas and all(each.phase == "done" for each in replicas)):
        actions: list[Action] = [Order("clear", each.id) for each in replicas if each.phase in _RUNNING]
        return actions if actions or any(each.phase == "clearing" for each in replicas) else [Conclude("finish")]
    if failure := _failure(spec, observed):
        return [failure]
    watched = not observed.has_served or spec.fallback is not None
    # While it sleeps, its GPUs' memory is somebody else's. So a replica that fails then waits for the waking.
    is_asleep = spec.directive(spec.target.revision).mode.is_asleep
    present = [seen for seen in observed.replicas if not (is_asleep and seen.state.phase == "placed")]
    actions = [order for seen in present if (order := _keep(seen, watched, now))]
    if spec.chore is not None:
        return actions or [Conclude("advance")] * _is_over(spec.chore, present, observed.drained, now)
    if is_asleep:
        return actions or [Conclude("settle")] * bool(spec.fallback)
    return actions if spec.stop_by is not None else [*actions, *_resize(spec, observed, now)]


def _is_over(chore: Chore, replicas: Sequence[ReplicaView], drained: bool, now: float) -> bool:
    """Whether its stage is."""
    if chore.stage in ("draining", "cutting"):
        return drained or (chore.stage == "draining" and now >= chore.drain_by)
    return all(seen.has_obeyed or seen.state.phase == "given_up" for seen in replicas)


def _failure(spec: Spec, observed: Observed) -> Conclude | None:
    staying = [seen.state for seen in observed.replicas if seen.state.leaving_since is None]
    given_up = [each for each in staying if each.phase == "given_up"]
    if not observed.has_served:
        return Conclude("fail", given_up[0].id if given_up else None) if given_up or observed.shortfall else None
    if spec.fallback is not None:
        for each in given_up:
            if each.revision == spec.target.revision and (spec.is_rolling or not each.has_served):
                return Conclude("revert", each.id)
    elif given_up and len(given_up) == len(observed.replicas) >= (spec.target.replicas or 0):
        return Conclude("fail", max(given_up, key=lambda each: each.since).id)
    return None


def _keep(seen: ReplicaView, watched: bool, now: float) -> Order | None:
    """One replica's next step, whatever the others do. It is `watched` while a command waits for the outcome."""
    state, policy = seen.state, seen.policy
    if state.leaving_since is not None:
        patience_s = max(policy.drain_s, LAST_REQUESTS_S * seen.needed)
        is_of_use = state.phase == "serving" or (seen.needed and state.phase != "given_up")
        if state.phase != "clearing" and not (seen.busy and is_of_use and now < state.leaving_since + patience_s):
            return Order("clear" if state.phase in _RUNNING else "remove", state.id)
    if state.phase != "placed":
        return None
    # What broke a first start would most likely break the next, after as long a wait.
    is_retried = state.has_served or policy.retries_first_start or not watched
    if state.fault and (is_spent(state.lives, policy) or not is_retried):
        return Order("give_up", state.id)
    if state.shortfall is None and (seen.lost or seen.doubtful):
        return Order("move", state.id)
    if seen.lost and state.shortfall is not None:
        if now >= (state.fault.time if state.fault else state.since) + policy.node_patience_s:
            return Order("give_up", state.id)
        return Order("move", state.id) if now >= state.shortfall.at + RETRY_S else None
    if state.fault and state.lives and now < state.lives[-1].ended + back_off_s(state.lives, policy):
        return None
    return Order("start", state.id)  # a doubtful GPU is better than none


def _resize(spec: Spec, observed: Observed, now: float) -> Iterator[Action]:
    """Brings count and revision to the target. An old replica goes only when a new one serves, or needs room."""
    revision, wanted = spec.target
    if wanted is None:
        yield from [Grow(revision, None)] * (not observed.growing)
        return
    staying = sorted((seen for seen in observed.replicas if seen.state.leaving_since is None), key=_worth)
    fresh = [seen.state for seen in staying if _is_in_place(seen, revision)]
    stale = [seen for seen in staying if not _is_in_place(seen, revision)]
    serving = sum(each.phase == "serving" for each in fresh)
    useless = [seen for seen in stale if seen.state.phase == "given_up" or not seen.state.has_served]
    replaced = useless or stale[: max(0, serving + len(stale) - wanted)]
    if surplus := [*fresh[: max(0, len(fresh) - wanted)], *(seen.state for seen in replaced)]:
        yield from (Order("retire", each.id) for each in surplus)
        return
    leaving = [seen for seen in observed.replicas if seen.state.leaving_since is not None]
    regretted = [seen.state for seen in leaving if seen.state.phase == "serving" and _is_in_place(seen, revision)]
    if regretted and len(fresh) < wanted:
        yield Order("keep", regretted[0].id)
        return
    started = all(each.has_served or each.phase == "given_up" for each in fresh)
    shortfall = observed.shortfall
    # What is leaving will free its GPUs, so until then a shortfall says nothing.
    if observed.growing or (stale and not started) or (leaving and (stale or shortfall or len(fresh) == wanted)):
        return
    outdated = [seen for seen in stale if seen.state.revision != revision]
    has_enough = len(fresh) == wanted or (shortfall is not None and len(staying) >= wanted)
    in_the_way = [seen.state for seen in outdated if not seen.drained and shortfall and shortfall.is_for_room]
    if spec.fallback is not None and has_enough and not outdated:
        yield from [Conclude("settle")] * started
    elif len(fresh) == wanted:
        return
    elif shortfall is None:
        yield Grow(revision, 1 if stale or spec.fallback is None else wanted - len(fresh))
    elif in_the_way and (len(staying) >= wanted or not spec.is_rolling):
        yield Order("retire", in_the_way[0].id)
    elif spec.fallback is not None:
        yield Conclude("revert")
    elif now >= shortfall.at + REGROW_S:
        yield Grow(revision, 1)


def _is_in_place(seen: ReplicaView, revision: int) -> bool:
    return seen.state.revision == revision and not (seen.drained or seen.crowded)


def _worth(seen: ReplicaView) -> tuple[bool, bool, bool, int]:
    """Those that would be missed least come first."""
    return seen.state.phase != "given_up", seen.state.phase == "serving", seen.busy, -seen.state.id
