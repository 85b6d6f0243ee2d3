"""The route behind `Deployment.generate` and `stream`. It is internal, and takes the deployment's own token alone."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec

from muster.errors import RequestError
from muster.front.generation import Delta, Generation, Served
from muster.front.http.encoding import GrowingList
from muster.front.http.exchange import Exchange, Json
from muster.front.params import Call


async def call(served: Served, exchange: Exchange) -> None:
    try:
        body = msgspec.json.decode(exchange.body, type=Call)
    except msgspec.DecodeError as error:
        raise RequestError(f"invalid request: {error}") from None
    with await served.generator.start(body.prompts, body.params) as generation:
        if body.stream:
            await exchange.stream(_pieces(generation))
        else:
            ids = [GrowingList() for _ in generation.prompt_of]
            ends = await generation.collect(lambda delta: ids[delta.index].extend(delta.token_ids))
            await exchange.answer(_piece(delta) | {"token_ids": ids[delta.index]} for delta in ends)


async def _pieces(generation: Generation) -> AsyncGenerator[Json]:
    async with aclosing(aiter(generation)) as deltas:
        async for delta in deltas:
            yield _piece(delta)


def _piece(delta: Delta) -> Json:
    return {"text": delta.text, "token_ids": delta.token_ids, "finish_reason": delta.finish}
