"""`muster run` while it runs: the controller has a thread, and this one has the terminal and the signals."""

import contextlib
import logging
import os
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from muster.cluster.access import ClusterAccess
from muster.configs.settings import Settings
from muster.errors import MusterError
from muster.launcher.cli.tagged import TaggedOutput
from muster.launcher.cli.terminal import err, out
from muster.launcher.controller.attached import Attached
from muster.launcher.controller.detached import detach
from muster.launcher.controller.launch import Launch
from muster.launcher.controller.ray_hosting import RayHosting
from muster.launcher.controller.replicas import Replicas
from muster.launcher.registry.client import Client
from muster.launcher.registry.journal import Journal
from muster.launcher.workloads.program.output import RunOutput
from muster.launcher.workloads.program.program import Program
from muster.launcher.workloads.program.report import ProgramError
from muster.launcher.workloads.program.workload import ProgramWorkload
from muster.system.processes import WARNINGS
from muster.system.signals import SlurmRepeats

_TICK_S = 0.1
_TERMINAL_S = 2  # that a run which was stopped waits for its reader


def run_program(name: str, settings: Settings, program: Program, folder: Path, min_dp: int | None) -> int:
    """The exit status of a run that succeeded, was stopped or is detached. Raises ProgramError for one that failed."""
    access, output = ClusterAccess(settings), RunOutput(folder, program.unit)
    workload, journal = ProgramWorkload(access.settings, program, output), Journal()
    if access.on_this_machine:
        access.check_fit(None)
        workload.check_here()
    launch = Launch.of_program(access.settings, name, program, folder, min_dp)
    if settings.cluster.detach:
        return _leave_running(detach(launch, forms_cluster=access.forms_cluster), folder)
    journal.on_activity = lambda doing: output.unshown.put(
        lambda: err.print(f"muster: {doing}", style="dim", soft_wrap=True)
    )
    with _log_in_turn(output):
        attached = Attached(launch, RayHosting(access, real_gpus_only=False), lambda *_: workload, journal)
        return _attend(attached, workload, output)


def _leave_running(client: Client, folder: Path) -> int:
    from muster.launcher.api.deployment import await_serving
    from muster.launcher.cli.progress import StartProgress
    from muster.launcher.cli.status_view import render_queued

    with contextlib.closing(client):
        try:
            with StartProgress(with_events=True) as progress:
                await_serving(client, progress)
            status = client.status()
        except BaseException as error:
            with contextlib.suppress(MusterError):
                client.stop(drain=False)
            if isinstance(error, MusterError) and (final := client.record.final) and final.exit_status:
                raise ProgramError(str(error), final.exit_status) from None
            raise
    if status.state == "pending":
        out.print(render_queued(status), soft_wrap=True)
        return 0
    name = client.record.name
    out.print(f"Started {name}, with its logs in {folder}", style="bold", soft_wrap=True)
    err.print(f"`muster status {name}` shows how it does, and how it has ended.", soft_wrap=True)
    return 0


def exit_status_of(replicas: Replicas, stop_signal: int) -> int:
    """A run that was stopped while it waited for GPUs has not succeeded, though it has saved and exited with 0."""
    return next((each.attempt.exit_status or 0 for each in replicas if each.attempt), 128 + stop_signal)


def _attend(attached: Attached, workload: ProgramWorkload, output: RunOutput) -> int:
    received, shown, repeats = signal.SIGTERM.value, threading.Event(), SlurmRepeats()

    def exit_status() -> int:
        return exit_status_of(attached.controller.replicas, received)

    def is_told_to_stop() -> bool:
        return attached.controller.spec.stop_by is not None

    def on_signal(number: int, _: object = None) -> None:
        nonlocal received
        if repeats.is_one(number):
            return
        received = number
        attached.stop(drain=False, number=signal.SIGTERM if number == signal.SIGHUP else number)

    def outlast_the_terminal() -> None:
        """Output on a pipe that nobody reads must not keep a stopped run from ending."""
        while not attached.join(_TICK_S):
            output.hurried = is_told_to_stop()
        if is_told_to_stop() and not shown.wait(_TERMINAL_S):
            os._exit(exit_status())

    attached.controller.exit_status = exit_status
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if callable(signal.getsignal(each)):
            signal.signal(each, on_signal)
    for each in WARNINGS:
        signal.signal(each, lambda number, _: attached.warn(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, WARNINGS)  # in this thread alone, which starts no process
    threading.Thread(target=outlast_the_terminal, daemon=True).start()
    terminal = TaggedOutput(output.unit, {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer})
    while not (attached.join(0) and output.unshown.empty()):
        with contextlib.suppress(queue.Empty):
            if isinstance(piece := output.unshown.get(timeout=_TICK_S / 5), tuple):
                terminal.write(*piece)
            elif piece is None:
                terminal.end()
            else:
                terminal.end_line()
                piece()
        terminal.show_overdue()
        if terminal.reader_left:
            terminal.reader_left = False
            on_signal(signal.SIGTERM)
    shown.set()
    if error := attached.controller.error or (workload.latest and workload.latest.error):
        raise error
    return exit_status()


@contextlib.contextmanager
def _log_in_turn(output: RunOutput) -> Iterator[None]:
    """The controller must never wait for the terminal, and its lines belong between the program's."""
    logger = logging.getLogger("muster")
    handlers = list(logger.handlers)

    class InTurn(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            output.unshown.put(lambda: [handler.handle(record) for handler in handlers])

    logger.handlers[:] = [InTurn()]
    try:
        yield
    finally:
        logger.handlers[:] = handlers
