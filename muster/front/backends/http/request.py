"""A relayed request, as the router queues it and moves it from replica to replica."""

import asyncio
import contextlib
from array import array
from collections.abc import AsyncIterator, Callable

import msgspec

from muster.front.router.link import Link
from muster.front.router.request import Request
from muster.protocol.requests import Sampling, Token

_TOKEN_BYTES = 4  # about, in English
_MOST_BYTES = 1 << 20


class _Prompts(msgspec.Struct):
    """In the order in which a model reads them."""

    instructions: msgspec.Raw = msgspec.Raw()
    system: msgspec.Raw = msgspec.Raw()
    tools: msgspec.Raw = msgspec.Raw()
    messages: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()
    text: msgspec.Raw = msgspec.Raw()
    input_ids: msgspec.Raw = msgspec.Raw()


_read_prompts = msgspec.json.Decoder(_Prompts).decode


def stand_in_prompt(body: bytes) -> list[int]:
    """A front has no tokenizer for another engine. These numbers have about a prompt's length, and its prefixes."""
    try:
        text = b"".join(msgspec.structs.astuple(_read_prompts(body)))[:_MOST_BYTES]
    except (ValueError, RecursionError):
        return []
    return array("I", text[: len(text) - len(text) % _TOKEN_BYTES]).tolist()


class RelayedRequest(Request):
    """Its tokens are only counted."""

    def __init__(self, model: int, body: bytes, now: float, on_close: Callable[[Request, bool], None]) -> None:
        super().__init__(model, stand_in_prompt(body), Sampling(max_tokens=1), now, on_close)
        self.prompt_tokens = None
        self._stay: asyncio.Timeout | None = None

    @contextlib.asynccontextmanager
    async def on_a_replica(self) -> AsyncIterator[Link]:
        """Waits for its turn, or raises RequestError. The block gets a TimeoutError if it is taken off the replica."""
        while self.link is None:
            if self.error is not None:
                raise self.error
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        try:
            async with asyncio.timeout(None) as self._stay:
                yield self.link
        finally:
            self._stay = None

    def moved(self) -> None:
        """On to a replica, or off it."""
        if self._stay is not None:
            self._stay.reschedule(0)
            self._stay = None
        self._wake()

    def deliver(self, token: Token) -> None:
        self.generated.append(token.id)
