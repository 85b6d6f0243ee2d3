"""POST /v1/messages and /v1/messages/count_tokens, Anthropic's routes."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

import msgspec

from muster.front.generation import Served
from muster.front.http.exchange import Exchange, Json
from muster.front.routes.anthropic_request import read_chat
from muster.front.routes.blocks import Block, Blocks, Change, new_id
from muster.front.routes.bodies import read_body

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


async def create_message(served: Served, exchange: Exchange) -> None:
    asked = await read_body(exchange.body, partial(read_chat, served), with_ids=False)
    async with asked.start(len(exchange.body)) as (generation, (reader,)):
        blocks = Blocks(generation, reader, asked.body)
        head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": served.names[0]}
        if asked.body.stream:
            await exchange.stream(_events(head, blocks), named=True)
        else:
            await blocks.finish()
            content = [_content(block, block.written.getvalue()) for block in blocks.all]
            await exchange.answer({**head, "content": content, **_ending(blocks), "usage": _usage(blocks)})


async def count_tokens(served: Served, exchange: Exchange) -> None:
    asked = await read_body(exchange.body, partial(read_chat, served), with_ids=False)
    await exchange.answer({"input_tokens": len(await asked.ids())})


async def _events(head: Json, blocks: Blocks) -> AsyncGenerator[Json]:
    """The first goes out with the first tokens, when it is known how much of the prompt was cached."""
    begun = False
    async with aclosing(blocks.changes()) as deltas:
        async for changes in deltas:
            if not begun:
                begun = True
                empty: dict[str, object] = {"content": [], "stop_reason": None, "stop_sequence": None}
                yield {"type": "message_start", "message": {**head, **empty, "usage": _usage(blocks)}}
            for change in changes:
                yield _event(change)
    yield {"type": "message_delta", "delta": _ending(blocks), "usage": _usage(blocks)}
    yield {"type": "message_stop"}


def _event(change: Change) -> Json:
    what, block, text = change
    if what == "opened":
        return {"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}
    if what == "closed":
        return {"type": "content_block_stop", "index": block.index}
    kind, key = _DELTAS[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


def _content(block: Block, text: str) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": msgspec.Raw(text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _ending(blocks: Blocks) -> Json:
    assert blocks.last
    if isinstance(blocks.last.matched, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": blocks.last.matched}
    reason = "max_tokens" if blocks.last.finish == "length" else "tool_use" if blocks.reader.called else "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(blocks: Blocks) -> Json:
    generation = blocks.generation
    return {
        "input_tokens": generation.prompt_tokens - generation.cached_tokens,
        "cache_read_input_tokens": generation.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": generation.completion_tokens,
    }
