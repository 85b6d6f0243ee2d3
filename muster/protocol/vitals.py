"""What a rank's compute thread is doing, written there and read by its heartbeat thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

Phase = Literal["starting", "connecting", "loading", "capturing", "serving", "sleeping"]


class Pace(NamedTuple):
    """How long a rank takes for work that its peers do too, summed since it started."""

    work: str  # ranks compare if this is equal
    shares: tuple[int, ...] = ()  # of heads, channels and so on, which need not divide evenly
    samples: int = 0
    seconds: float = 0.0


class Answer(NamedTuple):
    """A replica's, to the fixed prompt."""

    round: int
    version: int  # of its weights
    tries: tuple[tuple[float, ...], ...]  # each has the log-probabilities of the prompt's tokens


@dataclass
class Vitals:
    phase: Phase = "starting"
    done: int = 0  # progress within the phase, of `total`; the start-up deadline counts from its last change
    total: int = 0
    steps: int = 0  # finished
    graph_steps: int = 0  # of those, the ones that were replayed from a CUDA graph
    step_s: float = 0.0  # that they took together
    step_began: float | None = None  # time.monotonic(); None while there is no work
    collective: str | None = None  # the exchange with other ranks that it is in
    pace: Pace | None = None
    checksums: tuple[tuple[int, int], ...] = ()  # of a few of its latest steps, each after the step's number
    is_corrupt: bool = False  # its weights have changed in memory
    # On a lead:
    answer: Answer | None = None
    kv_tokens_used: int = 0
    running: int = 0
    waiting: int = 0
    drafted: int = 0  # tokens, since it started
    accepted: int = 0  # of those

    def enter(self, phase: Phase, total: int = 0) -> None:
        self.phase, self.done, self.total = phase, 0, total

    @contextmanager
    def in_collective(self, name: str) -> Iterator[None]:
        """An error leaves the name in place, which shows that the rank failed on account of a peer."""
        self.collective = name
        yield
        self.collective = None
