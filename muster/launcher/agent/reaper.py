"""The parent of one process. It adopts orphans, so a daemon cannot slip away, and it knows when nothing is left.

Its socket brings `Signal`s and takes a `Life` in answer to each, and at each change. When the socket closes, which it
does however the watchdog ends, everything below this process is killed.
"""

import contextlib
import errno
import functools
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from muster.protocol.agent_link import LISTENER_VARIABLE, in_memory
from muster.protocol.agents import Exit, Process, as_text
from muster.system.processes import (
    WARNINGS,
    ProcessId,
    adopt_orphans,
    allow_tracing_from,
    descendants_that_catch,
    kill_descendants,
    signal_descendants,
    with_muster,
)

_LEFTOVERS_S = 2  # for children that outlive a process which ended by itself
_LOOK_S = 1.0
_SAME_WARNING_S = 5


class Signal(msgspec.Struct, frozen=True):
    number: int  # 0 only asks for an answer
    trouble: str | None = None  # why, where the controller did not ask for it
    warnings: dict[int, int] = {}  # by signal: how many the process is to have had


class Life(msgspec.Struct, frozen=True):
    process: ProcessId | None = None
    signalled: int = 0
    exit: Exit | None = None
    cleared: bool = False


class Descriptors(NamedTuple):
    stdin: int
    stdout: int
    stderr: int
    listener: int | None = None


Spawn = Callable[[Process, dict[str, str], Descriptors], int]

_unreaped: list[subprocess.Popen[bytes]] = []  # a Popen that is dropped reaps on its own


def spawn(process: Process, environment: dict[str, str], descriptors: Descriptors) -> int:
    own = process.module is not None
    _unreaped.append(
        subprocess.Popen(
            [sys.executable, "-P", "-m", process.module] if process.module else process.arguments,
            env=with_muster(environment) if own else environment,
            stdin=descriptors.stdin,
            stdout=descriptors.stdout,
            stderr=descriptors.stderr,
            pass_fds=[] if descriptors.listener is None else [descriptors.listener],
            start_new_session=True,
            preexec_fn=None if process.patience_s is None else functools.partial(allow_tracing_from, os.getppid()),
        )
    )
    return _unreaped[-1].pid


class Reaper:
    def __init__(self, link: socket.socket, process: Process) -> None:
        self._link, self._process = link, process
        self._life, self._pid = Life(), 0
        self._trouble: str | None = None
        self._terminate_at = self._kill_at = math.inf
        self._warnings: dict[int, int] = {}
        self._overheard_at = dict.fromkeys(map(int, WARNINGS), -math.inf)
        self._oom_kills = [_oom_kills()] * 2  # as of the last two looks

    def run(self, start: Spawn, environment: dict[str, str], stdout: int, stderr: int, listener: int | None) -> None:
        adopt_orphans("muster-reaper")
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        for number in WARNINGS:  # unlike the watchdog's SIG_IGN, a handler is not inherited by the program
            signal.signal(number, self._overhear)
        try:
            self._start(start, environment, stdout, stderr, listener)
            signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
            signal.signal(signal.SIGCHLD, lambda *_: None)
            with contextlib.suppress(ConnectionError):
                self._serve(woken)
        finally:
            kill_descendants()

    def _start(self, start: Spawn, environment: dict[str, str], stdout: int, stderr: int, listener: int | None) -> None:
        process = self._process
        environment = as_text(process.defaults) | environment | as_text(process.environment)
        if process.folder is not None and Path(process.folder).is_dir():
            os.chdir(process.folder)
            environment["PWD"] = process.folder
        if listener is not None:
            environment[LISTENER_VARIABLE] = str(listener)
        descriptors = Descriptors(in_memory(process.spec), stdout, stderr, listener)
        try:
            self._pid = start(process, environment, descriptors)
            self._life = Life(ProcessId.of(self._pid))
        except OSError as error:
            status = 127 if isinstance(error, FileNotFoundError) else 126
            hint = "; check its #! line" if error.errno in (errno.ENOENT, errno.ENOEXEC) else ""
            self._life = Life(exit=Exit(status, time.monotonic(), trouble=f"could not start: {error.strerror}{hint}"))
        for descriptor in set(descriptors) - {None}:
            os.close(descriptor)  # type: ignore[arg-type]

    def _serve(self, woken: int) -> None:
        told: Life | None = None
        while True:
            self._reap()
            if self._life != told:
                self._link.send(msgspec.msgpack.encode(told := self._life))
            if self._life.exit and not self._life.cleared and self._kill_at == math.inf:
                self._signal(signal.SIGTERM, _LEFTOVERS_S)
            if time.monotonic() >= self._terminate_at:
                self._signal(signal.SIGTERM, self._process.grace_s)
            if killing := time.monotonic() >= self._kill_at and not self._life.cleared:
                signal_descendants(signal.SIGKILL)  # again and again, since one may be forking
            wait_s = 0.05 if killing else min(_LOOK_S, abs(min(self._terminate_at, self._kill_at) - time.monotonic()))
            ready = select.select([self._link.fileno(), woken], [], [], wait_s)[0]
            if not ready:
                self._oom_kills = [self._oom_kills[1], _oom_kills()]
            if woken in ready:
                os.read(woken, 4096)
            if self._link.fileno() in ready:
                if not (data := self._link.recv(4096)):
                    return
                self._obey(msgspec.msgpack.decode(data, type=Signal))
                told = None

    def _obey(self, order: Signal) -> None:
        self._reap()  # one that failed before this signal must not pass for its victim
        for number, count in order.warnings.items():
            if count > self._warnings.get(number, 0):
                self._warnings[number] = count
                if time.monotonic() - self._overheard_at[number] > _SAME_WARNING_S:
                    _warn(number)
        if order.number not in (0, self._life.signalled):
            self._trouble = self._trouble or order.trouble
            self._life = msgspec.structs.replace(self._life, signalled=order.number)
            if order.number in WARNINGS:  # as a stop: SIGTERM follows, after time to save if any process listens
                self._terminate_at = time.monotonic() + (self._process.grace_s if _warn(order.number) else 0)
            else:
                self._signal(order.number, 0 if order.number == signal.SIGKILL else self._process.grace_s)

    def _overhear(self, number: int, _: object) -> None:
        """A batch system signals every process of a job, so the program has had this warning already."""
        self._overheard_at[number] = time.monotonic()

    def _signal(self, number: int, grace_s: float) -> None:
        self._terminate_at, self._kill_at = math.inf, min(self._kill_at, time.monotonic() + grace_s)
        signal_descendants(number)

    def _reap(self) -> None:
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    status, told = os.waitstatus_to_exitcode(ended[1]), bool(self._life.signalled)
                    for_memory = status == -signal.SIGKILL and not told and _oom_kills() > self._oom_kills[0]
                    exit = Exit(status, time.monotonic(), told and not self._trouble, for_memory, self._trouble)
                    self._life = msgspec.structs.replace(self._life, exit=exit)
        except ChildProcessError:
            self._life = msgspec.structs.replace(self._life, cleared=True)


def _warn(number: int) -> bool:
    """Returns whether any process listens. One that does not, such as a wrapping shell, would be killed by it."""
    listeners = descendants_that_catch(number)
    for process in listeners:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
    return bool(listeners)


def _oom_kills() -> int:
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/vmstat").read_text().split("oom_kill ")[1].split()[0])
    return 0
