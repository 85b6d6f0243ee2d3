"""From the spec and what is observed to what must be done. One pure function, which the controller calls in a loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from muster.launcher.controller.phases import RUNNING
from muster.launcher.controller.phases import ReplicaPhase as Phase
from muster.launcher.controller.restarts import back_off_s, is_spent
from muster.launcher.controller.state import ReplicaState, Shortfall
from muster.launcher.workloads.base import Policy
from muster.protocol.spec import MAIN, Maintenance, Spec

RETRY_S = 2  # between a replica's searches for hardware
REGROW_S = 10  # the same, for a replica that is missing, or that runs and would rather be elsewhere
LAST_REQUESTS_S = 3600  # for requests that no other replica could finish
KEEP_GPUS_S = 600  # for a gang that waits for more; beyond that it lets go, as another may wait for these


@dataclass(slots=True)
class ReplicaView:
    state: ReplicaState
    policy: Policy
    busy: bool = False  # a front has, or may yet send, a request that needs it
    needed: bool = False  # it is leaving, and no replica that stays could take those requests up
    reachable: bool = True  # the agents of its nodes are heard
    doubtful: bool = False  # it has a GPU that has been retired, and has not looked for another since it last ran
    drained: bool = False  # it has a node that is to be emptied, or serves on hardware that has been retired
    wants_other_hardware: bool = False  # it cannot be replaced, and is on a drained node or short of ranks
    is_searching: bool = False
    taken: bool = False  # a higher priority takes some of its GPUs
    crowded: bool = False  # it would be better off on a node that has come back
    has_obeyed: bool = True  # its ranks all stand where the latest directive says


@dataclass(slots=True)
class Observed:
    replicas: Sequence[ReplicaView]
    has_served: bool = True
    has_failed: bool = False
    busy: bool = False  # a request is open
    drained: bool = False  # the fronts hold new requests back, and the others have ended
    growing: bool = False
    fronts_are_renewed: bool = True
    shortfall: Shortfall | None = None  # of the last growth, unless hardware or the spec has changed since


@dataclass(frozen=True)
class Grow:
    """Finds hardware for all of these new replicas, or for none. A count of None is the settings' own."""

    pool: str
    revision: int
    count: int | None


@dataclass(frozen=True)
class Order:
    """`search`: for other hardware, while it runs. `warn`: have it save and stop, so that it can move there.

    `preempt`: retire it for another deployment's sake.
    """

    verb: Literal["start", "move", "search", "warn", "retire", "preempt", "keep", "clear", "remove", "give_up"]
    replica: int


@dataclass(frozen=True)
class Conclude:
    """`settle`: all is as the spec says. `revert`: the change under way has failed. `fail`: so has the deployment.

    `advance`: a stage of the maintenance is over. `clear`: no request is waited for. `finish`: no process is left.
    """

    verb: Literal["settle", "advance", "revert", "fail", "clear", "finish"]
    culprit: int | None = None  # a replica; without one, the cause is the shortfall


Action = Grow | Order | Conclude

_SETTLED = Conclude("settle")


def reconcile(spec: Spec, observed: Observed, now: float) -> list[Action]:
    replicas = [seen.state for seen in observed.replicas]
    is_stopping = spec.stop_by is not None and (not observed.busy or now >= spec.stop_by)
    if is_stopping or observed.has_failed or (replicas and all(each.phase is Phase.DONE for each in replicas)):
        return _end(replicas)
    if failure := _failure(spec, observed):
        return [failure]
    # While it sleeps, its GPUs' memory is somebody else's. So a replica that fails then waits for the waking.
    is_asleep = spec.directive(spec.target.revision).mode.is_asleep
    present = [seen for seen in observed.replicas if not (is_asleep and seen.state.phase is Phase.PLACED)]
    is_watched = not observed.has_served or spec.fallback is not None
    actions: list[Action] = [order for seen in present if (order := _keep(seen, is_watched, now))]
    if spec.maintenance is not None:
        if not actions and _is_over(spec.maintenance, present, observed.drained, now):
            return [Conclude("advance")]
        return actions
    if is_asleep:
        return [_SETTLED] if spec.fallback is not None and not actions else actions
    return actions if spec.stop_by is not None else [*actions, *_resize_all(spec, observed, now)]


