"""An open request. It is kept as its prompt and its tokens so far, so any replica of its model can take it up."""

import asyncio
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Self

from muster.errors import RequestError
from muster.protocol.fronts import Start, fingerprint
from muster.protocol.requests import Sampling, Token

if TYPE_CHECKING:
    from muster.front.router.link import Link

_CRASHES_TO_SUSPECT = 2


class Request:
    """The front's `TokenStream`."""

    def __init__(
        self, model: int, prompt: list[int], sampling: Sampling, now: float, on_close: Callable[["Request", bool], None]
    ) -> None:
        self.model, self.prompt, self.sampling = model, prompt, sampling
        self.generated: list[int] = []
        self.prompt_tokens: int | None = len(prompt)  # None until another engine says
        self.opened_at = self.last_progress = now
        self.first_token_at: float | None = None  # stays None if another engine's reply comes whole
        self.queued_s = 0.0  # until a replica began the work that gave its first token
        self.cached = 0  # tokens of its prompt that this replica did not compute
        self.replica = -1  # the id of the last that it was sent to
        self.error: RequestError | None = None
        self.crashes: list[Start] = []  # that it was running in, with too few tokens between them to clear it
        self.cleared_at = 0  # the count of generated tokens that clears it
        self.alone = False  # its trial has begun
        self.link: Link | None = None
        self.ticket = 0  # its id on the replica; new with each submission, so that late tokens are ignored
        self._on_close = on_close
        self._unread: list[Token] = []
        self._cut_short = self._over = False
        self._waiter: asyncio.Future[None] | None = None

    @property
    def suspect(self) -> bool:
        return len(self.crashes) >= _CRASHES_TO_SUSPECT

    @property
    def fingerprint(self) -> bytes:
        return fingerprint(self.prompt, self.sampling.images)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.generated)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Token]:
        while not self._unread:
            if self._over:
                raise StopAsyncIteration
            if self._cut_short:
                self._over = True
                return []
            if self.error:
                raise self.error
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        tokens, self._unread = self._unread, []
        self._over = tokens[-1].finish is not None
        return tokens

    def close(self, *, finished: bool = False) -> None:
        self._on_close(self, finished)

    def deliver(self, token: Token) -> None:
        self.generated.append(token.id)
        self._unread.append(token)
        self._wake()

    def cut_short(self) -> None:
        self._cut_short = True
        self._wake()

    def fail(self, error: RequestError) -> None:
        self.error = error
        self._wake()

    def _wake(self) -> None:
        if (waiter := self._waiter) is not None and not waiter.done():
            waiter.set_result(None)


def cached_tokens(requests: Iterable[Request]) -> int:
    """A prompt counts once, as in `usage`, and what its choices take from each other does not."""
    least: dict[int, int] = {}
    for request in requests:
        least[id(request.prompt)] = min(request.cached, least.get(id(request.prompt), request.cached))
    return sum(least.values())
