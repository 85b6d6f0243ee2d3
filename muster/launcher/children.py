"""A child process for work that may crash or hang. It answers in lines of JSON, and each answer has a deadline."""

import contextlib
import importlib
import json
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn

import msgspec

from muster.launcher.processes import WATCH_S, ActivityMeter, ProcessId

_START = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {__name__} as c; c.serve(*sys.argv[2:])"
_TAIL_BYTES = 4096
_REASON_CHARS = 400


class NoAnswer(Exception):
    def __init__(self, kind: Literal["slow", "hung", "failed"], reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


def search_path() -> list[str]:
    """This process's, less the copies of packages that Ray bundles for itself."""
    return [entry for entry in sys.path if not entry.endswith("thirdparty_files")]


class Child:
    """Sends on whatever `module.main(*arguments)` yields. With a `lifetime_s` it then ends, even as an orphan."""

    def __init__(
        self,
        module: str,
        *arguments: str,
        lifetime_s: float = 0,
        environment: Mapping[str, str] = {},
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, json.dumps(search_path()), str(lifetime_s), module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
            pass_fds=pass_fds,
            start_new_session=True,
        )
        self._began = time.monotonic()
        self._unread = self._tail = b""

    def send(self, message: object) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `receive` will say why
            self._process.stdin.write(msgspec.json.encode(message) + b"\n")

    def receive(self, deadline: float) -> Any:
        """`deadline` is on `time.monotonic`. Raises NoAnswer."""
        answers, output = self._process.stdout, self._process.stderr
        assert answers is not None and output is not None
        with selectors.DefaultSelector() as selector:
            for stream in (answers, output):
                selector.register(stream, selectors.EVENT_READ)
            while b"\n" not in self._unread:
                ready = {key.fileobj for key, _ in selector.select(max(0, deadline - time.monotonic()))}
                if answers not in ready and time.monotonic() >= deadline:
                    raise self._overdue()
                if output in ready:
                    self._tail = (self._tail + (chunk := output.read(1 << 16)))[-_TAIL_BYTES:]
                    if not chunk:
                        selector.unregister(output)
                if answers in ready:
                    self._unread += (chunk := answers.read(1 << 16))
                    if not chunk:
                        raise self._ended()
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)

    def close(self) -> None:
        self._kill()
        for stream in (self._process.stdin, self._process.stdout, self._process.stderr):
            assert stream is not None
            stream.close()

    def _kill(self) -> None:
        if self._process.returncode is None:  # until it is reaped, its group's id cannot pass to a stranger
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver cannot be killed
                self._process.wait(0.5)

    def _overdue(self) -> NoAnswer:
        waited, meter, identity = (
            f"{time.monotonic() - self._began:.0f} s",
            ActivityMeter(),
            ProcessId.of(self._process.pid),
        )
        meter.read(identity)
        time.sleep(WATCH_S)
        if meter.read(identity) == "busy":
            return NoAnswer("slow", f"still at work after {waited}")
        return NoAnswer("hung", f"hung for {waited}")

    def _ended(self) -> NoAnswer:
        self._kill()
        return NoAnswer("failed", how_it_ended(self._process.returncode, self._tail.decode(errors="replace")))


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


def serve(lifetime_s: str, module: str, *arguments: str) -> NoReturn:
    """The child's side."""
    signal.setitimer(signal.ITIMER_REAL, float(lifetime_s))  # SIGALRM kills without the interpreter's help
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not pass for an answer
    try:
        for answer in importlib.import_module(module).main(*arguments):
            print(json.dumps(msgspec.to_builtins(answer)), file=answers, flush=True)
    except BaseException as error:
        print(describe(error), file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # an orderly exit costs half a second once torch is loaded
