"""A server without a model that takes vLLM's command line and streams chat as it does, the first token at once."""

import argparse
import asyncio
import time

import msgspec
import uvloop
from aiohttp import web

from benchmarks.front.scripted_lead import STEP_S

_HEAD = {"id": "chatcmpl-" + "0" * 32, "object": "chat.completion.chunk", "created": 0, "model": "scripted"}


def _event(delta: dict[str, str], choice: dict[str, object], **more: object) -> bytes:
    choices = [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None} | choice]
    return b"data: %b\n\n" % msgspec.json.encode(_HEAD | {"choices": choices} | more)


async def _chat(request: web.Request) -> web.StreamResponse:
    body = await request.json()
    ids = [7] if body.get("return_token_ids") else None
    token = _event({"content": " word"}, {"token_ids": ids})
    await (reply := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
    await reply.write(_event({"role": "assistant", "content": ""}, {}, prompt_token_ids=ids) + token)
    for _ in range(body["max_tokens"] - 1):
        await asyncio.sleep(STEP_S - time.monotonic() % STEP_S + 0.001)  # together, and never twice in a step
        await reply.write(token)
    await reply.write_eof(b"data: [DONE]\n\n")
    return reply


async def _health(_: web.Request) -> web.Response:
    return web.Response()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    flags, app = parser.parse_known_args()[0], web.Application()
    app.add_routes([web.post("/v1/chat/completions", _chat), web.get("/health", _health)])
    web.run_app(app, host=flags.host, port=flags.port, handler_cancellation=True, loop=uvloop.new_event_loop())
