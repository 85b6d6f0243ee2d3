"""The table that tells the fronts where requests go, and when they must wait. It only reads."""

from muster.launcher.controller.editor import SpecEditor
from muster.launcher.controller.phases import ReplicaPhase
from muster.launcher.controller.state import State
from muster.launcher.controller.status_builder import StatusBuilder
from muster.protocol.edits import Edit
from muster.protocol.fronts import Model, Route, RoutingTable
from muster.protocol.spec import PREFILL, Spec
from muster.protocol.status import StoredError
from muster.protocol.wire import Endpoint


def routing_table(status: StatusBuilder, tiers: dict[str, Endpoint]) -> RoutingTable:
    """Its version is 0."""
    state, spec, condition = status.state, status.editor.spec, status.condition
    settings = spec.wanted.settings
    routes: dict[ReplicaPhase, list[Route]] = {ReplicaPhase.SERVING: [], ReplicaPhase.STARTING: []}
    for replica in status.replicas:
        if (service := replica.state.service) is not None and replica.state.phase in routes:
            revision = spec.revision(replica.state.revision)
            route = Route(
                start=replica.current_start,
                model=revision.compatibility_id,
                backend=service.backend,
                inbox=service.inbox,
                max_request_tokens=service.max_request_tokens,
                width=replica.workload.settings.engine.max_running_requests,
                leaving=replica.state.leaving_since is not None,
                nodes=tuple(replica.nodes) if replica.places[0].host_cache_bytes else (),
                prefills=replica.state.pool == PREFILL,
                slowdown=replica.attempt.slowdown if replica.attempt else 1.0,
                epoch=spec.weights_of(revision).epoch,
            )
            routes[replica.state.phase].append(route)
    is_changing = spec.stop_by is not None or spec.maintenance is not None
    is_changing |= any(each.leaving_since is not None for each in state.replicas)
    return RoutingTable(
        version=0,
        state=condition,
        health=status.health(condition),
        models=_models(spec, state),
        routes=routes[ReplicaPhase.SERVING],
        canaries=routes[ReplicaPhase.STARTING],
        crashes=[replica.crash for replica in status.replicas if replica.crash],
        quarantine=[fingerprint for fingerprint, _ in state.quarantine],
        capacity=max(1, spec.target.replicas) * settings.engine.max_running_requests,
        max_queued=settings.server.max_queued_requests,
        tiers=tiers,
        by_prefix=settings.server.routing == "prefix" and not settings.engine.disable_prefix_cache,
        has_served=state.has_served,
        urgent=is_changing or not spec.target.replicas or len(state.fronts) > 1,
        pause=_pause(spec),
        asleep=spec.next_mode.is_asleep or (spec.mode.paused and spec.stop_by is not None),
        idle=state.has_served and not spec.target.replicas,
        hold_s=settings.health.pending_timeout if condition == "pending" else None,
        steerable=settings.engine.enable_memory_saver,
        weight_version=spec.weights_of(spec.wanted).label,
        outcomes=_outcomes(status.editor, status.fronts.edits()),
        refusal=_refusal(status),
        ending=state.phase.is_ending,
        head=state.head,
        own_key=status.editor.own_key,
    )


def _models(spec: Spec, state: State) -> list[Model]:
    """The wanted one is last."""
    wanted = spec.wanted
    revisions = (spec.revision(each.revision) for each in state.replicas)
    others = {each.compatibility_id: each for each in revisions if each.compatibility_id != wanted.compatibility_id}
    return [
        Model(
            number=each.compatibility_id,
            content=each.content,
            settings=each.settings.model,
            server=each.settings.server,
            workload=each.settings.workload,
        )
        for each in (*others.values(), wanted)
    ]


def _pause(spec: Spec) -> str | None:
    if spec.maintenance is not None:
        return spec.maintenance.stage
    return "paused" if spec.mode.paused else None


def _outcomes(editor: SpecEditor, edits: list[Edit]) -> dict[str, StoredError | None]:
    """Of those that are over."""
    over = {}
    for edit in edits:
        if (outcome := editor.outcome(edit.id)) is None:
            continue
        if outcome.change is None or outcome.change.concluded:
            over[edit.id] = outcome.change.error if outcome.change else outcome.refusal
    return over


def _refusal(status: StatusBuilder) -> str | None:
    if status.state.error is not None:
        return f"The deployment has failed: {status.detail()}"
    if status.state.phase.is_ending:
        return "The server was stopped."
    return None if status.editor.spec.stop_by is None else "The server is shutting down."
