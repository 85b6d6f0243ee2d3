"""Editing the spec as a command asks, and concluding that edit. Pure functions.

Changes that overlap share one way back, `Spec.fallback`, and all conclude when the deployment has settled.
"""

from collections.abc import Collection

from msgspec.structs import replace

from muster.configs.layout import MAX_RANKS
from muster.configs.options import with_values
from muster.configs.wording import counted
from muster.errors import ConfigError, DeploymentError, MusterError
from muster.launcher.controller.revisions import differences, restored, successor
from muster.protocol.edits import Rollback, Scale, Update, Upgrade
from muster.protocol.spec import PREFILL, Change, Pool, Revision, Spec, Target
from muster.protocol.status import StoredError

_CONCLUDED_KEPT = 32


def edited(spec: Spec, edit: Scale | Update | Rollback | Upgrade, *, on_gpus: bool) -> Spec:
    """Its last change is the edit's. Raises MusterError for an edit that cannot be made."""
    current, revision = spec.wanted, _revision(spec, edit, on_gpus=on_gpus)
    is_new, scaling, before = revision.number != current.number, revision.settings.scaling, spec.target.replicas
    asked = None if isinstance(edit, Rollback | Upgrade) else edit.replicas
    if asked is None:
        replicas = scaling.bounded(before)
        if is_new or scaling.max_replicas is None:  # a revision is not taken on trust, so one replica must prove it
            replicas = max(1, replicas)
    else:
        scaling.check(replicas := asked)
        if replicas > MAX_RANKS:
            raise ConfigError(f"--dp {replicas} is past the {MAX_RANKS:,} ranks that muster plans for")
    if is_new or replicas != before or scaling != current.settings.scaling:
        grows = replicas > before or scaling.prefill_replicas > spec.target.prefill_replicas
        _check_free_to_change(spec, revision, starts_replicas=is_new or grows or bool(scaling.max_replicas))
    if is_new and spec.is_rolling:
        _check_no_upgrade_overlaps(spec, edit)
    if isinstance(edit, Upgrade):
        summary, spec = f"upgrading to muster {edit.version}", replace(spec, version=edit.version)
    elif is_new:
        summary = f"{'rolling back to' if isinstance(edit, Rollback) else 'rolling out'} revision {revision.number}"
    else:
        summary = "changing its settings" if asked is None else f"scaling to {counted(replicas, 'replica')}"
    details = differences(current, revision)
    if is_new and not details:  # it differed only in what a rollback leaves as it is
        details.append(f"revision: {current.number} -> {revision.number}")
    if replicas != before:
        details.append(f"replicas: {before} -> {replicas}")
    named = None if isinstance(edit, Scale) else revision.number
    change = Change(id=edit.id, summary=summary, details=tuple(details), revision=named, replicas=asked)
    if scaling.prefill_replicas != spec.target.prefill_replicas:
        change = replace(change, prefill_replicas=scaling.prefill_replicas)
    return replace(
        spec,
        generation=spec.generation + 1,
        revisions=(*(each for each in spec.revisions if each.number != revision.number), revision),
        target=replace(spec.target, revision=revision.number)
        .resized(replicas)
        .resized(scaling.prefill_replicas, PREFILL),
        fallback=spec.fallback or spec.target,
        changes=(*spec.changes, change),
    )


def reverted(spec: Spec, error: MusterError, *, for_lack_of_room: bool) -> Spec:
    """Gives up the new revision or the new count, whichever is to blame. With neither, it gives up the way back."""
    fallback, target = spec.fallback, spec.target
    assert fallback is not None
    has_grown = target.replicas > fallback.replicas or target.prefill_replicas > fallback.prefill_replicas
    if fallback.revision != target.revision and not (for_lack_of_room and has_grown):
        with_count = any(each.revision == target.revision and each.replicas for each in spec.open_changes)
        way_back = fallback if with_count else replace(target, revision=fallback.revision)
    else:
        way_back = replace(target, pools=fallback.pools) if has_grown else target
        if any(each.revision == target.revision and each.replicas for each in spec.open_changes):
            way_back = fallback  # one command asked for both
    if spec.is_rolling and target.prefill_replicas != fallback.prefill_replicas:
        way_back = fallback  # one update asked for both
    if PREFILL in target.pools:
        way_back = replace(way_back, pools=way_back.pools | {PREFILL: Pool(size=way_back.prefill_replicas)})
    failed = [each for each in spec.open_changes if _holds(each, target) and not _holds(each, way_back)]
    if way_back == target:
        failed = [each for each in spec.open_changes if each.error is None]
    changes = tuple(replace(each, error=StoredError.of(error)) if each in failed else each for each in spec.changes)
    revisions = tuple(_in_step(each, way_back) for each in spec.revisions)
    spec = replace(spec, generation=spec.generation + 1, revisions=revisions, target=way_back, changes=changes)
    return settled(spec) if way_back == target else spec


