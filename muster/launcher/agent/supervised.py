"""One process as its agent knows it: through its reaper's socket and its output pipes."""

import contextlib
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Iterator

import msgspec
import psutil

from muster.launcher.agent import store
from muster.launcher.agent.progress import Progress
from muster.launcher.agent.reaper import Life, Signal
from muster.protocol.agent_link import in_memory, read_file
from muster.protocol.agents import Exit, Output, Process, ProcessReport, Stream, as_text
from muster.system.processes import Activity, ActivityMeter, end_processes

_BACKLOG_BYTES = 1 << 20  # of a process whose output may be skipped
_PIPE_BYTES = 1 << 16
_STREAMS: tuple[Stream, ...] = ("stdout", "stderr")


class Supervised:
    """`descriptors` are those in the store: its description, its reaper's socket, and its pipes."""

    def __init__(self, descriptors: list[int]) -> None:
        self.descriptors = descriptors
        described, self.link, *pipes = descriptors
        self.process = msgspec.structs.replace(read_file(described, Process), spec=b"")
        visible = as_text(self.process.environment).get("CUDA_VISIBLE_DEVICES")
        self.devices = visible.split(",") if visible else []
        self.life = Life()
        self.heard_at = time.monotonic()
        self._pipes = dict(zip(pipes, _STREAMS, strict=False))
        self._reaper_lost = False
        self._backlog, self._skipped = bytearray(), 0
        self._meter = ActivityMeter()
        self._progress: Progress | None = None
        self._asked = 0
        self._warnings: dict[int, int] = {}
        self.signal(0)

    @classmethod
    def start(cls, watchdog: socket.socket, process: Process, listener: int | None) -> "Supervised":
        ours, theirs = (end.detach() for end in store.pair())
        pipes = [os.pipe() for _ in range(2 if process.lossless else 1)]
        kept = [in_memory(msgspec.msgpack.encode(process)), ours, *(read for read, _ in pipes)]
        for descriptor in kept[1:]:
            os.set_blocking(descriptor, False)
        given = [theirs, pipes[0][1], pipes[-1][1]]
        request = store.Request("keep", "process", process.name, len(kept))
        store.ask(watchdog, request, [*kept, *given, *([] if listener is None else [listener])])
        for descriptor in set(given):
            os.close(descriptor)
        return cls(kept)

    def become(self, watchdog: socket.socket, process: Process) -> "Supervised":
        """The same process, under another description."""
        kept = [in_memory(msgspec.msgpack.encode(process)), *self.descriptors[1:]]
        store.ask(watchdog, store.Request("keep", "process", process.name, len(kept)), kept)
        del self.descriptors[1:]
        self.drop(watchdog)
        return Supervised(kept)

    def drop(self, watchdog: socket.socket) -> None:
        """Its reaper kills what is left."""
        store.ask(watchdog, store.Request("drop", "process", self.process.name))
        for descriptor in self.descriptors:
            os.close(descriptor)

    def watched(self, *, may_send: bool) -> list[int]:
        """The descriptors to wait on."""
        pipes = list(self._pipes) if may_send or not self.process.lossless else []
        return pipes if self._reaper_lost else [self.link, *pipes]

    def signal(self, number: int, trouble: str | None = None) -> None:
        if not number or number != self._asked:
            self._asked = number
            self._tell(Signal(number, trouble))

    def warn(self, warnings: dict[int, int]) -> None:
        if warnings != self._warnings:
            self._warnings = warnings
            self._tell(Signal(0, warnings=warnings))

    def kill_alone(self) -> None:
        """Its children get a moment to clear up after themselves."""
        with contextlib.suppress(psutil.Error):
            if process := self.life.process and self.life.process.find():
                process.kill()

    def listen(self) -> bool:
        """Takes in what has come. Returns whether its life has changed."""
        before = self.life
        with contextlib.suppress(BlockingIOError):
            while not self._reaper_lost:
                try:
                    self.life = msgspec.msgpack.decode(os.read(self.link, 4096), type=Life)
                except (ConnectionError, msgspec.DecodeError):  # nothing was read
                    self._lose_reaper()
        if not self.process.lossless:
            for _, data in self._read(_BACKLOG_BYTES):
                self._backlog += data
            if (excess := len(self._backlog) - _BACKLOG_BYTES) > 0:
                del self._backlog[:excess]
                self._skipped += excess
        return self.life != before

    def take_output(self, most_bytes: int) -> list[Output]:
        name = self.process.name
        if self.process.lossless:
            return [Output(name, stream, data) for stream, data in self._read(most_bytes)]
        gap = b"\n[%b bytes of output skipped]\n" % f"{self._skipped:,}".encode() if self._skipped else b""
        data, self._skipped = gap + self._backlog[:most_bytes], 0
        del self._backlog[:most_bytes]
        return [Output(name, "stdout", data)] if data else []

    @property
    def has_output(self) -> bool:
        return bool(self._backlog)

    @property
    def gone(self) -> bool:
        return self.life.cleared and not self._backlog and (self._reaper_lost or not self._pipes)

    def activity(self) -> Activity | None:
        return None if self.life.process is None or self.life.exit else self._meter.read(self.life.process)

    def follow_progress(self, gpus_are_idle: Callable[[list[str]], bool]) -> None:
        """Output that waits for its reader counts as progress, since the program may be waiting for that."""
        if self._progress is None and self.process.patience_s is not None and self.life.process is not None:
            self._progress = Progress(self.life.process, self.process.patience_s, lambda: gpus_are_idle(self.devices))
            self._progress.start()
        if self._progress is not None:
            pipes = select.poll()
            for pipe in self._pipes:
                pipes.register(pipe, select.POLLIN)
            if any(events & select.POLLIN for _, events in pipes.poll(0)):
                self._progress.has_printed = True

    def report(self, spare_pid: int | None) -> ProcessReport:
        life, beat_s, silence_s = self.life, self.process.beat_s, time.monotonic() - self.heard_at
        activity = self.activity() if beat_s is not None and silence_s > 2 * beat_s else None
        standstill = self._progress.standstill if self._progress else None
        if standstill is not None and 2 * standstill.seconds < (self.process.patience_s or 0):
            standstill = None
        pid = life.process and life.process.pid
        return ProcessReport(pid, life.exit, self.gone, silence_s, activity, spare_pid, standstill)

    def _tell(self, order: Signal) -> None:
        with contextlib.suppress(OSError):  # `listen` will notice
            os.write(self.link, msgspec.msgpack.encode(order))

    def _read(self, most_bytes: int) -> Iterator[tuple[Stream, bytes]]:
        for pipe, stream in list(self._pipes.items()):
            with contextlib.suppress(BlockingIOError):
                if data := os.read(pipe, min(most_bytes, _PIPE_BYTES)):
                    if self._progress is not None:
                        self._progress.has_printed = True
                    yield stream, data
                else:
                    del self._pipes[pipe]

    def _lose_reaper(self) -> None:
        """What has slipped away is now the watchdog's, and ends with that."""
        self._reaper_lost = True
        if self.life.process is not None:
            end_processes([self.life.process], 1)
        trouble = "was killed along with muster's process that watched over it"
        exit = self.life.exit or Exit(-signal.SIGKILL, time.monotonic(), trouble=trouble)
        self.life = msgspec.structs.replace(self.life, exit=exit, cleared=True)
