"""A relayed request, as the router queues it and moves it from replica to replica."""

import asyncio
import contextlib
from array import array
from collections.abc import AsyncIterator

import msgspec

from muster.front.router.work import Link, Prompt, Work
from muster.protocol.keys import Key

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


def _prompt_of(body: bytes, salt: bytes) -> Prompt:
    """A front has no tokenizer for another engine, so it goes by the prompt's bytes."""
    try:
        text = b"".join(msgspec.structs.astuple(_read_prompts(body)))[:_MOST_BYTES]
    except (ValueError, RecursionError):
        text = b""
    return Prompt(array("I", text[: len(text) - len(text) % _TOKEN_BYTES]), salt=salt)


class RelayedRequest(Work):
    def __init__(self, model: int, body: bytes, now: float, key: Key) -> None:
        super().__init__(model, _prompt_of(body, key.salted(b"")), now, key)
        self._stay: asyncio.Timeout | None = None

    @property
    def has_counts(self) -> bool:
        """The engine gives its own at the end."""
        return (self.is_cut_short or self.error is not None) and bool(self.made or self.prompt_tokens)

    @contextlib.asynccontextmanager
    async def on_a_replica(self) -> AsyncIterator[Link]:
        """Waits for its turn, or raises RequestError. The block gets a TimeoutError if it is taken off the replica."""
        while self.link is None:
            if self.error is not None:
                raise self.error
            await self.news()
        try:
            async with asyncio.timeout(None) as self._stay:
                yield self.link
        finally:
            self._stay = None

    def interrupt(self) -> None:
        if self._stay is not None:
            self._stay.reschedule(0)
            self._stay = None
