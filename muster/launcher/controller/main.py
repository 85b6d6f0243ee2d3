"""A detached deployment's controller: `python -m muster.launcher.controller.main`. Agents start it whenever they hear
none, so it first finds out whether it is needed.
"""

import asyncio
import contextlib
import functools
import logging
import os
import socket
import sys
import time
import traceback
from typing import TYPE_CHECKING

from msgspec.structs import replace

from muster.cluster.access import ClusterAccess
from muster.cluster.session import ray_session
from muster.errors import MusterError
from muster.launcher.agent.start import daemonize
from muster.launcher.controller.controller import Context, Controller, Outdated, Replaced, tick_s
from muster.launcher.controller.detached import ControllerSpec, standby_orders
from muster.launcher.controller.election import Over, elect
from muster.launcher.controller.keys import open_keys
from muster.launcher.controller.launch import workloads
from muster.launcher.controller.machine import Machine, ThisMachine
from muster.launcher.controller.queries import Queries
from muster.launcher.controller.ray_hosting import RayHosting
from muster.launcher.controller.state import State, state_of
from muster.launcher.registry.client import controller_answers
from muster.launcher.registry.journal import Journal, level_of
from muster.launcher.registry.ledger import Ledger
from muster.launcher.registry.local import LocalRegistry, remove_socket
from muster.protocol.agent_link import read_spec
from muster.protocol.agents import ANOTHER_IS_IN_CHARGE, DEPLOYMENT_IS_OVER, as_text
from muster.protocol.migrations import spec_of
from muster.protocol.records import Record

if TYPE_CHECKING:
    from muster.launcher.registry.shared import RecordsFromOutside

_RECORD_S = 30
_REJOIN_S = 15  # of the head's silence, after which only a new process can reach a Ray again
_LINES_A_TERM = 10**9
_RESTART = 1


class _ToJournal(logging.Handler):
    """Nobody reads this process's own output."""

    def __init__(self, journal: Journal) -> None:
        super().__init__(logging.INFO)
        self._journal, self._loop = journal, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(self._journal.note, self.format(record), level_of(record.levelno))


class _Cluster:
    """An `Electorate`."""

    def __init__(self, spec: ControllerSpec, own: Record | None) -> None:
        self._name = spec.name
        self._head = (own and state_of(own).head) or str(spec.settings.cluster.address)

    def answers(self, record: Record) -> bool:
        return controller_answers(record)

    def read(self) -> Record | None:
        return self._records.read(self._name)

    def join(self) -> None:
        _SESSION.enter_context(ray_session(self._head))

    def ledger(self, record: Record) -> Ledger:
        return self._records.ledger(record)

    @functools.cached_property
    def _records(self) -> "RecordsFromOutside":
        from muster.launcher.registry.shared import RecordsFromOutside  # imports Ray

        return RecordsFromOutside(self._head)


async def main(spec: ControllerSpec) -> int:
    own, machine = _await_own_record(spec), ThisMachine(daemonize)
    has_cluster = spec.settings.cluster.address not in (None, "local")
    if (own is None and not has_cluster) or (own is not None and (own.final is not None or not own.agents)):
        return DEPLOYMENT_IS_OVER
    try:
        record, state = await elect(spec.agent, spec.agent_key, spec.id, own, machine, _Cluster(spec, own))
        if record is own:
            remove_socket(record)
        await _control(spec, record, state, machine)
    except Replaced as reason:
        if reason.args:
            print(reason, file=sys.stderr)
        return ANOTHER_IS_IN_CHARGE
    except Outdated:
        return _RESTART
    except Over as over:
        if own is not None:  # this node was out of reach when the deployment ended
            (last,) = over.args
            LocalRegistry().bury(last if last.id == own.id else own.ended(None))
    return DEPLOYMENT_IS_OVER


def _own_record(spec: ControllerSpec) -> Record | None:
    entry = LocalRegistry().find(spec.name)
    return entry.record if entry is not None and entry.record.id == spec.id else None


def _await_own_record(spec: ControllerSpec) -> Record | None:
    """The launcher adds this machine's agent to it, once that has started."""
    deadline = time.monotonic() + _RECORD_S
    while (record := _own_record(spec)) and record.final is None and not record.agents and time.monotonic() < deadline:
        time.sleep(0.02)
    return record


def _may_write(spec: ControllerSpec) -> bool:
    """Not where another deployment has the name on this machine."""
    registry = LocalRegistry()
    entry = registry.find(spec.name)
    return entry.record.id == spec.id if entry else registry.folder(spec.name).record.parent.is_dir()


async def _control(spec: ControllerSpec, record: Record, state: State, machine: Machine) -> None:
    registry = LocalRegistry()
    folder = registry.folder(spec.name) if _may_write(spec) else None
    lines = registry.kept_lines(record) if folder else []
    journal = Journal(aloud=False, next_line=max(state.term * _LINES_A_TERM, lines[-1].number if lines else 0) + 1)
    journal.restore(lines)
    if folder is not None:
        journal.on_lines = folder.append
    logging.getLogger("muster").addHandler(_ToJournal(journal))
    logging.getLogger("muster").setLevel(logging.INFO)
    if record.latest is not None:
        journal.events.extend(record.latest.events)
        journal.faults.extend(record.latest.faults)
        how = "adopts what runs" if state.replicas else "goes on from the record"
        journal.note(f"A new controller on {socket.gethostname()} {how}", "warning")

    settings, environment = spec.settings, dict(os.environ)
    if settings.cluster.address not in (None, "local") and state.head is not None:
        settings = replace(settings, cluster=replace(settings.cluster, address=state.head))
    access = ClusterAccess(settings, outlived_by=spec.name)
    hosting = RayHosting(access, real_gpus_only=record.kind == "launch", owner=record.id)
    orders = standby_orders(spec, environment, everywhere=not hosting.starts_ray)
    workload = workloads(as_text(spec.program_variables))
    context = Context(
        machine,
        hosting,
        folder,
        journal,
        settings,
        spec.url,
        spec.token,
        workload,
        orders,
        tick_s(settings),
        open_keys=open_keys,
    )
    record = replace(record, host=socket.gethostname(), pid=os.getpid())
    controller = Controller(record, spec_of(record), state, context)

    def rejoin(error: MusterError | None = None) -> None:
        if error is not None:
            journal.note(str(error), "error")
        journal.note("The controller starts anew, to reach Ray again", "warning")
        os._exit(_RESTART)

    def look_at_ray() -> None:
        if (
            controller.connection.is_lost
            and controller.connection.silence_s > _REJOIN_S
            and controller.spec.stop_by is None
        ):
            rejoin()

    controller.on_step = look_at_ray
    if state.has_served:
        controller.on_trouble = rejoin
    with contextlib.closing(Queries(controller)):
        try:
            hosting.begin()
        except MusterError as error:
            controller.on_trouble(error)
        await controller.run()


_SESSION = contextlib.ExitStack()  # never closed: the process ends with it

if __name__ == "__main__":
    try:
        status = asyncio.new_event_loop().run_until_complete(main(read_spec(ControllerSpec)))
        os._exit(status)  # Ray's own exit would wait for a head that may be gone
    except Exception:
        traceback.print_exc()
        os._exit(_RESTART)
