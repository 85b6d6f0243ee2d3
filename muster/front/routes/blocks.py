"""A reply as a row of blocks, each of reasoning, text or one call, as Responses and Messages both have it."""

import io
import uuid
from bisect import bisect_left
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Literal, NamedTuple

from muster.front.generation import Delta, Generation
from muster.front.http.exchange import Json
from muster.front.replies.reader import THINK_TAGS, ReplyReader
from muster.front.routes.bodies import ANY_VALUE, Neutral
from muster.front.routes.chat_request import ChatBody

Kind = Literal["reasoning", "text", "call"]

# Fields of a chat that those two routes take as they are.
PASSED_ON: Neutral = dict.fromkeys(
    (
        *("model", "stream", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "min_tokens"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty"),
        *("priority", "cache_salt", "chat_template_kwargs"),
    ),
    ANY_VALUE,
)


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def function_tool(
    name: str, description: str | None = None, parameters: Json | None = None, strict: bool | None = None
) -> Json:
    """As a chat has it, both in `tools` and in `tool_choice`."""
    stated = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in stated.items() if value is not None}}


class Block:
    def __init__(self, index: int, kind: Kind, name: str) -> None:
        self.index, self.kind, self.name = index, kind, name
        self.id = uuid.uuid4().hex[:24]
        self.written = io.StringIO(newline="")  # of a call, its arguments


class Change(NamedTuple):
    what: Literal["opened", "added", "closed"]
    block: Block
    text: str = ""  # that was added


class Blocks:
    """Of a generation with one choice."""

    def __init__(self, generation: Generation, reader: ReplyReader, body: ChatBody) -> None:
        self.generation, self.reader, self._body = generation, reader, body
        self.all: list[Block] = []
        self.last: Delta | None = None  # once it has ended
        self._calls = 0
        self._text, self._offsets = io.StringIO(newline=""), list[int]()  # all that was generated, and of each token

    @property
    def reasoning_tokens(self) -> int:
        if not self.all or self.all[0].kind != "reasoning":
            return 0
        thoughts, tag, _ = self._text.getvalue().partition(THINK_TAGS[1])
        return bisect_left(self._offsets, len(thoughts + tag))

    async def changes(self) -> AsyncGenerator[list[Change]]:
        """Those of each delta, which may be none."""
        async with aclosing(aiter(self.generation)) as deltas:
            async for delta in deltas:
                yield list(self._take(delta))

    async def finish(self) -> None:
        async for _ in self.changes():
            pass

    def _take(self, delta: Delta) -> Iterator[Change]:
        self._text.write(delta.text)
        self._offsets += delta.offsets
        final, cut_off = delta.finish is not None, delta.finish == "length"
        parts = self.reader.read(delta.text, final=final, cut_off=cut_off, streamed=self._body.stream)
        pieces: list[tuple[Kind, str, str]] = [("call", *call) for call in parts.calls]
        new = next((place for place, call in enumerate(parts.calls) if call.name), len(pieces))
        pieces[new:new] = [("reasoning", "", parts.reasoning), ("text", "", parts.content)]  # after the open call
        for kind, name, text in pieces:
            if name:
                self._calls += 1
            if text and (kind != "call" or self._calls == 1 or self._body.parallel_tool_calls):
                yield from self._add(kind, name, text)
        if final:
            self.last = delta
            yield from self._close()

    def _add(self, kind: Kind, name: str, text: str) -> Iterator[Change]:
        if name or not self.all or self.all[-1].kind != kind:
            yield from self._close()
            self.all.append(Block(len(self.all), kind, name))
            yield Change("opened", self.all[-1])
        self.all[-1].written.write(text)
        yield Change("added", self.all[-1], text)

    def _close(self) -> Iterator[Change]:
        if self.all:
            yield Change("closed", self.all[-1])
