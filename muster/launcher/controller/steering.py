"""Everything that changes a deployment's spec: commands, the autoscaler, and the end of a change."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from muster.configs.options import with_values
from muster.configs.settings import Settings
from muster.configs.wording import counted
from muster.errors import ConfigError, DeploymentError, MusterError
from muster.launcher.controller.autoscaler import Autoscaler, Demand
from muster.launcher.controller.changes import edited, pruned, reverted, settled
from muster.launcher.controller.chores import advanced
from muster.launcher.controller.revisions import check_fixed
from muster.launcher.controller.state import State
from muster.launcher.registry.journal import Journal
from muster.protocol.commands import Edit
from muster.protocol.directives import JoinTrainer, Mode, WeightOp
from muster.protocol.spec import Change, Spec
from muster.protocol.status import StoredError


class Steering:
    """`launched` has the API key. `on_edit` is called when replicas may have to come or go."""

    def __init__(
        self, spec: Spec, state: State, launched: Settings, journal: Journal, on_edit: Callable[[], None]
    ) -> None:
        self.spec, self._state, self._launched, self._journal, self._on_edit = spec, state, launched, journal, on_edit
        self._autoscaler = Autoscaler()

    def change(self, edit: Edit) -> Change | None:
        """None if the edit was made from settings that have changed since. Raises MusterError to refuse it."""
        if known := next((each for each in self.spec.changes if each.id == edit.id), None):
            return known
        if not self._state.has_served:
            raise DeploymentError("it is still starting")
        if edit.settings is not None:
            if edit.base not in (None, self.spec.generation):
                return None
            key = {"api_key": self._launched.server.api_key} if edit.keeps_key else {}
            check_fixed(self._launched, with_values(edit.settings, key))
        spec = edited(self.spec, edit, time.time())
        change = spec.changes[-1]
        if edit.in_place is not None:
            _check_group(edit.in_place.weight_op, sum(len(each.placement.plan.ranks) for each in self._state.replicas))
            self._edit(spec)
        elif not edit.dry_run:
            if spec.wanted.model not in self._state.sources:
                self._state.sources[spec.wanted.model] = edit.source
            if change.details:
                self._journal.note(f"{change.summary.capitalize()} ({'; '.join(change.details)})")
            self.retry(lacking_hardware=False)
            self._edit(spec)
        return change

    def retry(self, *, lacking_hardware: bool) -> None:
        """Retires the replicas that were given up, or only those for that cause, so that new ones are started."""
        for replica in self._state.replicas:
            if replica.phase == "given_up" and (replica.shortfall is not None or not lacking_hardware):
                replica.leaving_since = time.time()

    def settle(self) -> None:
        before, self.spec = self.spec, settled(self.spec)
        if any(each.details for each in before.open_changes):
            replicas = counted(self.spec.target.replicas or 0, "replica")
            self._journal.note(f"Revision {self.spec.target.revision} serves with {replicas}")

    def advance(self, *, is_drained: bool, refusal: StoredError | None) -> None:
        """Ends a stage of the chore."""
        self.spec = advanced(self.spec, is_drained=is_drained, refusal=refusal)
        if self.spec.chore is None:
            self.spec = settled(self.spec)
            doing, error = (change := self.spec.changes[-1]).summary, change.error
            if error is None:
                self._journal.note(f"Done {doing}", aloud=False)
            else:
                self._journal.note(f"{doing[0].upper()}{doing[1:]} failed: {error.message}", "warning")

    def revert(self, error: MusterError, *, for_lack_of_room: bool) -> None:
        doing = self.spec.open_changes[-1].summary
        self._journal.note(f"{doing.capitalize()} failed: {error}", "error")
        for replica in self._state.replicas:
            if replica.phase == "given_up" and not replica.has_served:
                replica.leaving_since = time.time()
        self._edit(reverted(self.spec, error, for_lack_of_room=for_lack_of_room))

    def follow_load(self, demand: Callable[[], Demand], now: float) -> None:
        """A command's change comes first."""
        spec, scaling = self.spec, self.spec.wanted.settings.scaling
        if scaling.max_replicas is None or not self._state.has_served or spec.stop_by is not None or spec.open_changes:
            return
        if spec.mode != Mode():
            return
        before, load = spec.target.replicas or 0, demand()
        if (replicas := self._autoscaler.decide(scaling, before, load, now)) != before:
            self._journal.note(f"Autoscaling from {before} to {replicas}, at {counted(load.requests, 'open request')}")
            self._edit(replace(spec, target=spec.target._replace(replicas=replicas)))

    def forget_unused(self) -> None:
        state = self._state
        if (spec := pruned(self.spec, {each.revision for each in state.replicas})).revisions != self.spec.revisions:
            self.spec = spec
            state.sources = {each.model: state.sources[each.model] for each in spec.revisions}
            state.layouts = {
                each.number: state.layouts[each.number] for each in spec.revisions if each.number in state.layouts
            }

    def _edit(self, spec: Spec) -> None:
        self.spec = spec
        self._on_edit()


def _check_group(weight_op: WeightOp | None, ranks: int) -> None:
    if isinstance(weight_op, JoinTrainer) and weight_op.first_rank + ranks > weight_op.size:
        raise ConfigError(
            f"its {counted(ranks, 'rank')} join from rank_offset on, so world_size must be at least "
            f"{weight_op.first_rank + ranks}"
        )
