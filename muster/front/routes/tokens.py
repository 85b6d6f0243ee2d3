"""POST /tokenize and /detokenize, in the shape that vLLM and SGLang share."""

from functools import partial
from typing import Any

import msgspec

from muster.errors import RequestError
from muster.front.generation import Served
from muster.front.http.exchange import Exchange, Json
from muster.front.http.turns import aside
from muster.front.params import check_ids
from muster.front.routes.bodies import read_body, read_fields
from muster.front.routes.chat_request import Chat
from muster.front.routes.openai import check_model, token_text

MAX_TOKENS = 1 << 20


class TokenizeBody(msgspec.Struct, kw_only=True):
    prompt: str
    model: str = ""
    add_special_tokens: bool = True


class DetokenizeBody(msgspec.Struct, kw_only=True):
    tokens: list[Any]
    model: str = ""
    skip_special_tokens: bool = False


async def tokenize(served: Served, exchange: Exchange) -> None:
    names, generator = served

    def read(given: Json) -> tuple[bool, Chat | TokenizeBody]:
        spelled = bool(given.pop("return_token_strs", False))
        return spelled, Chat(served, given) if "messages" in given else read_fields(given, TokenizeBody, {})

    with_strings, asked = await read_body(exchange.body, read, with_ids=False)
    if isinstance(asked, Chat):
        ids = await asked.ids()
    else:
        check_model(asked.model, names)
        ids = await aside(partial(generator.count_out, asked.prompt, asked.add_special_tokens), unless=False)

    def answer() -> Json:
        strings = [token_text(generator.text.tokenizer, index) for index in ids] if with_strings else None
        return {"tokens": ids, "count": len(ids), "token_strs": strings}

    await exchange.answer(await aside(answer, unless=False) | {"max_model_len": generator.engine.max_request_tokens})


async def detokenize(served: Served, exchange: Exchange) -> None:
    body = await read_body(exchange.body, lambda given: read_fields(given, DetokenizeBody, {}))
    check_model(body.model, served.names)
    tokenizer = served.generator.tokenizer
    if len(body.tokens) > MAX_TOKENS:
        raise RequestError(f"tokens may hold {MAX_TOKENS} ids, not {len(body.tokens)}", param="tokens")

    def decode() -> str:
        check_ids(body.tokens, served.generator.vocab, "tokens")
        hidden = tokenizer.special_ids() if body.skip_special_tokens else ()
        return tokenizer.decode(index for index in body.tokens if index not in hidden)

    text = await aside(decode, unless=False)
    await exchange.answer({"prompt": text, "text": text})
