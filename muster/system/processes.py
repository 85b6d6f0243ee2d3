"""Looking at and ending the processes that muster started, on the node where they run."""

import contextlib
import ctypes
import os
import re
import resource
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

import muster

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # that ask a program to save, and do not stop it
WATCH_S = 0.3  # the least time over which a process's use of a core is judged
_KILL_S = 30  # a process that holds much GPU memory takes a while to go
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER, _PR_SET_PTRACER = 15, 36, 0x59616D61

Activity = Literal["stopped", "idle", "busy"]


class ProcessId(NamedTuple):
    """A pid alone may pass to a stranger's process; together with the start time it cannot."""

    pid: int
    started: float

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(pid, _started(psutil.Process(pid)))

    def find(self) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            # A zombie's other threads may still be giving back its GPU memory.
            over = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
            if abs(_started(process) - self.started) < 0.005 and not over:
                return process
        return None


def _started(process: psutil.Process) -> float:
    """Seconds after boot, which a change of the wall clock does not move."""
    return process.create_time() - psutil.boot_time()


def own_id() -> ProcessId:
    return ProcessId.of(os.getpid())


class ActivityMeter:
    """`busy` is a process that computes, waits for a core or waits for its disk; `idle` does none of these."""

    def __init__(self) -> None:
        self._since, self._used_s = 0.0, 0.0
        self._working = True

    def read(self, identity: ProcessId) -> Activity | None:
        """Over the time since the last call, or `busy` if that was long ago. None if it is gone."""
        try:
            if (process := identity.find()) is None:
                return None
            status, used_s, now = process.status(), sum(process.cpu_times()[:2]), time.monotonic()
        except psutil.Error:
            return None
        if (elapsed_s := now - self._since) >= WATCH_S:
            self._working = elapsed_s > 10 * WATCH_S or used_s - self._used_s > elapsed_s / 10
            self._since, self._used_s = now, used_s
        if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return "stopped"
        return "busy" if self._working or status in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) else "idle"


def end_processes(identities: Sequence[ProcessId], timeout_s: float) -> list[ProcessId]:
    """Kills them and their descendants, stopped ones too. Returns those that are still there at the deadline."""
    doomed = list(identities)
    for identity in identities:
        with contextlib.suppress(psutil.Error):
            if process := identity.find():
                doomed += [ProcessId.of(child.pid) for child in process.children(recursive=True)]
    for identity in doomed:
        with contextlib.suppress(psutil.Error):
            if process := identity.find():
                process.kill()
    deadline = time.monotonic() + timeout_s
    while (doomed := [identity for identity in doomed if identity.find()]) and time.monotonic() < deadline:
        time.sleep(0.01)
    return doomed


def signal_descendants(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def descendants_that_catch(number: int) -> list[psutil.Process]:
    """Those with a handler for that signal."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            caught = Path(f"/proc/{process.pid}/status").read_bytes().partition(b"\nSigCgt:")[2].split()[0]
            if int(caught, 16) >> (number - 1) & 1:
                found.append(process)
    return found


def kill_descendants() -> None:
    """For a process that adopts orphans."""
    deadline = time.monotonic() + _KILL_S
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:  # again and again, since one may be forking
            if not os.waitpid(-1, os.WNOHANG)[0]:
                signal_descendants(signal.SIGKILL)
                time.sleep(0.01)


def adopt_orphans(name: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    name_this_process(name)


def allow_tracing_from(pid: int) -> None:
    """Lets that process and its descendants read this one's stack, where Yama would let only its ancestors."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)


def name_this_process(name: str) -> None:
    """As `ps` and `top` show it."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def raise_descriptor_limit() -> None:
    """The usual limit is 1,024."""
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def with_muster(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """An environment in which another Python finds this muster, even one that is not installed."""
    root = Path(muster.__file__).parent.parent
    if root.name in ("site-packages", "dist-packages"):
        return dict(environment)
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, [str(root), environment.get("PYTHONPATH")]))}


def installed_version() -> str | None:
    """Of muster's files as they are now, which may have been replaced since this process read them."""
    with contextlib.suppress(OSError):
        if found := re.search(r'__version__ = "(.+)"', Path(muster.__file__).with_name("version.py").read_text()):
            return found[1]
    return None