def settled(spec: Spec) -> Spec:
    replaced = StoredError.of(DeploymentError("a later change replaced it"))
    changes = [
        each
        if each.concluded
        else replace(each, concluded=True, error=each.error or (None if _holds(each, spec.target) else replaced))
        for each in spec.changes
    ]
    previous = spec.fallback.revision if spec.fallback and spec.is_rolling else spec.previous
    kept = _CONCLUDED_KEPT + len(spec.open_changes)
    return replace(spec, fallback=None, previous=previous, changes=tuple(changes[-kept:]))


def pruned(spec: Spec, in_use: Collection[int]) -> Spec:
    """The highest revision stays too, so that no number is given twice."""
    kept = {*in_use, spec.target.revision, spec.previous, spec.fallback and spec.fallback.revision, _highest(spec)}
    revisions = tuple(each for each in spec.revisions if each.number in kept)
    if len(revisions) == len(spec.revisions):
        return spec
    weights = {each.origin: spec.weights[each.origin] for each in revisions if each.origin in spec.weights}
    return replace(spec, revisions=revisions, weights=weights)


def _check_free_to_change(spec: Spec, revision: Revision, *, starts_replicas: bool) -> None:
    if spec.mode.is_asleep:
        raise DeploymentError("it is asleep; `muster wake` comes first")
    if starts_replicas and spec.weights_of(revision).is_only_in_memory:
        raise DeploymentError(
            "its weights came from a trainer, so a new replica has nowhere to load them from; "
            "save them, and update its weights from that folder"
        )


def _check_no_upgrade_overlaps(spec: Spec, edit: Scale | Update | Rollback | Upgrade) -> None:
    """Either would take the other's revision on trust, and could not tell whose fault a failure was."""
    assert spec.fallback is not None
    is_upgrading = spec.revision(spec.fallback.revision).version != spec.wanted.version
    if isinstance(edit, Upgrade) or (is_upgrading and isinstance(edit, Update)):
        raise DeploymentError(f"it is {spec.open_changes[-1].summary}; try again when that is over")


def _revision(spec: Spec, edit: Scale | Update | Rollback | Upgrade, *, on_gpus: bool) -> Revision:
    if isinstance(edit, Update):
        return successor(spec.wanted, edit.settings, edit.content, _highest(spec) + 1, on_gpus=on_gpus)
    if isinstance(edit, Upgrade) and edit.version != spec.wanted.version:
        return replace(spec.wanted, number=_highest(spec) + 1, version=edit.version)
    if isinstance(edit, Scale | Upgrade):
        return spec.wanted
    if spec.is_rolling and spec.fallback is not None:
        return restored(spec.revision(spec.fallback.revision), spec.wanted)
    if spec.previous is None:
        raise ConfigError(f"no revision served before revision {spec.target.revision}")
    return restored(spec.revision(spec.previous), spec.wanted)


def _holds(change: Change, target: Target) -> bool:
    counts_hold = change.replicas in (None, target.replicas) and change.prefill_replicas in (
        None,
        target.prefill_replicas,
    )
    return counts_hold and change.revision in (None, target.revision)


def _in_step(revision: Revision, target: Target) -> Revision:
    """The wanted revision's settings say how large the prefill pool is."""
    if revision.number != target.revision:
        return revision
    return replace(revision, settings=with_values(revision.settings, {"prefill_replicas": target.prefill_replicas}))


def _highest(spec: Spec) -> int:
    return max(each.number for each in spec.revisions)
