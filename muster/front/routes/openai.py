"""What OpenAI's two generating routes have in common."""

import time
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any

import msgspec

from muster.errors import RequestError
from muster.front.generation import Delta, Generation, Served
from muster.front.http.encoding import GrowingList
from muster.front.http.exchange import Json
from muster.front.params import Params
from muster.front.routes.bodies import ANY_VALUE, NEUTRAL_SAMPLING, Neutral, Salt, SamplingFields, finite
from muster.front.text.tokenizer import Tokenizer
from muster.protocol.requests import Token

LogprobsOf = Callable[[Delta], dict[str, list[Any] | None]] | None  # None if they were not asked for

ANY_MODEL = ("", "default")  # SGLang's clients say "default"
NEUTRAL_OPENAI: Neutral = {
    **NEUTRAL_SAMPLING,
    **dict.fromkeys(("user", "metadata", "safety_identifier", "service_tier"), ANY_VALUE),
    **dict.fromkeys(("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"), ANY_VALUE),
    "store": (False,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
}


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding that muster never adds


class OpenAIBody(SamplingFields, kw_only=True):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    prompt_logprobs: int | None = None
    priority: int = 0
    cache_salt: Salt = ""

    def params(self, **others: Any) -> Params:
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed; use echo with logprobs", param="prompt_logprobs")
        own = ("include_stop_str_in_output", "prompt_logprobs", "priority", "cache_salt")
        return Params(**self.sampling_fields() | {name: getattr(self, name) for name in own} | others)


def check_model(asked: str, served: tuple[str, ...]) -> None:
    if asked not in (*served, *ANY_MODEL):
        raise not_served(asked, served)


def not_served(asked: str, served: tuple[str, ...]) -> RequestError:
    message = f"the model {asked[:200]!r} is not served here; this server has {', '.join(map(repr, served))}"
    return RequestError(message, status=404, param="model", code="model_not_found")


def token_text(tokenizer: Tokenizer | None, index: int) -> str:
    """A token that is no text by itself gets a name that keeps it apart from the others."""
    spelled = tokenizer.bytes_of(index) if tokenizer else b""
    try:
        return spelled.decode() or f"token_id:{index}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


class Envelope:
    """Puts the choices of one generation into a response or into chunks."""

    def __init__(self, served: Served, generation: Generation, body: OpenAIBody, id_prefix: str) -> None:
        self._generation, self._tokenizer = generation, served.generator.text.tokenizer
        self._prompt_alternatives = body.prompt_logprobs
        self._options = body.stream_options
        self._with_ids = body.return_token_ids or self._tokenizer is None
        self._head = {"id": f"{id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": served.names[0]}
        self._prompt_due = set(range(len(generation.prompt_of)) if body.return_token_ids else ())

    async def whole(self, kind: str, choice_of: Callable[[Delta], Json], logprobs_of: LogprobsOf) -> Json:
        """For `Exchange.answer`, which has each choice made when it is due."""
        ids: dict[int, GrowingList] = defaultdict(GrowingList)
        logprobs: dict[int, Json] = defaultdict(dict)

        scores: dict[int, GrowingList] = defaultdict(GrowingList)

        def record(delta: Delta) -> None:
            if delta.ranks and self._prompt_alternatives is not None:
                scores[delta.index].extend(list(map(self._ranked, delta.tokens, delta.ranks)))
            if self._with_ids:
                ids[delta.index].extend(delta.token_ids)
            for key, items in logprobs_of(delta).items() if logprobs_of else ():
                if key not in (gathered := logprobs[delta.index]):
                    gathered[key] = None if items is None else GrowingList()
                if items:
                    gathered[key].extend(items)

        choices = (
            self._complete(choice_of(delta), delta.index, logprobs.pop(delta.index, None), ids.pop(delta.index, []))
            | ({"prompt_logprobs": scores[delta.index]} if scores and kind == "text_completion" else {})
            for delta in await self._generation.collect(record)
        )
        answer = {**self._head, "object": kind, "choices": choices, "usage": self._usage()}
        return answer | ({"prompt_logprobs": scores[0]} if scores and kind != "text_completion" else {})

    async def chunks(
        self, kind: str, choice_of: Callable[[Delta], Json], logprobs_of: LogprobsOf, opening: Iterable[Json] = ()
    ) -> AsyncGenerator[Json]:
        """`opening` goes out with the first tokens, not before: clients time the first chunk as the first token."""
        async with aclosing(aiter(self._generation)) as deltas:
            async for delta in deltas:
                for choice in opening:
                    yield self._chunk(kind, choice)
                opening = ()
                logprobs, ids = logprobs_of and logprobs_of(delta), self._with_ids and delta.token_ids
                yield self._chunk(kind, self._complete(choice_of(delta), delta.index, logprobs, ids))
        if self._options.include_usage:
            yield {**self._head, "object": kind, "choices": [], "usage": self._usage()}

    def _chunk(self, kind: str, choice: Json) -> Json:
        chunk = {**self._head, "object": kind, "choices": [choice]}
        if self._options.include_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
        return chunk

    def _complete(self, choice: Json, index: int, logprobs: object, ids: object) -> Json:
        choice["logprobs"] = logprobs
        if self._with_ids:
            choice["token_ids"] = ids
        if index in self._prompt_due:
            self._prompt_due.remove(index)
            choice["prompt_token_ids"] = self._generation.prompts[self._generation.prompt_of[index]]
        return choice

    def _ranked(self, token: Token, rank: int) -> dict[int, Json] | None:
        """An entry of vLLM's `prompt_logprobs`."""
        if token.logprob is None:
            return None
        best = enumerate(token.alternatives[: self._prompt_alternatives], 1)
        return {
            index: {"logprob": finite(logprob), "rank": place, "decoded_token": token_text(self._tokenizer, index)}
            for place, (index, logprob) in ((rank, (token.id, token.logprob)), *best)
        }

    def _usage(self) -> Json:
        prompt, completion = self._generation.prompt_tokens, self._generation.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._generation.cached_tokens},
        }
