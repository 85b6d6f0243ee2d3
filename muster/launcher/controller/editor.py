"""The one writer of a deployment's spec.

An *edit* waits its turn in the queue, and takes effect only once it is stored. What the controller *concludes* takes
effect at once, and is stored afterwards. Either is told to whoever asked only from the stored spec.
"""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Collection

from msgspec.structs import replace

from muster.configs.settings import Settings
from muster.configs.wording import asked_by, capitalized, counted
from muster.errors import DeploymentError, MusterError
from muster.launcher.controller.autoscaler import Autoscaler, Demand
from muster.launcher.controller.changes import edited, pruned, reverted, settled
from muster.launcher.controller.maintenance import after_draining, begun, kept, undone
from muster.launcher.controller.own_key import changed_key, with_key
from muster.launcher.controller.ray_connection import RayConnection
from muster.launcher.controller.recorder import NotStored, Recorder
from muster.launcher.controller.revisions import check_fixed
from muster.launcher.controller.state import State
from muster.launcher.controller.work import Work
from muster.launcher.registry.journal import Journal
from muster.launcher.workloads.base import Workload
from muster.protocol.directives import CheckFolder, JoinTrainer, Mode, ReceiveTensors
from muster.protocol.edits import Autoscale, Drain, Edit, Maintain, Outcome, Update, Upgrade
from muster.protocol.keys import ChangedKey
from muster.protocol.spec import Change, Revision, Spec
from muster.protocol.status import StoredError
from muster.system.clock import Clock

_OUTCOMES_KEPT = 256
_RETRY_S = 1


class _Outdated(DeploymentError):
    pass


