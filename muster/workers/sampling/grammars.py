"""Compiling grammars beside the steps. A constrained request reaches the scheduler once no rank would wait for it."""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from muster.errors import RequestError
from muster.protocol.requests import Abort, Message, Refused, Submit, Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_KEPT_GRAMMARS = 64
_MOST_BUILDS, _BUILDS_S = 32, 0.2  # of one grammar
# A mask allows a whole slice of the vocabulary at once. llguidance's own slices begin at 10 characters, which leaves it
# to try every token near a string's `maxLength`.
_IN_A_STRING = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [r"[\x20\x0A\x0D\x09]+", *(f"{_IN_A_STRING}{{1,{most}}}" for most in (2, 4, 6, 8, 10, 16, 30, ""))]


class Compile(Message, frozen=True):
    request: int
    grammar: str


class Compiled(Message, frozen=True):
    request: int
    error: str | None


class _Spellings(SimpleNamespace):
    """What llguidance takes for a tokenizer. It would call it to write forced text, which no grammar here has it do."""

    def __call__(self, text: str) -> list[int]:
        return [self.tokens.index(bytes([byte])) for byte in text.encode()]


@dataclass(eq=False)
class Build:
    """A compiled grammar. Even deep copies of its matcher share one lexer: its lock, its limits and its failure."""

    grammar: str
    start: "LLMatcher"
    first_mask: np.ndarray  # int32 [words]
    # For threads beside the steps. A matcher that waits for the lexer's own lock holds up the interpreter.
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class _Builds:
    """Of one grammar."""

    ready: deque[Build] = field(default_factory=deque)
    spent_s: float = 0


class Grammars:
    """A rank's compiled grammars. One that does not sample has none, and answers at once."""

    def __init__(self, *, samples: bool) -> None:
        self._samples = samples
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._tokenizer: Future[LLTokenizer] | None = None
        self._builds = functools.lru_cache(_KEPT_GRAMMARS)(lambda _: _Builds())
        self._jobs: deque[tuple[int, Future[object]]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def take(self, message: Vocabulary | Compile) -> None:
        if isinstance(message, Compile):
            work = self.prepare if self._samples else len
            self._jobs.append((message.request, self._thread.submit(work, message.grammar)))
        elif self._samples and self._tokenizer is None:
            self._tokenizer = self._thread.submit(_tokenizer, message)

    def done(self) -> list[Compiled]:
        answers = []
        while self._jobs and self._jobs[0][1].done():
            request, job = self._jobs.popleft()
            error = job.exception()
            answers.append(Compiled(request, f"a rank cannot compile the grammar: {error}" if error else None))
        return answers

    def build(self, grammar: str) -> Build:
        """It compiles again if many others have come since."""
        builds = self._builds(grammar)
        builds.ready.rotate()
        return next(iter(builds.ready.copy()), None) or self._add(builds, grammar)

    def prepare(self, grammar: str) -> None:
        """For one more request, which gets a build of its own while those are few and cheap."""
        builds = self._builds(grammar)
        if not builds.ready or (len(builds.ready) < _MOST_BUILDS and builds.spent_s < _BUILDS_S):
            self._add(builds, grammar)

    def discard(self, build: Build) -> None:
        """No later request gets it."""
        with contextlib.suppress(ValueError):
            self._builds(build.grammar).ready.remove(build)

    def compile(self, grammar: str) -> Build:
        """One that nobody else has."""
        from llguidance import LLMatcher, LLParserLimits

        assert self._tokenizer, "the vocabulary comes first"
        # A front has timed the compilation. A row has about four items for each optional property that may come next.
        limits = LLParserLimits(initial_lexer_fuel=10**9, max_items_in_row=8000, verbose_errors=False)
        matcher = LLMatcher(self._tokenizer.result(), grammar, log_level=0, limits=limits)
        first_mask = np.frombuffer(matcher.compute_bitmask(), np.int32)
        if matcher.is_error():
            raise RequestError(matcher.get_error())
        return Build(grammar, matcher, first_mask)

    def _add(self, builds: _Builds, grammar: str) -> Build:
        began = time.thread_time()
        builds.ready.append(build := self.compile(grammar))
        builds.spent_s += time.thread_time() - began
        return build


def _tokenizer(vocabulary: Vocabulary) -> "LLTokenizer":
    from llguidance import LLTokenizer

    spellings = _Spellings(
        tokens=vocabulary.tokens,
        special_token_ids=vocabulary.hidden,
        eos_token_id=vocabulary.ends[0],
        bos_token_id=None,
        is_tokenizer_wrapper=True,
    )
    return LLTokenizer(spellings, eos_token=vocabulary.ends, slices=_SLICES)  # type: ignore[arg-type]


class Gate:
    """In a lead, between its inbox and its scheduler. `tell_all` sends to the `ranks` of the replica, itself too."""

    def __init__(self, ranks: int, tell_all: Callable[[Vocabulary | Compile], None]) -> None:
        self._ranks, self._tell_all = ranks, tell_all
        self._held: dict[int, tuple[Submit, list[Compiled]]] = {}

    def let_through(self, messages: Iterable[Submit | Abort | Vocabulary | Compiled]) -> list[Submit | Abort | Refused]:
        passed: list[Submit | Abort | Refused] = []
        for message in messages:
            if isinstance(message, Vocabulary):
                self._tell_all(message)
            elif isinstance(message, Compiled):
                passed += self._note(message)
            elif isinstance(message, Submit) and (grammar := message.sampling.grammar):
                self._held[message.request] = message, []
                self._tell_all(Compile(message.request, grammar))
            else:
                self._held.pop(message.request, None)
                passed.append(message)
        return passed

    def _note(self, answer: Compiled) -> list[Submit | Refused]:
        if answer.request not in self._held:
            return []
        submit, answers = self._held[answer.request]
        answers.append(answer)
        if not answer.error and len(answers) < self._ranks:
            return []
        del self._held[answer.request]
        return [Refused(answer.request, answer.error) if answer.error else submit]
