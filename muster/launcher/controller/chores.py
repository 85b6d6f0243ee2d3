"""Editing the spec for a chore, from the command that asks for it through its stages. Pure functions."""

from msgspec.structs import asdict, replace

from muster.errors import ConfigError
from muster.protocol.commands import InPlace
from muster.protocol.directives import CheckFolder, JoinTrainer, LeaveTrainer, Mode, ReceiveTensors, WeightOp, WeightSet
from muster.protocol.spec import Change, Chore, Spec
from muster.protocol.status import StoredError


def begun(spec: Spec, id: str, asked: InPlace, now: float) -> Spec:
    """Raises MusterError for one that cannot be done."""
    settings, weight_op = spec.wanted.settings, asked.weight_op
    if settings.workload.is_relayed:
        raise ConfigError("only muster's own engine does this; use the other's routes, with --relay-admin-routes")
    if isinstance(weight_op, JoinTrainer | ReceiveTensors) and settings.scaling.max_replicas is not None:
        raise ConfigError("with --max-replicas, new weights must come from a folder, from which new replicas can load")
    if isinstance(weight_op, ReceiveTensors) and spec.mode.weights != "device":
        raise ConfigError("its weights are asleep; wake them first")
    given = {name: value for name, value in asdict(asked).items() if value is not None and name != "weight_op"}
    chore = Chore(mode=replace(spec.mode, **given), weight_op=weight_op, drain_by=now + settings.health.drain_timeout)
    change = Change(id=id, summary=_summary(spec.mode, chore.mode, weight_op))
    return replace(spec, chore=chore, changes=(*spec.changes, change))


def advanced(spec: Spec, *, is_drained: bool, refusal: StoredError | None) -> Spec:
    """At the end of a stage. After the last, its change is left to be settled."""
    chore = spec.chore
    assert chore is not None
    if chore.stage == "finishing":
        return replace(spec, chore=None)
    if chore.stage == "draining" and not is_drained:
        return replace(spec, chore=replace(chore, stage="cutting"))
    spec = replace(spec, directives=spec.directives + 1)
    if refusal is not None:
        changes = *spec.changes[:-1], replace(spec.changes[-1], error=refusal)
        return replace(spec, chore=replace(chore, stage="finishing", mode=spec.mode), changes=changes)
    if chore.stage != "trying":
        return replace(spec, chore=replace(chore, stage="trying"))
    if isinstance(weight_op := chore.weight_op, CheckFolder | ReceiveTensors):
        old = spec.weights_of(spec.wanted)
        new = WeightSet(old.version + 1, getattr(weight_op, "folder", None), weight_op.label or old.label)
        spec = replace(spec, weights=spec.weights | {spec.wanted.origin: new})
    return replace(spec, chore=replace(chore, stage="finishing", weight_op=None), mode=chore.mode)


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
