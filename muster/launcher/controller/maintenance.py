"""Editing the spec for a maintenance, from the edit that asks for it through its stages. Pure functions."""

from msgspec.structs import replace

from muster.configs.wording import counted
from muster.errors import ConfigError, DeploymentError, MusterError
from muster.protocol.directives import CheckFolder, JoinTrainer, LeaveTrainer, Mode, ReceiveTensors, WeightOp, WeightSet
from muster.protocol.edits import Maintain
from muster.protocol.spec import Change, Maintenance, Spec
from muster.protocol.status import StoredError


def begun(spec: Spec, edit: Maintain, ranks: int, now: float) -> Spec:
    """Raises MusterError for one that cannot be done."""
    settings, weight_op = spec.wanted.settings, edit.weight_op
    if spec.open_changes:
        raise DeploymentError(f"it is {spec.open_changes[-1].summary}; try again when that is over")
    if settings.workload.is_relayed:
        raise ConfigError("only muster's own engine does this; use the other's routes, with --relay-admin-routes")
    if isinstance(weight_op, JoinTrainer | ReceiveTensors) and settings.scaling.max_replicas is not None:
        raise ConfigError("with --max-replicas, new weights must come from a folder, from which new replicas can load")
    if isinstance(weight_op, ReceiveTensors) and spec.mode.weights != "device":
        raise ConfigError("its weights are asleep; wake them first")
    if isinstance(weight_op, JoinTrainer) and weight_op.first_rank + ranks > weight_op.size:
        raise ConfigError(
            f"its {counted(ranks, 'rank')} join from rank_offset on, so world_size must be at least "
            f"{weight_op.first_rank + ranks}"
        )
    asked = {name: getattr(edit, name) for name in Mode.__struct_fields__}
    mode = replace(spec.mode, **{name: value for name, value in asked.items() if value is not None})
    flushes, drain_by = weight_op is None and set(asked.values()) == {None}, now + settings.health.drain_timeout
    maintenance = Maintenance(id=edit.id, mode=mode, weight_op=weight_op, flushes=flushes, drain_by=drain_by)
    change = Change(id=edit.id, summary=_summary(spec.mode, mode, weight_op))
    return replace(spec, maintenance=maintenance, changes=(*spec.changes, change))


def after_draining(spec: Spec, *, is_drained: bool) -> Spec:
    assert spec.maintenance is not None
    return replace(spec, maintenance=replace(spec.maintenance, stage="preparing" if is_drained else "cutting"))


def kept(spec: Spec, files: dict[str, str]) -> Spec:
    """Once all ranks have prepared it. `files` are those of a folder with new weights."""
    maintenance, weights, old = spec.maintenance, spec.weights, spec.weights_of(spec.wanted)
    assert maintenance is not None
    if isinstance(weight_op := maintenance.weight_op, CheckFolder | ReceiveTensors):
        folder = weight_op.folder if isinstance(weight_op, CheckFolder) else None
        new = WeightSet(old.version + 1, folder, weight_op.label or old.label, files, maintenance.id)
        weights = weights | {spec.wanted.origin: new}
    elif maintenance.flushes:
        weights = weights | {spec.wanted.origin: replace(old, epoch=maintenance.id)}
    return replace(_finishing(spec, maintenance.mode), weights=weights)


def undone(spec: Spec, error: MusterError) -> Spec:
    failed = replace(spec.changes[-1], error=StoredError.of(error))
    return replace(_finishing(spec, spec.mode), changes=(*spec.changes[:-1], failed))


def _finishing(spec: Spec, mode: Mode) -> Spec:
    assert spec.maintenance is not None
    maintenance = replace(spec.maintenance, stage="finishing", mode=mode, weight_op=None)
    return replace(spec, maintenance=maintenance, mode=mode, maintained=maintenance.id)


def _summary(before: Mode, after: Mode, weight_op: WeightOp | None) -> str:
    match weight_op:
        case CheckFolder():
            return f"taking new weights from {weight_op.folder}"
        case ReceiveTensors():
            return "taking new weights from a trainer"
        case JoinTrainer() | LeaveTrainer():
            return f"{'joining' if isinstance(weight_op, JoinTrainer) else 'leaving'} a trainer's group"
    if before == after:
        return "emptying its prefix cache"
    if before.paused != after.paused:
        return "pausing" if after.paused else "going on"
    wakes = after.cache > before.cache or (after.weights == "device" != before.weights)
    return "waking" if wakes else "going to sleep"
