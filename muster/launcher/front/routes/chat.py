"""POST /v1/chat/completions."""

import uuid
from functools import partial
from typing import Any

from muster.errors import RequestError
from muster.launcher.front.conversation import Conversation, Tool, check_tools
from muster.launcher.front.exchange import Exchange, Json
from muster.launcher.front.generation import Delta, Served, too_long
from muster.launcher.front.history import Message
from muster.launcher.front.replies.reader import ReplyReader
from muster.launcher.front.routes.bodies import (
    Neutral,
    check_values,
    count_marks,
    finite,
    read_body,
    read_fields,
    unsupported,
)
from muster.launcher.front.routes.openai import NEUTRAL_OPENAI, Envelope, OpenAIBody, check_model, token_text
from muster.launcher.front.tokenizer import Tokenizer
from muster.launcher.front.turns import aside

_INLINE_BYTES = 4096  # a smaller conversation is rendered sooner than a thread would start on it
_NEUTRAL: Neutral = {
    **NEUTRAL_OPENAI,
    "echo": (False,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "functions": ([],),
    "function_call": ("none",),
    "separate_reasoning": (True,),
    "stream_reasoning": (True,),
}


class ChatBody(OpenAIBody, kw_only=True):
    messages: list[Message]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Tool] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def check(self) -> None:
        if self.tool_choice not in ("auto", "none"):
            raise unsupported("tool_choice", 'muster cannot force a call, so send "auto" or "none"')
        if not 0 <= self.top_logprobs <= 20 or (self.top_logprobs and not self.logprobs):
            raise RequestError("top_logprobs must be from 0 to 20, and needs logprobs: true", param="top_logprobs")
        if self.max_completion_tokens is not None and self.max_completion_tokens < 1:
            raise RequestError("max_completion_tokens must be at least 1", param="max_completion_tokens")
        check_tools(self.tools)
        called = (call.function.arguments for message in self.messages for call in message.tool_calls or ())
        check_values(
            sum(count_marks(text.encode()) for text in called if isinstance(text, str)), "the calls' arguments"
        )


class _Reply:
    """One choice, written out as OpenAI's message or as its deltas."""

    def __init__(self, reader: ReplyReader, body: ChatBody) -> None:
        self._reader = reader
        self._body = body
        self._calls = 0

    def choice(self, delta: Delta) -> Json:
        parts = self._reader.read(delta.text, final=delta.finish is not None, cut_off=delta.finish == "length")
        message: Json = {"reasoning_content": parts.reasoning} if parts.reasoning else {}
        for call in parts.calls:
            if self._calls and not self._body.parallel_tool_calls:
                break
            function = {"name": call.name, "arguments": call.arguments}
            entry: Json = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append({"index": self._calls, **entry} if self._body.stream else entry)
            self._calls += 1
        if not self._body.stream:
            message = {"role": "assistant", "content": parts.content or (None if self._calls else ""), **message}
        elif parts.content:
            message["content"] = parts.content
        return {
            "index": delta.index,
            "delta" if self._body.stream else "message": message,
            "finish_reason": "tool_calls" if self._calls and delta.finish == "stop" else delta.finish,
        }


def _logprobs(tokenizer: Tokenizer | None, delta: Delta) -> Json:
    def entry(index: int, logprob: float | None) -> Json:
        spelled = list(tokenizer.bytes_of(index)) if tokenizer else None
        return {"token": token_text(tokenizer, index), "logprob": finite(logprob), "bytes": spelled}

    content = [
        entry(token.id, token.logprob) | {"top_logprobs": [entry(*one) for one in token.alternatives]}
        for token in delta.tokens
    ]
    return {"content": content, "refusal": None}


async def chat(served: Served, exchange: Exchange) -> None:
    names, generator = served

    def read(given: Json) -> tuple[ChatBody, Any]:
        body = read_fields(given, ChatBody, _NEUTRAL)
        check_model(body.model, names)
        body.check()
        return body, given.get("tools")  # as sent, since the order of their keys is part of the prompt

    body, tools = await read_body(exchange.body, read, with_ids=False)
    if len(body.messages) > (limit := generator.engine.max_request_tokens):  # not worth rendering
        raise too_long(f"{len(body.messages)} messages", limit, "messages")
    conversation = Conversation(
        generator.text,
        body.messages,
        tools=tools if body.tools and body.tool_choice == "auto" else [],
        variables=body.chat_template_kwargs,
        reasoning_effort=body.reasoning_effort,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )
    small = len(exchange.body) <= _INLINE_BYTES
    prompt = await aside(conversation.render, unless=small)
    params = body.params(
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        add_special_tokens=body.add_special_tokens,
        shown_markers=conversation.markers,
    )

    with await generator.start([prompt], params, param="messages", kept=not body.stream) as generation:
        reader = await aside(partial(conversation.reader, prompt), unless=small)
        replies = [_Reply(reader.copy(), body) for _ in range(body.n)]

        def choice_of(delta: Delta) -> Json:
            return replies[delta.index].choice(delta)

        logprobs_of = partial(_logprobs, generator.text.tokenizer) if body.logprobs else None
        envelope = Envelope(generation, body, names[0], "chatcmpl", ids_only=False)
        if body.stream:
            role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            opening = [{"index": index, **role} for index in range(body.n)]
            await exchange.stream(envelope.chunks("chat.completion.chunk", choice_of, logprobs_of, opening))
        else:
            await exchange.answer(await envelope.whole("chat.completion", choice_of, logprobs_of))
