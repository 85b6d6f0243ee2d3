"""Gets each constraint's grammar from a process of its own, and remembers the latest."""

import asyncio
import signal
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import msgspec

from muster.errors import RequestError
from muster.front.constraints.constraint import Constraint
from muster.system.children import Child, NoAnswer

MAX_GRAMMAR_BYTES = 512 << 10
COMPILE_S = 2  # of processor time
_PATIENCE_S = 60  # for a place in the queue, and on a machine so busy that the limit above is not reached
_KEPT = 128


class Answer(msgspec.Struct, frozen=True):
    grammar: str = ""
    error: str = ""


class Compiler:
    """Its process starts with the first constraint, and ends when this is gone."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._child: Child | None = None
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
            async with asyncio.timeout(_PATIENCE_S):
                return await asyncio.get_running_loop().run_in_executor(self._thread, self._ask, asked)
        except TimeoutError:
            raise RequestError("Too many grammars are waiting to compile. Try again shortly.", status=503) from None

    def _ask(self, asked: bytes) -> Answer:
        if known := self._answers.get(asked):  # it was asked for again while it compiled
            return known
        if self._child and self._child.has_news:  # between answers, the only news is its end
            self._drop(self._child)
        child = self._child = self._child or Child(f"{__package__}.build")
        child.send(msgspec.Raw(asked))
        try:
            return Answer(**child.receive(time.monotonic() + _PATIENCE_S))
        except NoAnswer as error:
            self._drop(child)
            if error.status == -signal.SIGPROF:
                return Answer(error=f"it takes over {COMPILE_S} s to compile")
            if error.status in (-signal.SIGSEGV, -signal.SIGABRT):
                return Answer(error="it is nested too deeply, or too large, for the compiler")
            raise RequestError(f"The grammar compiler gave no answer: {error}", status=500) from None

    def _drop(self, child: Child) -> None:
        child.close()
        self._child = None

    def __del__(self) -> None:
        if self._child:
            self._drop(self._child)
