"""What the router moves, and what it moves that to. It knows neither what the work is nor how it is done."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from muster.errors import RequestError
from muster.front.router.prefixes import block_keys
from muster.protocol.fronts import Route, Start, fingerprint
from muster.protocol.keys import OWN_KEY, Key
from muster.protocol.requests import Image
from muster.protocol.wire import Endpoint

CRASHES_TO_SUSPECT = 2
_ARRIVALS = itertools.count()


class Prompt:
    """Numbers that are about as many as a prompt's tokens, and begin alike where prompts do. Choices share one."""

    def __init__(self, numbers: Sequence[int], images: Sequence[Image] = (), salt: bytes = b"") -> None:
        self._numbers, self._images, self._salt, self.size = numbers, images, salt, len(numbers)

    @cached_property
    def keys(self) -> list[int]:
        if not self._images:
            return block_keys(self._numbers, self._salt)
        numbers = list(self._numbers)
        for image in self._images:  # all have the same tokens
            numbers[image.start] = int.from_bytes(image.digest)
        return block_keys(numbers, self._salt)

    @cached_property
    def fingerprint(self) -> bytes:
        return fingerprint(self._numbers, self._images)


class Work:
    """An open request. Any replica of its model can take it up where another has left off."""

    # What each token touches. CPython reads the others slowly once an object has over 30.
    __slots__ = ("__dict__", "_waiter", "crashes", "error", "is_cut_short", "last_progress", "made")

    def __init__(
        self, model: int, prompt: Prompt, now: float, key: Key = OWN_KEY, *, priority: int = 0, longest: int = 0
    ) -> None:
        self.model, self.prompt, self.key, self.weight = model, prompt, key.name, key.weight
        self.arrival, self.billed = (priority, next(_ARRIVALS)), 0  # as in `Queued`
        self.longest = longest  # the tokens that it may come to, where that is known
        self.prompt_tokens: int | None = None  # once they have been counted
        self.made = 0  # tokens
        self.wanted: int | None = None  # of those, if its reader has stopped short
        self.cached = 0  # tokens of its prompt that its replica did not compute
        self.opened_at = self.last_progress = now
        self.first_token_at: float | None = None  # stays None if its reply comes whole
        self.queued_s = 0.0  # until a replica began the work that gave its first token
        self.error: RequestError | None = None
        self.is_cut_short = self.is_aborted = False
        self.rid: str | None = None  # as in `TokenStream`
        self.crashes: list[Start] = []  # that it was running in, with too few tokens between them to clear it
        self.cleared_at = 0  # the count of tokens that clears it
        self.alone = False  # its replica runs nothing else
        self.link: Link | None = None
        self.replica = -1  # the id of the last that it was sent to
        self.start: Start | None = None  # that replica's
        self.peers: tuple[Endpoint, ...] = ()  # this and the next as in `Submit`
        self.hands_over = False
        self.ticket = 0  # its id there; new each time, so that late tokens are ignored
        self._waiter: asyncio.Future[None] | None = None

    @property
    def cost(self) -> int:
        """The tokens that it holds."""
        return self.prompt.size + self.made

    @property
    def prompt_size(self) -> int:
        """In tokens. A guess, until they have been counted."""
        return self.prompt_tokens or self.prompt.size

    @property
    def computed_tokens(self) -> int:
        return self.prompt_size - self.cached + self.made

    @property
    def generated_tokens(self) -> int:
        """That its client gets."""
        return self.made if self.wanted is None else self.wanted

    @property
    def has_counts(self) -> bool:
        """Whether its tokens may go into its key's usage, from which nothing is taken back."""
        return self.made > 0

    @property
    def suspect(self) -> bool:
        return len(self.crashes) >= CRASHES_TO_SUSPECT

    def cut_short(self) -> None:
        self.is_cut_short = True
        self.wake()

    def fail(self, error: RequestError) -> None:
        self.error = error
        self.wake()

    def wake(self) -> None:
        if (waiter := self._waiter) is not None and not waiter.done():
            waiter.set_result(None)

    def news(self) -> asyncio.Future[None]:
        """For its one reader to await."""
        loop = self._waiter.get_loop() if self._waiter else asyncio.get_running_loop()  # the second is a system call
        self._waiter = loop.create_future()
        return self._waiter


class Backend(Protocol):
    """One start of a replica. It tells the router how its work gets on."""

    isolates: bool  # it runs a suspect alone, and so shows whether that is to blame
    shares: bool  # keys take turns in its own queue

    def start(self, work: Work) -> None: ...

    def stop(self, work: Work) -> None: ...


@dataclass(eq=False)
class Link:
    """A backend, with what this front has given it."""

    route: Route
    backend: Backend
    heard_at: float  # its last tokens, or when it last got work while it had none
    requests: dict[int, Work] = field(default_factory=dict)  # by ticket
    by_key: Counter[str] = field(default_factory=Counter)  # how many of those each has
    tokens: int = 0  # that those hold
    turn: int = -1  # grows with each request that is sent anywhere
    usable: bool = True  # not while its connection is broken, or while it is stalled with no controller to judge it


def by_prompt(works: Sequence[Work]) -> Sequence[Work]:
    """One for each prompt, as in `usage`: what its choices take from each other does not count as cached."""
    if len(works) == 1:
        return works
    return list({work.prompt: work for work in sorted(works, key=lambda work: -work.cached)}.values())