def starts_without_prefill(spec: Spec, shortfall: Shortfall | None) -> bool:
    """With --queue it serves while it waits for that pool. Two that held their GPUs idle could wait for each other."""
    is_planned = spec.target.pools[MAIN].size is not None
    return is_planned and spec.wanted.settings.cluster.queue and shortfall is not None and shortfall.is_for_room


def _end(replicas: Sequence[ReplicaState]) -> list[Action]:
    orders = [Order("clear", each.id) for each in replicas if each.phase in RUNNING]
    if orders or any(each.phase is Phase.CLEARING for each in replicas):
        return [Conclude("clear"), *orders]
    return [Conclude("clear"), Conclude("finish")]


def _is_over(maintenance: Maintenance, replicas: Sequence[ReplicaView], drained: bool, now: float) -> bool:
    """Whether its stage is. A replica that has lost a node is not waited for: it catches up when it starts."""
    if maintenance.stage in ("draining", "cutting"):
        return drained or (maintenance.stage == "draining" and now >= maintenance.drain_by)
    return all(
        seen.has_obeyed or seen.state.phase in (Phase.GIVEN_UP, Phase.RESERVED) or seen.state.shortfall is not None
        for seen in replicas
        if seen.state.phase in RUNNING or seen.state.lost_since is None
    )


def _failure(spec: Spec, observed: Observed) -> Conclude | None:
    staying = [seen.state for seen in observed.replicas if seen.state.leaving_since is None]
    given_up = [each for each in staying if each.phase is Phase.GIVEN_UP]
    if not observed.has_served:
        if given_up:
            return Conclude("fail", given_up[0].id)
        has_failed = observed.shortfall and not starts_without_prefill(spec, observed.shortfall)
        return Conclude("fail") if has_failed else None
    if spec.fallback is not None:
        for each in given_up:
            if each.revision == spec.target.revision and (spec.is_rolling or not each.has_served):
                return Conclude("revert", each.id)
        return None
    own = [seen.state for seen in observed.replicas if seen.state.pool == MAIN]  # which can do without the others
    for_good = [each for each in given_up if each.pool == MAIN and each.replace_at is None]
    if for_good and len(for_good) == len(own) >= spec.target.replicas:
        return Conclude("fail", max(for_good, key=lambda each: each.since).id)
    return None


def _keep(seen: ReplicaView, is_watched: bool, now: float) -> Order | None:
    """One replica's next step, whatever the others do. It is watched while a command waits for the outcome."""
    state, policy = seen.state, seen.policy
    is_out_of_restarts = state.fault is not None and is_spent(state.lives, policy)
    if state.leaving_since is not None:
        patience_s = max(policy.drain_s, LAST_REQUESTS_S) if seen.needed else policy.drain_s
        is_of_use = state.phase is Phase.SERVING or (seen.needed and state.phase is not Phase.GIVEN_UP)
        is_awaited = seen.busy and is_of_use and now < state.leaving_since + patience_s
        if state.phase is Phase.SERVING and policy.warning_signal is not None:
            return Order("warn", state.id)
        if state.phase is not Phase.CLEARING and not is_awaited:
            return Order("clear" if state.phase in RUNNING else "remove", state.id)
    elif seen.taken and state.phase is not Phase.GIVEN_UP and not is_out_of_restarts:
        return Order("preempt", state.id)
    elif state.replace_at is not None and now >= state.replace_at:
        return Order("retire", state.id)
    if state.phase is Phase.SERVING and not seen.is_searching:
        if state.next_placement is not None:
            return Order("warn", state.id)
        if seen.wants_other_hardware and (state.shortfall is None or now >= state.shortfall.at + REGROW_S):
            return Order("search", state.id)
    if state.phase is not Phase.PLACED:
        return None
    # What broke a first start would most likely break the next, after as long a wait.
    is_retried = state.has_served or policy.retries_first_start or not is_watched
    if is_out_of_restarts or (state.fault and not is_retried):
        return Order("give_up", state.id)
    if state.next_placement or (state.shortfall is None and (state.lost_since is not None or seen.doubtful)):
        return Order("move", state.id)
    # A gang may have waited for long, so it is planned anew even if its node is back: others may have the GPUs by now.
    if state.shortfall is not None and (state.lost_since is not None or not policy.can_be_replaced):
        if now >= (state.lost_since or state.shortfall.at) + policy.node_patience_s:
            return Order("give_up", state.id)
        idle_since = state.fault.time if state.fault else state.lost_since or now
        if not (policy.can_be_replaced or is_watched) and now >= idle_since + KEEP_GPUS_S:
            return Order("retire", state.id)
        return Order("move", state.id) if now >= state.shortfall.at + RETRY_S else None
    if state.fault and state.lives and now < state.lives[-1].ended + back_off_s(state.lives, policy):
        return None
    if state.starts and not seen.reachable:  # a start there would cost a restart, if the node is going down
        return None
    return Order("start", state.id)  # a doubtful GPU is better than none