class SpecEditor:
    """`launched` has the API key. `on_edit` is called with each edit that has been made."""

    def __init__(
        self,
        spec: Spec,
        state: State,
        launched: Settings,
        recorder: Recorder,
        connection: RayConnection,
        work: Work,
        clock: Clock,
        journal: Journal,
        on_edit: Callable[[Edit], None],
        check_upgrade: Callable[[str], Awaitable[None]],
    ) -> None:
        self._spec, self._state, self._launched, self._recorder = spec, state, launched, recorder
        self._connection, self._work, self._clock, self._journal = connection, work, clock, journal
        self._on_edit, self._check_upgrade, self._autoscaler = on_edit, check_upgrade, Autoscaler()
        self._queue: dict[str, Edit] = {}  # by id; the first may be under way
        self._outcomes: dict[str, Outcome] = {}  # of those that left no change in the spec
        self._task: asyncio.Task[None] | None = None
        self.own_key = ChangedKey(spec.key_digest) if spec.key_digest else None

    @property
    def spec(self) -> Spec:
        return self._spec

    @property
    def has_own_key(self) -> bool:
        return bool(self._launched.server.api_key or self.own_key)

    @property
    def is_busy(self) -> bool:
        return self._task is not None and not self._task.done()

    # Edits.

    def offer(self, edit: Edit) -> Outcome:
        """Queues it, unless it has been offered before."""
        if (outcome := self.outcome(edit.id)) is not None:
            return outcome
        if edit.id not in self._outcomes and self._spec.change(edit.id) is None:
            self._queue.setdefault(edit.id, edit)
        return Outcome(unstored=self._recorder.trouble)

    def outcome(self, id: str) -> Outcome | None:
        stored = self._recorder.stored
        if stored is not None and (change := stored.change(id)):
            return Outcome(change=change)
        return None if id in self._state.in_doubt else self._outcomes.get(id)

    def take_next(self) -> None:
        """All wait for a maintenance."""
        if self._queue and not self.is_busy and self._spec.maintenance is None:
            self._task = self._work.start(self._take(next(iter(self._queue.values()))))

    def follow_load(self, demand: Callable[[], Demand], now: float) -> None:
        spec, scaling = self._spec, self._spec.wanted.settings.scaling
        if scaling.max_replicas is None or self._queue or self._recorder.trouble or not self._is_at_rest(spec):
            return
        before, load = spec.target.replicas, demand()
        if (replicas := self._autoscaler.decide(scaling, before, load, now)) != before:
            self._journal.note(f"Autoscaling from {before} to {replicas}, at {counted(load.requests, 'open request')}")
            self.offer(Autoscale(id=f"autoscale {self._clock.time()}", replicas=replicas, base=spec.generation))

    # Conclusions.

    def stop(self, by: float) -> None:
        if self._spec.stop_by is None or by < self._spec.stop_by:
            self._spec = replace(self._spec, stop_by=by)

    def size(self, role: str, replicas: int) -> None:
        """Of a pool's first plan."""
        self._spec = replace(self._spec, target=self._spec.target.resized(replicas, role))

    def name_files(self, revision: Revision, files: dict[str, str]) -> None:
        """As the first rank to read them has found them."""
        weights = self._spec.weights_of(revision)
        if files.keys() - weights.files.keys():
            named = {revision.origin: replace(weights, files=files | weights.files)}
            self._spec = replace(self._spec, weights=self._spec.weights | named)

    def settle(self) -> None:
        before, self._spec = self._spec, settled(self._spec)
        if any(each.details for each in before.open_changes):
            target = self._spec.target
            self._journal.note(f"Revision {target.revision} serves with {target.describe()}")

    def revert(self, error: MusterError, *, for_lack_of_room: bool) -> None:
        self._journal.note(f"{capitalized(self._spec.open_changes[-1].summary)} failed: {error}", "error")
        self._spec = reverted(self._spec, error, for_lack_of_room=for_lack_of_room)

    def end_draining(self, *, is_drained: bool) -> None:
        self._spec = after_draining(self._spec, is_drained=is_drained)

    def end_preparing(self, verdict: MusterError | dict[str, str], workload: Workload) -> None:
        """`verdict` is the ranks' refusal, or the files that they have checked."""
        if isinstance(verdict, MusterError):
            self._spec = undone(self._spec, verdict)
        else:
            self._task = self._work.start(self._keep(verdict, workload))

    def end_maintenance(self) -> None:
        self._spec = settled(replace(self._spec, maintenance=None))
        doing, error = (change := self._spec.changes[-1]).summary, change.error
        if error is None:
            self._journal.note(f"Done {doing}", aloud=False)
        else:
            self._journal.note(f"{capitalized(doing)} failed: {error.message}", "warning")

    def forget_unused(self, in_use: Collection[int]) -> None:
        self._spec = pruned(self._spec, in_use)
        for number in self._state.layouts.keys() - {each.number for each in self._spec.revisions}:
            del self._state.layouts[number]

    async def _take(self, edit: Edit) -> None:
        try:
            outcome = await self._make(edit)
        except _Outdated:
            outcome = Outcome(is_outdated=True)
        except MusterError as error:
            outcome = Outcome(refusal=StoredError.of(error))
        del self._queue[edit.id]
        if outcome is not None:
            self._outcomes[edit.id] = outcome
        if len(self._outcomes) > _OUTCOMES_KEPT:
            del self._outcomes[next(iter(self._outcomes))]

    async def _make(self, edit: Edit) -> Outcome | None:
        if isinstance(edit, Drain):
            return await self._drain(edit)
        key, launched = None, self._launched.server.api_key
        if isinstance(edit, Update) and not edit.keeps_key and (edit.settings.server.api_key or self.has_own_key):
            key = await self._work.call(changed_key, edit.settings.server.api_key, self._spec, launched)
        change = functools.partial(self._changed, edit, key, self._clock.time())
        changed = change(self._spec)
        if isinstance(edit, Upgrade):
            await self._check_upgrade(edit.version)
        if isinstance(edit, Update) and edit.dry_run:
            return Outcome(change=changed.changes[-1])
        self._spec = await self._recorder.commit(edit.id, change)
        self.own_key = key or self.own_key
        if (made := self._spec.change(edit.id)) and (made.details or (edit.by and isinstance(edit, Maintain))):
            details = f" ({'; '.join(made.details)})" if made.details else ""
            self._journal.note(f"{capitalized(made.summary)}{details}{asked_by(edit.by)}")
        self._on_edit(edit)
        return None

    def _changed(self, edit: Edit, key: ChangedKey | None, now: float, spec: Spec) -> Spec:
        if not self._state.has_served:
            raise DeploymentError("it is still queued" if self._state.waits_for else "it is still starting")
        if spec.stop_by is not None or self._state.error is not None:
            raise DeploymentError("it is being stopped")
        if isinstance(edit, Update | Autoscale) and edit.base not in (None, spec.generation):
            raise _Outdated
        match edit:
            case Drain():
                return spec
            case Autoscale():
                return replace(spec, target=spec.target.resized(edit.replicas))
            case Maintain():
                return begun(spec, edit, sum(len(each.placement.plan.ranks) for each in self._state.replicas), now)
            case Update():
                check_fixed(self._launched, edit.settings)
        spec = edited(spec, edit, on_gpus=self._state.is_on_gpus)
        return spec if key is None else with_key(spec, key)

    async def _drain(self, edit: Drain) -> Outcome:
        """The mark is the cluster's, and the record keeps a copy. Once it may be there, nothing is refused."""
        await self._recorder.flush()
        await self._connection.mark(edit.node, drained=edit.drained)
        self._journal.note(f"Node {edit.node} is {'drained' if edit.drained else 'undrained'}{asked_by(edit.by)}")
        self._on_edit(edit)
        while True:
            with contextlib.suppress(NotStored):
                await self._recorder.flush()
                return Outcome(change=Change(id=edit.id, summary=f"marking {edit.node}", concluded=True))
            await asyncio.sleep(_RETRY_S)

    async def _keep(self, files: dict[str, str], workload: Workload) -> None:
        """No rank acts on new weights, or a new mode, that the next controller would not know of."""
        assert self._spec.maintenance is not None
        try:
            if isinstance(weight_op := self._spec.maintenance.weight_op, CheckFolder) and not files:
                files = await self._work.call(workload.check_weights, weight_op.folder)
            if isinstance(weight_op, JoinTrainer | ReceiveTensors) and not self._state.replicas:
                raise DeploymentError("no replica runs")
            change = functools.partial(kept, files=files)
            spec, after = self._spec, change(self._spec)
            if (after.mode, after.weights) != (spec.mode, spec.weights):
                after = await self._recorder.commit(after.maintained, change)
            self._spec = after
        except MusterError as error:
            self._spec = undone(self._spec, error)

    def _is_at_rest(self, spec: Spec) -> bool:
        return self._state.has_served and spec.stop_by is None and spec.mode == Mode() and not spec.open_changes
