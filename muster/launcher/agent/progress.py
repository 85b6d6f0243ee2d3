"""Whether a program makes progress, as far as that can be told from outside it."""

import contextlib
import re
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from muster.diagnostics.stacks import main_process, stack_of
from muster.protocol.agents import Standstill
from muster.system.processes import ProcessId

_LOOKS, _LONGEST_PAUSE_S = 10, 10
_BUSY, _HELPERS_BUSY = 0.25, 0.1  # of a core. Threads and workers that only poll use less.
_IDLE_BYTES_A_S = 4096
# PyTorch polls in two places: for a DataLoader's worker, and for the other ranks to join, which moves 5 KiB a second.
_LOADING, _JOINING = re.compile(r"/torch/utils/data/.*_try_get_data"), re.compile(r"/torch/distributed/rendezvous\.py")
_JOINING_BYTES_A_S = 1 << 16


class _Usage(NamedTuple):
    cpu_s: float  # of its main process
    switches: int  # of that one's main thread
    helpers_cpu_s: float
    io_bytes: int


class Progress:
    """Looks on a thread of its own, since reading a stack takes a while. Any doubt counts as progress."""

    def __init__(self, process: ProcessId, patience_s: float, gpus_are_idle: Callable[[], bool]) -> None:
        self.standstill: Standstill | None = None
        self.has_printed = False  # since the last look
        self._process, self._gpus_are_idle = process, gpus_are_idle
        self._pause_s = min(_LONGEST_PAUSE_S, patience_s / _LOOKS)
        self._usage: _Usage | None = None

    def start(self) -> None:
        threading.Thread(target=self._keep_looking, name="progress", daemon=True).start()

    def look(self, elapsed_s: float) -> None:
        """Raises psutil.Error."""
        main, before, last = main_process(self._process.pid), self._usage, self.standstill
        has_printed, self.has_printed = self.has_printed, False
        self._usage = now = _usage(psutil.Process(self._process.pid), main)
        if before is None or has_printed or abs(now.helpers_cpu_s - before.helpers_cpu_s) > _HELPERS_BUSY * elapsed_s:
            self.standstill = None
            return
        spins = now.cpu_s - before.cpu_s > _BUSY * elapsed_s
        runs = spins or now.switches != before.switches or main.status() == psutil.STATUS_RUNNING
        bytes_a_s = abs(now.io_bytes - before.io_bytes) / elapsed_s
        seconds = (last.seconds if last else 0) + min(elapsed_s, 2 * self._pause_s)  # the whole job may be suspended
        if not runs and bytes_a_s <= _IDLE_BYTES_A_S:
            self.standstill = Standstill(seconds, (last and last.stack) or stack_of(main.pid))
        elif stack := self._waiting_stack(main.pid, bytes_a_s, spins=spins):
            self.standstill = Standstill(seconds if last and last.stack == stack else 0, stack, spins)
        else:
            self.standstill = None

    def _waiting_stack(self, pid: int, bytes_a_s: float, *, spins: bool) -> str | None:
        """That of a process which does something, if it may only be waiting all the same."""
        if bytes_a_s <= _IDLE_BYTES_A_S and self._gpus_are_idle():  # a rank that waits for NCCL keeps its core busy
            return stack_of(pid)
        if spins or bytes_a_s > _JOINING_BYTES_A_S or not (stack := stack_of(pid)):
            return None
        return stack if _JOINING.search(stack) or (_LOADING.search(stack) and not bytes_a_s) else None

    def _keep_looking(self) -> None:
        while self._process.find():
            began = time.monotonic()
            time.sleep(self._pause_s)
            try:
                self.look(time.monotonic() - began)
            except psutil.Error:
                self._usage = self.standstill = None


def _usage(root: psutil.Process, main: psutil.Process) -> _Usage:
    cpu_s, helpers_cpu_s, io_bytes = sum(main.cpu_times()[:2]), 0.0, 0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            helpers_cpu_s += sum(times[2:4] if process == main else times[:4])
            with contextlib.suppress(AttributeError):  # a kernel that does not count them
                io_bytes += (counters := process.io_counters()).read_chars + counters.write_chars
    return _Usage(cpu_s, sum(main.num_ctx_switches()), helpers_cpu_s, io_bytes)