def _resize_all(spec: Spec, observed: Observed, now: float) -> list[Action]:
    """The pools take turns, and the deployment has settled when all have."""
    is_settled = observed.fronts_are_renewed
    for role in spec.target.pools:
        actions = _resize(spec, role, observed, now)
        if actions != [_SETTLED] and (actions or spec.fallback is not None):
            return actions
        is_settled &= bool(actions)
    return [_SETTLED] if is_settled else []


def _resize(spec: Spec, role: str, observed: Observed, now: float) -> list[Action]:
    """Brings count and revision to the target. An old replica goes only when a new one serves, or needs room."""
    revision, wanted = spec.target.revision, spec.target.pools[role].size
    if wanted is None:
        return [] if observed.growing else [Grow(role, revision, None)]
    own = [seen for seen in observed.replicas if seen.state.pool == role]
    leaving = [seen for seen in own if seen.state.leaving_since is not None]
    staying = sorted((seen for seen in own if seen.state.leaving_since is None), key=_worth)
    fresh = [seen.state for seen in staying if _is_in_place(seen, revision)]
    stale = [seen for seen in staying if not _is_in_place(seen, revision)]
    if surplus := _surplus(fresh, [seen.state for seen in stale], wanted):
        return [Order("retire", each.id) for each in surplus]
    regretted = [seen for seen in leaving if seen.state.phase is Phase.SERVING and _is_in_place(seen, revision)]
    regretted = [seen for seen in regretted if not seen.taken]
    if leaving and not leaving[0].policy.can_be_replaced:  # a program never runs twice at once
        return []
    if regretted and len(fresh) < wanted:
        return [Order("keep", regretted[0].state.id)]
    have_started = all(each.has_served or each.phase is Phase.GIVEN_UP for each in fresh)
    if observed.growing or (stale and not have_started):
        return []
    # What is leaving will free its GPUs, so until then a shortfall says nothing.
    shortfall = observed.shortfall
    if leaving and (stale or shortfall or len(fresh) == wanted):
        return []
    outdated = [seen for seen in stale if seen.state.revision != revision]
    has_enough = len(fresh) == wanted or (shortfall is not None and len(staying) >= wanted)
    if spec.fallback is not None and has_enough and not outdated:
        return [_SETTLED] if have_started else []
    if len(fresh) == wanted:
        return []
    if shortfall is None:
        return [Grow(role, revision, 1 if stale or spec.fallback is None else wanted - len(fresh))]
    in_the_way = [seen.state for seen in outdated if not seen.drained and shortfall.is_for_room]
    if in_the_way and (len(staying) >= wanted or not spec.is_rolling):
        return [Order("retire", in_the_way[0].id)]
    if spec.fallback is not None:  # a change of settings alone has not failed for the lack of a replica
        asks_for_replicas = spec.fallback != spec.target or any(each.replicas for each in spec.open_changes)
        return [Conclude("revert") if asks_for_replicas else _SETTLED]
    return [Grow(role, revision, 1)] if now >= shortfall.at + REGROW_S else []


def _surplus(fresh: Sequence[ReplicaState], stale: Sequence[ReplicaState], wanted: int) -> list[ReplicaState]:
    """Both begin with those that would be missed least."""
    serving = sum(each.phase is Phase.SERVING for each in fresh)
    useless = [each for each in stale if each.phase is Phase.GIVEN_UP or not each.has_served]
    return [*fresh[: max(0, len(fresh) - wanted)], *(useless or stale[: max(0, serving + len(stale) - wanted)])]


def _is_in_place(seen: ReplicaView, revision: int) -> bool:
    return seen.state.revision == revision and not (seen.drained or seen.crowded)


def _worth(seen: ReplicaView) -> tuple[bool, bool, bool, int]:
    """Those that would be missed least come first."""
    return seen.state.phase is not Phase.GIVEN_UP, seen.state.phase is Phase.SERVING, seen.busy, -seen.state.id
