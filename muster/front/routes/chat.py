"""POST /v1/chat/completions."""

from functools import partial

from muster.front.generation import Delta, Served
from muster.front.http.exchange import Exchange, Json
from muster.front.replies.reader import ReplyReader
from muster.front.routes.blocks import new_id
from muster.front.routes.bodies import (
    finite,
    read_body,
)
from muster.front.routes.chat_request import Chat, ChatBody
from muster.front.routes.openai import Envelope, token_text
from muster.front.text.tokenizer import Tokenizer


class _Reply:
    """One choice, written out as OpenAI's message or as its deltas."""

    def __init__(self, reader: ReplyReader, body: ChatBody) -> None:
        self._reader = reader
        self._body = body
        self._calls = 0

    def choice(self, delta: Delta) -> Json:
        stream, finish = self._body.stream, delta.finish
        parts = self._reader.read(delta.text, final=finish is not None, cut_off=finish == "length", streamed=stream)
        message: Json = {"reasoning_content": parts.reasoning} if parts.reasoning else {}
        for call in parts.calls:
            if call.name:
                self._calls += 1
            if self._calls > 1 and not self._body.parallel_tool_calls:
                break
            entry: Json = {"function": {"arguments": call.arguments}}
            if call.name:
                entry = {"id": new_id("call"), "type": "function", "function": call._asdict()}
            message.setdefault("tool_calls", []).append({"index": self._calls - 1, **entry} if stream else entry)
        if not stream:
            message = {"role": "assistant", "content": parts.content or (None if self._calls else ""), **message}
        elif parts.content:
            message["content"] = parts.content
        return {
            "index": delta.index,
            "delta" if stream else "message": message,
            "finish_reason": "tool_calls" if finish == "stop" and self._reader.called else finish,
        }


def _logprobs(tokenizer: Tokenizer | None, delta: Delta) -> Json:
    def entry(index: int, logprob: float | None) -> Json:
        spelled = list(tokenizer.bytes_of(index)) if tokenizer else None
        return {"token": token_text(tokenizer, index), "logprob": finite(logprob), "bytes": spelled}

    content = [
        entry(token.id, token.logprob) | {"top_logprobs": [entry(*one) for one in token.alternatives]}
        for token in ([] if delta.ranks else delta.tokens)
    ]
    return {"content": content, "refusal": None}


async def chat(served: Served, exchange: Exchange) -> None:
    asked = await read_body(exchange.body, partial(Chat, served), with_ids=False)
    body = asked.body
    async with asked.start(len(exchange.body)) as (generation, readers):
        replies = [_Reply(reader, body) for reader in readers]

        def choice_of(delta: Delta) -> Json:
            return replies[delta.index].choice(delta)

        logprobs_of = partial(_logprobs, served.generator.text.tokenizer) if body.logprobs else None
        envelope = Envelope(served, generation, body, "chatcmpl")
        if body.stream:
            role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            opening = [{"index": index, **role} for index in range(body.n)]
            await exchange.stream(envelope.chunks("chat.completion.chunk", choice_of, logprobs_of, opening))
        else:
            await exchange.answer(await envelope.whole("chat.completion", choice_of, logprobs_of))
