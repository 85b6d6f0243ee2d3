"""Keeping a deployment's record true: on this machine, in the cluster's store, and with the agents elsewhere."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from muster.errors import ClusterError
from muster.launcher.controller.state import State
from muster.launcher.controller.threads import Work
from muster.launcher.registry.local import Folder, remove_socket
from muster.protocol.records import LogLine, Record
from muster.protocol.spec import Spec
from muster.protocol.status import Status
from muster.system.paths import private_folder, state_folder, write_private

if TYPE_CHECKING:
    from muster.launcher.registry.shared import ClusterRegistry

_PUBLISH_S = 0.5  # the least time between two writes to the cluster


class Recorder:
    """A write that fails is left out: a full disk or a lost head must not end the deployment."""

    def __init__(self, record: Record, folder: Folder | None, work: Work) -> None:
        self.record, self.encoded, self._folder, self._work = record, b"", folder, work
        self.cluster: ClusterRegistry | None = None
        self._published: tuple[int, float] = (-1, 0.0)
        self._publishing: asyncio.Task[None] | None = None
        self._fronts: object = None  # as last recorded
        self.replaced = False  # by a controller with a later term

    def update(self, **fields: Any) -> None:
        self._write(replace(self.record, version=self.record.version + 1, **fields))

    def remember(self, spec: Spec, state: State, fronts: object, more: Callable[[], dict[str, Any]]) -> None:
        """For a detached deployment, before anything that was decided is sent to an agent."""
        raw_spec, raw_state = (msgspec.Raw(msgspec.json.encode(each)) for each in (spec, state))
        if (raw_spec, raw_state, fronts) != (self.record.spec, self.record.state, self._fronts):
            self._fronts = fronts
            self.update(spec=raw_spec, state=raw_state, **more())

    async def join(self, term: int) -> None:
        """Raises ConfigError if the name is taken on the cluster."""
        from muster.launcher.registry.shared import ClusterRegistry  # imports Ray

        cluster = ClusterRegistry()
        self.update(job=cluster.own_job)
        if self.record.detached and await self._work.call(cluster.latest_term, self.record) > term:
            self.replaced = True
        else:
            await self._work.call(cluster.claim, self._for_others())
            self.cluster = cluster

    def publish(self, term: int, now: float) -> None:
        version, at = self._published
        if self.cluster and self._publishing is None and version != self.record.version and now - at > _PUBLISH_S:
            self._publishing = self._work.start(self._publish(self.cluster, term))

    def publish_last(self, final: Record, lines: list[LogLine]) -> None:
        """Blocks."""
        if self.cluster is not None:
            with contextlib.suppress(ClusterError):
                self.cluster.write(final, lines)

    def write_last(self, final: Record) -> None:
        remove_socket(final)  # a detached controller is killed before it could
        self._write(final)

    def _write(self, record: Record) -> None:
        self.record, self.encoded = record, msgspec.json.encode(record)
        if self._folder is not None:
            with contextlib.suppress(OSError):
                write_private(self._folder.record, self.encoded)

    def _for_others(self) -> Record:
        return replace(self.record, control=self.record.remote_control or self.record.control)

    async def _publish(self, cluster: "ClusterRegistry", term: int) -> None:
        record, version = self._for_others(), self._published[0]
        with contextlib.suppress(ClusterError):
            self.replaced = record.detached and await self._work.call(cluster.latest_term, record) > term
            if not self.replaced:
                await self._work.call(cluster.write, record)
                version = record.version
        self._published, self._publishing = (version, time.monotonic()), None


def write_failure_report(status: Status) -> str:
    """Says where."""
    try:
        path = private_folder(state_folder() / "reports") / f"{status.name}-{time.strftime('%Y%m%d-%H%M%S')}.json"
        write_private(path, msgspec.json.format(msgspec.json.encode(status)) + b"\n")
    except OSError as trouble:
        return f"The report could not be written: {trouble}"
    return f"The full report is in {path}"
