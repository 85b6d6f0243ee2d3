"""Keeping a deployment's record: on this machine's disk and, on a cluster, in the head's store.

A detached deployment's next controller goes on from the disk, or from the store if it is on another node. So what is
*stored* is in both. The record of an attached deployment only tells commands where it is, and nothing waits for it.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from muster.errors import ClusterError, DeploymentError
from muster.launcher.controller.hosting import SharedRecords
from muster.launcher.controller.state import State
from muster.launcher.controller.work import Signal, Work
from muster.launcher.registry.journal import Journal
from muster.launcher.registry.ledger import Ledger, Slot
from muster.protocol.records import LogLine, Record
from muster.protocol.spec import Spec
from muster.system.clock import Clock

_CHECK_S = 1  # between looks for a record that was lost, and between tries of a write that failed
_JOIN_S = 30  # that an edit waits for a new controller to reach the cluster


class Disk(Protocol):
    def write(self, record: Record) -> None:
        """Raises OSError, and has then changed nothing."""

    def has_lost_record(self) -> bool: ...

    def write_last(self, final: Record) -> None: ...


class NotStored(DeploymentError):
    pass


class Recorder:
    """`can_move` says whether a controller on another node could take over. `describe` gives the rest of a record."""

    def __init__(
        self,
        record: Record,
        spec: Callable[[], Spec],
        state: State,
        disk: Disk | None,
        work: Work,
        clock: Clock,
        journal: Journal,
        *,
        can_move: bool,
        describe: Callable[[], dict[str, Any]],
        wake: Callable[[], None],
    ) -> None:
        self.record, self._spec, self._state, self._disk = record, spec, state, disk
        self._work, self._clock, self._journal, self._describe, self._wake = work, clock, journal, describe, wake
        self._needs_cluster = record.detached and can_move
        self.cluster: SharedRecords | None = None
        self._ledger: Ledger | None = None
        self._joined, self._news, self._writing = asyncio.Event(), Signal(), asyncio.Lock()
        self._on_disk = self._in_cluster = 0  # the version of the record that each has
        self._troubles: dict[str, str] = {}  # by place
        self._stored: Spec | None = None
        self._remembered: Spec | None = None
        self._described: object = None
        self._committing: str | None = None
        self.replaced = False  # by a controller with a later term

    @property
    def is_current(self) -> bool:
        """Whether all that has been remembered is stored."""
        return not self.record.detached or self._stored_version >= self.record.version

    @property
    def stored(self) -> Spec | None:
        """The spec that any next controller would go on from, or a later one."""
        return self._stored if self.record.detached else self._spec()

    @property
    def trouble(self) -> str | None:
        if self._troubles and self.record.detached:
            return f"the record cannot be written: {next(iter(self._troubles.values()))}"
        return None

    def update(self, **fields: Any) -> None:
        self.record = self._following(**fields)
        self._save(self.record)
        self._news.send()

    def remember(self, described: object = None) -> None:
        """Before anything that was decided is sent to an agent. `described` changes when `describe` has news."""
        if not self.record.detached:
            return
        spec, state = self._spec(), _raw(self._state)
        if spec is not self._remembered or state != self.record.state or described not in (None, self._described):
            self._remembered, self._described = spec, self._described if described is None else described
            self.update(spec=_raw(spec), state=state, **self._describe())

    async def flush(self) -> None:
        """Stores the state as it is now. Raises NotStored."""
        if not self.record.detached:
            return
        if self._needs_cluster:
            try:
                await asyncio.wait_for(self._joined.wait(), _JOIN_S)
            except TimeoutError:
                raise NotStored("the record cannot be written: Ray's head does not answer") from None
        async with self._writing:
            await self._flush()

    async def publish(self) -> None:
        """Returns once others on the cluster can read the record, attached or not. Raises ClusterError."""
        version = self.record.version
        async with self._writing:
            with contextlib.suppress(NotStored):
                await self._flush()
        if self._in_cluster < version:
            raise ClusterError(self.trouble or "Ray's head does not answer")

    async def commit(self, id: str, change: Callable[[Spec], Spec]) -> Spec:
        """Stores the changed spec, for the caller to act on at once. Raises NotStored, or what `change` raises.

        After a write that got no answer, a controller elsewhere might yet find that spec. So the record says
        beforehand that `id` is in doubt, and it stays so until a later record has been stored.
        """
        if not self.record.detached:
            return change(self._spec())
        doubts, self._committing = self._state.in_doubt, id
        is_new_doubt = self._needs_cluster and id not in doubts
        if is_new_doubt:
            doubts.append(id)
        try:
            await self.flush()
            is_new_doubt = False
            async with self._writing:
                return await self._commit(change)
        finally:
            self._committing = None
            if is_new_doubt:  # the changed spec was never sent
                doubts.remove(id)

    async def join(self, cluster: SharedRecords | None) -> bool:
        """False if the deployment was stopped while this node was away. Raises ConfigError if its name is taken."""
        if cluster is None:
            self._needs_cluster = False
        else:
            self.update(job=cluster.own_job)
            if not await self._work.call(cluster.claim, self._for_others(self.record)):
                return False
            self.cluster, self._ledger = cluster, cluster.ledger(self.record)
        self._joined.set()
        self._news.send()
        return True

    async def run(self) -> None:
        """Writes what is new, and what has been lost."""
        checked_at = self._clock.monotonic()
        while True:
            await self._news.wait(_CHECK_S)
            async with self._writing:
                with contextlib.suppress(NotStored):
                    if self._clock.monotonic() - checked_at >= _CHECK_S:
                        checked_at = self._clock.monotonic()
                        await self._look_for_losses()
                    await self._flush()

    def publish_last(self, final: Record, lines: list[LogLine]) -> None:
        """Blocks."""
        if self.cluster is not None:
            with contextlib.suppress(ClusterError):
                self.cluster.end(final, lines)

    def write_last(self, final: Record) -> None:
        self.record = final
        if self._disk is not None:
            self._disk.write_last(final)

    @property
    def _stored_version(self) -> int:
        return min(self._on_disk, self._in_cluster) if self._needs_cluster else self._on_disk

    def _following(self, **fields: Any) -> Record:
        """Its version is also past any that an earlier controller here may have sent, and not written down."""
        version = max(self.record.version + 1, round(self._clock.time() * 1000))
        return replace(self.record, term=self._state.term, version=version, **fields)

    def _for_others(self, record: Record) -> Record:
        return replace(record, control=record.remote_control or record.control)

    async def _commit(self, change: Callable[[Spec], Spec]) -> Spec:
        stored = change(self._spec())
        if self._needs_cluster:
            draft = self._following(spec=_raw(stored))
            self.record = replace(self.record, version=draft.version + 1)  # which undoes it, if that is written next
            await self._publish(draft)
        spec = change(self._spec())  # with what has been concluded meanwhile
        if not self._save(record := self._following(spec=_raw(spec))):
            raise NotStored(self.trouble)
        self.record, self._remembered, self._stored = record, spec, stored
        self._news.send()
        return spec

    async def _flush(self) -> None:
        self.remember()
        was_current, record, spec = self.is_current, self.record, self._remembered
        is_on_disk = (self._on_disk == record.version and "disk" not in self._troubles) or self._save(record)
        if self._ledger is not None and self._in_cluster < record.version:
            with contextlib.suppress(NotStored):
                await self._publish(record)
                self._in_cluster = record.version
        if not is_on_disk or (self._needs_cluster and self._in_cluster < record.version):
            raise NotStored(self.trouble or "the record cannot be written: Ray's head does not answer")
        doubts = [id for id in self._state.in_doubt if id == self._committing]
        if not was_current or spec is not self._stored or doubts != self._state.in_doubt:
            self._stored, self._state.in_doubt[:] = spec, doubts
            self._wake()

    async def _look_for_losses(self) -> None:
        if self._disk is not None and self._disk.has_lost_record():
            self._on_disk = 0
        is_published = self._ledger is not None and self._in_cluster == self.record.version
        if is_published and Slot(self._state.term, self._in_cluster) not in await self._slots():
            self._in_cluster = 0

    def _save(self, record: Record) -> bool:
        try:
            if self._disk is not None:
                self._disk.write(record)
        except OSError as error:
            self._note("disk", f"{error.strerror} on {record.host}")
            return False
        self._on_disk = record.version
        self._note("disk", None)
        return True

    async def _publish(self, record: Record) -> None:
        """A successor claims its term before it reads. So if none has after the write, any will see it."""
        assert self._ledger is not None
        try:
            await self._work.call(self._ledger.put, self._for_others(record))
        except ClusterError as error:
            raise self._unanswered(error) from None
        if older := [slot for slot in await self._slots() if slot.version and slot < (record.term, record.version)]:
            with contextlib.suppress(ClusterError):
                await self._work.call(self._ledger.drop, older)

    async def _slots(self) -> list[Slot]:
        assert self._ledger is not None
        try:
            slots = await self._work.call(self._ledger.slots)
        except ClusterError as error:
            raise self._unanswered(error) from None
        if slots and slots[-1].term > self._state.term:
            self.replaced = True
            self._wake()
            raise NotStored("another controller has taken over")
        self._note("cluster", None)
        return slots

    def _unanswered(self, error: ClusterError) -> NotStored:
        if self._needs_cluster:
            self._note("cluster", "Ray's head does not answer")
        return NotStored(self.trouble or str(error))

    def _note(self, place: str, trouble: str | None) -> None:
        """The connection to Ray tells of the head by itself."""
        before = self._troubles.pop(place, None)
        if trouble is not None:
            self._troubles[place] = trouble
        if place != "disk" or not self.record.detached or before == trouble:
            return
        if trouble is None:
            self._journal.note("The record can be written again")
        else:
            self._journal.note(
                f"The record cannot be written: {trouble}. Replicas serve on and are restarted in place, but none is "
                "moved or added, and changes are refused",
                "error",
            )


def _raw(value: msgspec.Struct) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))
