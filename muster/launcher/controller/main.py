"""A detached deployment's controller: `python -m muster.launcher.controller.main`. Agents start it whenever they hear
none, so it first finds out whether it is needed.
"""

import asyncio
import contextlib
import logging
import os
import socket
import sys
import time
import traceback

import msgspec
from msgspec.structs import replace

from muster.cluster.access import ClusterAccess
from muster.cluster.session import ray_session
from muster.errors import MusterError
from muster.launcher.controller.controller import Context, Controller, Replaced
from muster.launcher.controller.detached import ControllerSpec, standby_orders
from muster.launcher.controller.launch import serving
from muster.launcher.controller.queries import Queries
from muster.launcher.controller.ray_hosting import RayHosting
from muster.launcher.controller.state import State
from muster.launcher.registry.client import Client, NoController
from muster.launcher.registry.journal import Journal, level_of
from muster.launcher.registry.local import LocalRegistry, remove_socket
from muster.protocol.agent_link import read_spec
from muster.protocol.agents import ANOTHER_IS_IN_CHARGE, DEPLOYMENT_IS_OVER
from muster.protocol.commands import AskLines
from muster.protocol.records import Entry, Record
from muster.protocol.spec import Spec

_RECORD_S = 30
_ANSWER_S = 5
_REJOIN_S = 15  # of the head's silence, after which only a new process can reach a Ray again
_LINES_A_TERM = 10**9
_RESTART = 1


class _Over(Exception):
    pass


class _ToJournal(logging.Handler):
    """Nobody reads this process's own output."""

    def __init__(self, journal: Journal) -> None:
        super().__init__(logging.INFO)
        self._journal, self._loop = journal, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(self._journal.note, self.format(record), level_of(record.levelno))


def main(spec: ControllerSpec) -> int:
    try:
        record, state = _in_charge(spec)
        asyncio.new_event_loop().run_until_complete(_control(spec, record, state))
    except Replaced:
        return ANOTHER_IS_IN_CHARGE
    except _Over:
        pass
    return DEPLOYMENT_IS_OVER


def _own_record(spec: ControllerSpec) -> Record | None:
    entry = LocalRegistry().find(spec.name)
    return entry.record if entry is not None and entry.record.id == spec.id else None


def _in_charge(spec: ControllerSpec) -> tuple[Record, State]:
    """Raises Replaced or _Over."""
    record, deadline = _own_record(spec), time.monotonic() + _RECORD_S
    while record is not None and record.final is None and not record.agents:  # the launcher is about to add this one
        if time.monotonic() > deadline:
            raise _Over
        time.sleep(0.02)
        record = _own_record(spec)
    if (record is not None and record.final is not None) or (
        record is None and spec.settings.cluster.address in (None, "local")
    ):
        raise _Over
    if record is not None and (state := msgspec.json.decode(record.state, type=State)).controller_at == spec.agent:
        remove_socket(record)
        return record, state
    return _take_over(spec, record)


def _take_over(spec: ControllerSpec, record: Record | None) -> tuple[Record, State]:
    """The head's store lets only one do so, and only one that can reach the head."""
    if record is not None and _answers(record):
        raise Replaced
    from muster.launcher.registry.shared import ClusterRegistry, read_from_outside  # imports Ray

    try:
        asked = record and record.remote_control
        head = (record and msgspec.json.decode(record.state, type=State).head) or str(spec.settings.cluster.address)
        if (shared := read_from_outside(head, spec.name)) is not None:
            if shared.id != spec.id or shared.final is not None:
                _leave_last_word(spec, shared)
                raise _Over
            if record is None or shared.version > record.version:
                record = shared
        if record is None or (record.remote_control != asked and _answers(record)):
            raise Replaced
        _SESSION.enter_context(ray_session(head))
        cluster = ClusterRegistry()
        state = msgspec.json.decode(record.state, type=State)
        # A term that was taken and never recorded is that of a controller which is starting, or did not get far.
        if (term := cluster.latest_term(record)) > state.term:
            time.sleep(_RECORD_S)
            if (entry := cluster.find(spec.name)) is None or entry.record.version > record.version:
                raise Replaced
        if not cluster.take_over(record, term := max(term, state.term) + 1):
            raise Replaced
    except MusterError as error:
        print(f"{socket.gethostname()} cannot take over: {error}", file=sys.stderr)
        raise Replaced from None
    state.term, state.controller_at = term, spec.agent
    return replace(record, version=record.version + 1000), state  # past what the last controller may have written alone


def _leave_last_word(spec: ControllerSpec, shared: Record) -> None:
    """For a node that was out of reach when the deployment ended."""
    if (own := _own_record(spec)) is not None:
        LocalRegistry().bury(shared if shared.id == own.id else own.ended(None))


def _answers(record: Record) -> bool:
    with contextlib.closing(Client(LocalRegistry(), Entry(record, running=True), follow=False)) as client:
        try:
            return client.ask(AskLines(sys.maxsize), _ANSWER_S) is not None
        except NoController:
            return False


async def _control(spec: ControllerSpec, record: Record, state: State) -> None:
    registry = LocalRegistry()
    folder = registry.folder(spec.name) if _own_record(spec) else None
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
        journal.note(f"A new controller on {socket.gethostname()} adopts what runs", "warning")

    settings, environment = spec.settings, dict(os.environ)
    if settings.cluster.address not in (None, "local") and state.head is not None:
        settings = replace(settings, cluster=replace(settings.cluster, address=state.head))
    access = ClusterAccess(settings, outlived_by=spec.name)
    hosting = RayHosting(access, real_gpus_only=True, owner=record.id)
    orders = standby_orders(spec, environment, everywhere=not hosting.starts_ray)
    context = Context(hosting, journal, folder, settings, spec.url, spec.token, serving, orders)
    record = replace(record, host=socket.gethostname(), pid=os.getpid())
    controller = Controller(record, msgspec.json.decode(record.spec, type=Spec), state, context)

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
        os._exit(main(read_spec(ControllerSpec)))  # Ray's own exit would wait for a head that may be gone
    except Exception:
        traceback.print_exc()
        os._exit(_RESTART)
