"""POST /v1/responses, with nothing stored."""

import itertools
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

import msgspec

from muster.front.generation import Served
from muster.front.http.exchange import Exchange, Json
from muster.front.routes.blocks import Block, Blocks, Change, new_id
from muster.front.routes.bodies import read_body
from muster.front.routes.chat_request import Chat
from muster.front.routes.responses_request import read_chat
from muster.front.routes.responses_tools import Offered, Tool, custom_input

# What a response repeats of its request, with the value for a request that leaves it out.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning")),
    **{"tools": [], "tool_choice": "auto", "metadata": {}, "text": {"format": {"type": "text"}}},
}
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMED_AS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}

_Tools = dict[str, Offered]


async def respond(served: Served, exchange: Exchange) -> None:
    def read(given: Json) -> tuple[Chat, _Tools, Json]:
        return *read_chat(served, given), {name: given.get(name) or absent for name, absent in _REPEATED.items()}

    asked, tools, repeated = await read_body(exchange.body, read, with_ids=False)
    body = asked.body
    head = {"id": new_id("resp"), "object": "response", "created_at": int(time.time()), "model": served.names[0]}
    head |= {name: getattr(body, name) for name in ("temperature", "top_p", "parallel_tool_calls")} | repeated
    head |= {"store": False, "error": None, "incomplete_details": None}
    async with asked.start(len(exchange.body)) as (generation, (reader,)):
        blocks = Blocks(generation, reader, body)
        if body.stream:
            await exchange.stream(_events(head, blocks, tools), named=True)
        else:
            await blocks.finish()
            await exchange.answer(head | _outcome(blocks, tools))


async def _events(head: Json, blocks: Blocks, tools: _Tools) -> AsyncGenerator[Json]:
    numbers = itertools.count()

    def event(name: str, fields: Json) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(numbers), **fields}

    for name in ("created", "in_progress"):
        yield event(name, {"response": head | {"status": "in_progress", "output": [], "usage": None}})
    async with aclosing(blocks.changes()) as deltas:
        async for changes in deltas:
            for change in changes:
                for name, fields in _told(change, blocks, tools):
                    yield event(name, fields)
    outcome = _outcome(blocks, tools)
    yield event(outcome["status"], {"response": head | outcome})


def _told(change: Change, blocks: Blocks, tools: _Tools) -> Iterator[tuple[str, Json]]:
    what, block, added = change
    name, is_call = _STREAMED_AS[block.kind], block.kind == "call"
    is_custom = is_call and _called(block, tools).tool.type == "custom"  # its input is known only at its end
    place = {"item_id": _id(block), "output_index": block.index} | ({} if is_call else {"content_index": 0})
    logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
    if what == "added":
        if not is_custom:
            yield f"{name}.delta", {**place, "delta": added, **logprobs}
    elif what == "opened":
        yield "output_item.added", {"output_index": block.index, "item": _item(block, "in_progress", tools)}
        if not is_call:
            yield "content_part.added", {**place, "part": _part(block, "")}
    else:
        text, item = block.written.getvalue(), _item(block, _status(block, blocks), tools)
        if is_custom:
            yield "custom_tool_call_input.delta", {**place, "delta": item["input"]}
            yield "custom_tool_call_input.done", {**place, "input": item["input"]}
        elif is_call:
            yield f"{name}.done", {**place, "name": item["name"], "arguments": text}
        else:
            yield f"{name}.done", {**place, "text": text, **logprobs}
            yield "content_part.done", {**place, "part": _part(block, text)}
        yield "output_item.done", {"output_index": block.index, "item": item}


def _called(block: Block, tools: _Tools) -> Offered:
    """A model may call a tool that was not offered."""
    return tools.get(block.name) or Offered(Tool("function", block.name))


def _id(block: Block) -> str:
    return f"{_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block, text: str) -> Json:
    return {"type": _STREAMED_AS[block.kind], "text": text} | ({"annotations": []} if block.kind == "text" else {})


def _item(block: Block, status: str, tools: _Tools) -> Json:
    begun = status == "in_progress"
    head, text = {"id": _id(block), "status": status}, "" if begun else block.written.getvalue()
    if block.kind == "call":
        tool, namespace = _called(block, tools)
        head |= {"call_id": f"call_{block.id}", "name": tool.name} | ({"namespace": namespace} if namespace else {})
        if tool.type == "custom":
            return {**head, "type": "custom_tool_call", "input": custom_input(text)}
        return {**head, "type": "function_call", "arguments": text}
    own = {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
    return {**head, **own, "content": [] if begun else [_part(block, text)]}


def _status(block: Block, blocks: Blocks) -> str:
    if block.kind != "call":
        cut_off = blocks.last and blocks.last.finish == "length" and block is blocks.all[-1]
        return "incomplete" if cut_off else "completed"
    try:
        msgspec.json.decode(block.written.getvalue(), type=msgspec.Raw)
    except msgspec.DecodeError:
        return "incomplete"
    return "completed"


def _outcome(blocks: Blocks, tools: _Tools) -> Json:
    generation, cut_off = blocks.generation, blocks.last and blocks.last.finish == "length"
    usage = {
        "input_tokens": generation.prompt_tokens,
        "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": generation.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": blocks.reasoning_tokens},
        "total_tokens": generation.prompt_tokens + generation.completion_tokens,
    }
    return {
        "status": "incomplete" if cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
        "output": [_item(block, _status(block, blocks), tools) for block in blocks.all],
        "usage": usage,
    }
