"""Gets each constraint's grammar from a process of its own, and remembers the latest."""

import asyncio
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import msgspec

from muster.errors import RequestError
from muster.front.constraints.constraint import Constraint

MAX_GRAMMAR_BYTES = 512 << 10
COMPILE_S = 2  # of processor time
_QUEUE_S = 60
_KEPT = 128


class Answer(msgspec.Struct, frozen=True):
    grammar: str = ""
    error: str = ""


class Compiler:
    """Its process starts with the first constraint, and ends when this is gone."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._process: subprocess.Popen[bytes] | None = None
        self._answers: OrderedDict[bytes, Answer] = OrderedDict()

    async def grammar(self, constraint: Constraint) -> str:
        """Raises RequestError, with the reason, for one that cannot be enforced."""
        asked, param = msgspec.json.encode(constraint), constraint.param
        if len(asked) > MAX_GRAMMAR_BYTES:
            answer = Answer(error=f"it is over the limit of {MAX_GRAMMAR_BYTES} bytes")
        else:
            answer = self._answers[asked] = self._answers.get(asked) or await self._wait_for(asked)
            self._answers.move_to_end(asked)
        if len(self._answers) > _KEPT:
            self._answers.popitem(last=False)
        if not answer.grammar:
            named = f"{param} or tools" if constraint.format and constraint.calls else param
            raise RequestError(f"{named} cannot be enforced: {answer.error}", param=param, code="invalid_grammar")
        return answer.grammar

    async def _wait_for(self, asked: bytes) -> Answer:
        try:
            async with asyncio.timeout(_QUEUE_S):
                return await asyncio.get_running_loop().run_in_executor(self._thread, self._ask, asked)
        except TimeoutError:
            raise RequestError("Too many grammars are waiting to compile. Try again shortly.", status=503) from None

    def _ask(self, asked: bytes) -> Answer:
        if known := self._answers.get(asked):  # it was asked for again while it compiled
            return known
        if importlib.util.find_spec("llguidance") is None:
            return Answer(error="this server lacks the llguidance package")
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.build"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(asked + b"\n")
            process.stdin.flush()
        if (line := process.stdout.readline()).endswith(b"\n"):
            return msgspec.json.decode(line, type=Answer)
        process.communicate()
        if -process.returncode == signal.SIGPROF:
            return Answer(error=f"it takes over {COMPILE_S} s to compile")
        if -process.returncode in (signal.SIGSEGV, signal.SIGABRT):
            return Answer(error="it is nested too deeply, or too large, for the compiler")
        raise RequestError(f"The grammar compiler ended with status {process.returncode}.", status=500)
