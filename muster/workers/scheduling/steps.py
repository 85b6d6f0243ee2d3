"""What crosses between a lead and the other ranks of its replica. Only changes are sent.

A step yields a run of tokens for each request that it samples, and the lead schedules the next step before it knows
them. So the ranks keep each request's last token, drafts and length themselves, and a step only names the request.
"""

import msgspec
from msgspec import field

from muster.protocol.requests import Image, Message, Sampling


class Admission(msgspec.Struct, frozen=True, array_like=True):
    """From this step on, `row` belongs to a new request."""

    row: int
    sampling: Sampling
    prompt: list[int]  # this and `generated` are empty unless the sampler or a drafter needs them
    generated: list[int]
    number: int = 0  # no two of a replica have the same


class Chunk(msgspec.Struct, frozen=True, array_like=True):
    """Consecutive tokens of one request that the lead knows: its prompt, or what it wrote before a preemption."""

    row: int
    start: int  # the position of the first
    tokens: list[int]
    following: int | None = None  # the token after them; None samples it
    scored: int = 0  # report the log-probabilities of this many tokens, the last of `tokens[1:]` and `following`
    images: tuple[Image, ...] = ()  # that it overlaps. One that the row's last chunk ended in comes without pixels.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Part(msgspec.Struct, frozen=True, array_like=True):
    """The work of one attention group, which may be none. Its decodes come before its chunks."""

    admissions: list[Admission] = field(default_factory=list)
    pages: list[tuple[int, int, int]] = field(default_factory=list)  # a row's next pages, in order: row, index, page
    # A row, and the most tokens that it has cached after this step. Without drafts that is exact.
    decodes: list[tuple[int, int]] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    clones: list[tuple[int, int]] = field(default_factory=list)  # first, in order: a row's state, and a row to get it

    def size(self, width: int) -> int:
        """In tokens."""
        return len(self.decodes) * width + sum(len(chunk.tokens) for chunk in self.chunks)

    def sampled_rows(self) -> list[int]:
        return [row for row, _ in self.decodes] + [chunk.row for chunk in self.chunks if chunk.following is None]


class Step(Message, frozen=True):
    """Every rank runs every step, in order. So a row or a page can be given out again while steps are in flight."""

    parts: list[Part]
    width: int = 1  # the tokens of each decode: the one that was last sampled, then drafts to verify
    drafts: int = 0  # to make for each sampled row, which its next step may verify


class Logprobs(msgspec.Struct, frozen=True, array_like=True):
    chosen: float
    alternatives: tuple[tuple[int, float], ...]
    nucleus: bytes = b""  # as in `Token`


class Run(msgspec.Struct, frozen=True, array_like=True):
    """What a step yields for one request: the drafts that were accepted, and one token more."""

    tokens: list[int]
    drafted: int = 0  # the drafts that were verified
    logprobs: list[Logprobs] = field(default_factory=list)  # one a token, if the request asks for them
    failure: str | None = None  # why the request cannot go on


class Outcome(Message, frozen=True):
    """What one part of a step yields."""

    runs: list[Run]  # in the order of `Part.sampled_rows`
    scores: list[bytes] = field(default_factory=list)  # as in `Token`, for each chunk that has scored tokens
    seconds: float = 0.0  # that the step took on the last stage's device
    group: int = 0


class Allowance(Message, frozen=True):
    """How many steps in all may sample for an admission, for the sake of its grammar's masks. At first it is one."""

    admission: int
    samples: int | None  # None: any number


class Capture(Message, frozen=True):
    """Each rank captures its next graphs, once its steps have finished."""


class Joined(Message, frozen=True):
    """A rank's first message to its lead, which can send to it from then on."""


def has_penalty(sampling: Sampling) -> bool:
    return (sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty) != (0, 0, 1)


def has_processor(sampling: Sampling) -> bool:
    reports_penalty = sampling.logprobs_of != "model" and has_penalty(sampling)
    return bool(sampling.grammar or sampling.logit_bias or sampling.min_p or sampling.min_tokens or reports_penalty)
