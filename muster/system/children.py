"""A child process for work that may crash or hang. It answers in lines of JSON, and each answer has a deadline."""

import contextlib
import importlib
import json
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeVar

import msgspec

from muster.system.processes import WATCH_S, ActivityMeter, ProcessId

T = TypeVar("T")

_START = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {__name__} as c; c.serve(*sys.argv[2:])"
_TAIL_BYTES = 4096
_REASON_CHARS = 400
_LAST_WORDS_S = 2


class NoAnswer(Exception):
    def __init__(self, kind: Literal["slow", "hung", "failed"], reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.kind, self.status = kind, status


def search_path() -> list[str]:
    """This process's, less the copies of packages that Ray bundles for itself."""
    return [entry for entry in sys.path if not entry.endswith("thirdparty_files")]


class Child:
    """Sends on whatever `module.main(*arguments)` yields. With a `lifetime_s` it then ends, even as an orphan.

    `environment` is on top of this process's, where None takes a variable out.
    """

    def __init__(
        self,
        module: str,
        *arguments: str,
        lifetime_s: float = 0,
        environment: Mapping[str, str | None] = {},
        pass_fds: Sequence[int] = (),
    ) -> None:
        variables = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, json.dumps(search_path()), str(lifetime_s), module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            env={name: value for name, value in variables.items() if value is not None},
            pass_fds=pass_fds,
            start_new_session=True,  # Ctrl-C is for its parent, which takes things down in order
        )
        assert self._process.stdin is not None and self._process.stdout is not None
        self.pid, self._orders, self._answers = self._process.pid, self._process.stdin, self._process.stdout
        self._began = time.monotonic()
        self._unread = self._tail = b""
        self._reader = threading.Thread(target=self._read_output, name="muster child", daemon=True)
        self._reader.start()

    @property
    def output(self) -> str:
        """The last of what it has printed."""
        return self._tail.decode(errors="replace")

    @property
    def has_news(self) -> bool:
        """Whether it has begun an answer, or has ended."""
        return bool(self._unread) or self._is_readable(0)

    def fileno(self) -> int:
        """Readable when there is news that `receive` has not taken in."""
        return self._answers.fileno()

    def send(self, message: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` will say why
            self._orders.write(msgspec.json.encode(message) + b"\n")

    def receive(self, deadline: float) -> Any:
        """`deadline` is on `time.monotonic`. Raises NoAnswer."""
        while b"\n" not in self._unread:
            if not self._is_readable(max(0, deadline - time.monotonic())):
                raise self._overdue()
            if not (chunk := self._answers.read(1 << 16)):
                raise self._ended()
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)

    def close(self, grace_s: float = 0) -> None:
        """Closes its input, and gives it that long to end by itself."""
        self._orders.close()
        deadline = time.monotonic() + grace_s
        while time.monotonic() < deadline and self._is_running():
            time.sleep(0.01)
        self._kill()
        self._answers.close()

    def _is_readable(self, timeout_s: float) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self._answers, selectors.EVENT_READ)
            return bool(selector.select(timeout_s))

    def _is_running(self) -> bool:
        """Does not reap it."""
        unreaped = self._process.returncode is None
        return unreaped and os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None

    def _read_output(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as output:
            while chunk := output.read(1 << 16):
                self._tail = (self._tail + chunk)[-_TAIL_BYTES:]

    def _kill(self) -> None:
        if self._process.returncode is None:  # until it is reaped, its group's id cannot pass to a stranger
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver cannot be killed
                self._process.wait(0.5)

    def _overdue(self) -> NoAnswer:
        waited, meter, identity = f"{time.monotonic() - self._began:.0f} s", ActivityMeter(), ProcessId.of(self.pid)
        meter.read(identity)
        time.sleep(WATCH_S)
        if meter.read(identity) == "busy":
            return NoAnswer("slow", f"still at work after {waited}")
        return NoAnswer("hung", f"hung for {waited}")

    def _ended(self) -> NoAnswer:
        self._kill()
        self._reader.join(_LAST_WORDS_S)
        return NoAnswer("failed", how_it_ended(self._process.returncode, self.output), self._process.returncode)


def how_it_ended(status: int | None, output: str) -> str:
    how = f"crashed ({signal.strsignal(-status)})" if status and status < 0 else f"exited with status {status}"
    last_line = output.strip().rpartition("\n")[2]
    return f"{how}: {brief(last_line)}" if last_line else how


def brief(text: str) -> str:
    """One line, cut between words so that no part of a secret is left to slip past the mask."""
    line = " ".join(text.split())
    return line if len(line) <= _REASON_CHARS else line[:_REASON_CHARS].rpartition(" ")[0] + " ..."


def describe(error: BaseException) -> str:
    return brief(f"{type(error).__name__}: {error}")


def read_order(kind: type[T]) -> T:
    """In the child: what its parent has sent."""
    return msgspec.json.decode(sys.stdin.buffer.readline(), type=kind)


def serve(lifetime_s: str, module: str, *arguments: str) -> NoReturn:
    """The child's side."""
    signal.setitimer(signal.ITIMER_REAL, float(lifetime_s))  # SIGALRM kills without the interpreter's help
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not pass for an answer
    try:
        with contextlib.closing(importlib.import_module(module).main(*arguments)) as work:
            for answer in work:
                print(json.dumps(msgspec.to_builtins(answer)), file=answers, flush=True)
    except BaseException as error:
        with contextlib.suppress(OSError):  # its parent is gone
            print(describe(error), file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # an orderly exit costs half a second once torch is loaded
