"""POST /generate, in SGLang's native shape."""

import base64
import io
import time
import uuid
from array import array
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

import msgspec

from muster.errors import RequestError
from muster.front.engine import TokenStream
from muster.front.generation import Delta, Generation, Generator, Served
from muster.front.http.encoding import GrowingList
from muster.front.http.exchange import Exchange, Json
from muster.front.params import Params
from muster.front.routes.bodies import (
    ANY_VALUE,
    NEUTRAL_SAMPLING,
    Neutral,
    Salt,
    SamplingFields,
    finite,
    read_body,
    read_fields,
    read_prompts,
)
from muster.protocol.requests import Distribution

# SGLang's router, through which slime sends its requests, writes most of these into each one.
_NEUTRAL: Neutral = {
    **dict.fromkeys(("return_hidden_states", "return_routed_experts", "return_bytes", "return_entropy"), (False,)),
    **dict.fromkeys(("background", "no_logs", "return_indexer_topk", "return_prompt_token_ids"), (False,)),
    **dict.fromkeys(("model", "log_metrics", "routed_experts_start_len"), ANY_VALUE),
}


class _CustomParams(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    return_top_p_token_ids: bool = False  # slime adds this to SGLang


class SamplingParams(SamplingFields, kw_only=True):
    max_new_tokens: int = 128
    sampling_seed: int | None = None
    no_stop_trim: bool = False
    custom_params: _CustomParams = _CustomParams()

    @property
    def distribution(self) -> Distribution:
        is_cut = self.top_p < 1 or self.top_k > 0 or self.min_p > 0 or self.temperature == 0
        return "nucleus" if is_cut and self.custom_params.return_top_p_token_ids else "sampler"


class GenerateBody(msgspec.Struct, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[Any] | None = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] = {}
    stream: bool = False
    rid: Annotated[str, msgspec.Meta(max_length=4096)] | None = None  # each choice repeats it
    return_logprob: bool = False
    logprob_start_len: Annotated[int, msgspec.Meta(ge=-1, le=2**31)] = -1
    top_logprobs_num: int = 0
    return_text_in_logprobs: bool = False
    priority: int = 0
    cache_salt: Salt = ""

    @property
    def scores_prompt(self) -> bool:
        return self.return_logprob and self.logprob_start_len >= 0

    def params(self, given: dict[str, Any]) -> Params:
        """As in SGLang, a checkpoint's sampling defaults do not apply: a trainer has to know what is sampled from."""
        sampling = read_fields(given, SamplingParams, NEUTRAL_SAMPLING)
        if sampling.max_new_tokens < 0:
            raise RequestError("max_new_tokens must be at least 0", param="max_new_tokens")
        if sampling.sampling_seed is not None:
            sampling.seed = sampling.sampling_seed
        is_unlimited = given.get("max_new_tokens", 0) is None  # here a null is not the same as leaving it out
        return Params(
            **sampling.sampling_fields(),
            max_tokens=None if is_unlimited else sampling.max_new_tokens,
            include_stop_str_in_output=sampling.no_stop_trim,
            logprobs=self.top_logprobs_num if self.return_logprob else None,
            logprobs_of=sampling.distribution if self.return_logprob else "model",
            prompt_logprobs=self.top_logprobs_num if self.scores_prompt else None,
            scored_after=max(0, self.logprob_start_len),
            priority=self.priority,
            cache_salt=self.cache_salt,
        )


class _Result:
    """One choice so far. In this shape every event of a stream repeats all that came before."""

    def __init__(
        self, body: GenerateBody, generator: Generator, name: str, prompt_tokens: int, stream: TokenStream
    ) -> None:
        self._body, self._stream, stream.rid = body, stream, name
        self._nuclei, self._offsets = array("i"), array("i", [0])
        self._speller = generator.text.tokenizer if body.return_text_in_logprobs else None
        self._started = time.monotonic()
        self._text, self._ids, self._count = io.StringIO(newline=""), GrowingList(), 0
        self._meta: Json = {"id": name, "finish_reason": None, "prompt_tokens": prompt_tokens}
        self._meta["weight_version"] = generator.weight_version()  # weights never change under a request
        for side in ("input", "output") if body.return_logprob else ():
            self._meta[f"{side}_token_logprobs"] = GrowingList()
            if body.top_logprobs_num:
                self._meta[f"{side}_top_logprobs"] = GrowingList()

    def add(self, delta: Delta) -> None:
        meta = self._meta
        meta["cached_tokens"] = self._stream.cached
        self._text.write(delta.text)
        self._ids.extend(ids := delta.token_ids)
        meta["completion_tokens"] = self._count = self._count + len(ids)
        if self._body.return_logprob:
            side = "input" if delta.ranks else "output"
            meta[f"{side}_token_logprobs"].extend([self._entry(token.id, token.logprob) for token in delta.tokens])
            if self._body.top_logprobs_num:
                meta[f"{side}_top_logprobs"].extend(
                    [[self._entry(*one) for one in t.alternatives] or None for t in delta.tokens]
                )
        for token in delta.tokens:
            if token.nucleus:
                self._nuclei.frombytes(token.nucleus)
                self._offsets.append(len(self._nuclei))
        if delta.finish and self._nuclei:
            meta["top_p_token_ids"] = base64.b64encode(self._nuclei).decode()
            meta["top_p_token_offsets"] = base64.b64encode(self._offsets).decode()
        if delta.finish:
            detail = {"matched": delta.matched} if delta.finish == "stop" else {"length": self._count}
            meta["finish_reason"] = {"type": delta.finish, **detail}
            if self._stream.is_aborted and not delta.tokens:
                meta["finish_reason"] = {"type": "abort", "message": "Aborted"}
            meta["e2e_latency"] = time.monotonic() - self._started

    def so_far(self) -> Json:
        return {"text": self._text.getvalue(), "output_ids": self._ids, "meta_info": self._meta}

    def _entry(self, index: int, logprob: float | None) -> tuple[float | None, int, str | None]:
        return logprob and finite(logprob), index, self._speller.decode([index]) if self._speller else None


async def generate(served: Served, exchange: Exchange) -> None:
    generator = served.generator
    body = await read_body(exchange.body, lambda given: read_fields(given, GenerateBody, _NEUTRAL))
    if (body.text is None) == (body.input_ids is None):
        raise RequestError("give either text or input_ids", param="text")
    param, given = ("input_ids", body.input_ids) if body.text is None else ("text", body.text)
    prompts = read_prompts(given, param)
    asked = body.sampling_params
    if isinstance(asked, list) and len(asked) != len(prompts):
        message = f"there are {len(prompts)} prompts but {len(asked)} sampling_params"
        raise RequestError(message, param="sampling_params")
    params = body.params(asked) if isinstance(asked, dict) else list(map(body.params, asked))

    with await generator.start(prompts, params, param=param, kept=True) as generation:
        batch = prompts is given or len(generation.prompt_of) > 1
        name = body.rid or uuid.uuid4().hex
        results = [
            _Result(
                body,
                generator,
                f"{name}_{i}" if batch else name,
                len(generation.prompts[prompt]),
                generation.stream_of(i),
            )
            for i, prompt in enumerate(generation.prompt_of)
        ]
        if body.stream:
            await exchange.stream(_events(generation, results, batch))
        else:
            async with aclosing(generation.kept()) as deltas:
                async for delta in deltas:
                    results[delta.index].add(delta)
            await exchange.answer(map(_Result.so_far, results) if batch else results[0].so_far())


async def _events(generation: Generation, results: list[_Result], batch: bool) -> AsyncGenerator[Json]:
    async with aclosing(generation.kept()) as deltas:
        async for delta in deltas:
            (result := results[delta.index]).add(delta)
            if not delta.behind:  # or the next event would repeat this one at once
                yield result.so_far() | ({"index": delta.index} if batch else {})
