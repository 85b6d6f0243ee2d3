"""POST /v1/completions."""

from collections import defaultdict
from functools import cache
from typing import Any

from muster.front.generation import Delta, Served
from muster.front.http.exchange import Exchange, Json
from muster.front.routes.bodies import Neutral, finite, read_body, read_fields, read_prompts, unsupported
from muster.front.routes.openai import NEUTRAL_OPENAI, Envelope, OpenAIBody, check_model, token_text
from muster.front.text.tokenizer import Detokenizer, Tokenizer
from muster.protocol.requests import Token

_NEUTRAL: Neutral = {**NEUTRAL_OPENAI, "suffix": ("",)}


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: Any
    max_tokens: int = 16
    logprobs: int | None = None
    echo: bool = False
    best_of: int | None = None
    add_special_tokens: bool = True


async def complete(served: Served, exchange: Exchange) -> None:
    names, generator = served
    body = await read_body(
        exchange.body, lambda given: read_fields(given, CompletionBody, _NEUTRAL, generator.text.defaults)
    )
    check_model(body.model, names)
    tokenizer = generator.text.tokenizer
    if body.best_of not in (None, 1, body.n):
        raise unsupported("best_of", "use n and choose among the results")
    if body.echo and tokenizer is None:
        raise unsupported("echo", f"this model {generator.text.why_no_tokenizer}")
    prompts = read_prompts(body.prompt, "prompt")
    scored = [count for count in (body.prompt_logprobs, body.logprobs if body.echo else None) if count is not None]
    params = body.params(
        max_tokens=body.max_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=max(scored, default=None),
        add_special_tokens=body.add_special_tokens,
    )

    with await generator.start(prompts, params, kept=not body.stream) as generation:
        unechoed = dict(enumerate(generation.prompt_of) if body.echo else ())

        @cache
        def text_of(index: int) -> str:
            prompt = prompts[index]
            return prompt if isinstance(prompt, str) or tokenizer is None else tokenizer.decode(prompt)

        def choice_of(delta: Delta) -> Json:
            text = text_of(unechoed.pop(delta.index)) if delta.index in unechoed else ""
            return {"index": delta.index, "text": text + delta.text, "finish_reason": delta.finish}

        logprobs_of = None if body.logprobs is None else _Logprobs(tokenizer, body).of
        envelope = Envelope(served, generation, body, "cmpl")
        if body.stream:
            await exchange.stream(envelope.chunks("text_completion", choice_of, logprobs_of))
        else:
            await exchange.answer(await envelope.whole("text_completion", choice_of, logprobs_of))


class _Logprobs:
    def __init__(self, tokenizer: Tokenizer | None, body: CompletionBody) -> None:
        self._tokenizer, self._body = tokenizer, body
        self._echoes: dict[int, Detokenizer] = defaultdict(lambda: Detokenizer(tokenizer, ()))
        self._echoed: dict[int, int] = defaultdict(int)  # characters, by choice

    def of(self, delta: Delta) -> Json:
        if delta.ranks and not self._body.echo:
            return {}
        return {
            "tokens": [token_text(self._tokenizer, token.id) for token in delta.tokens],
            "token_logprobs": [token.logprob and finite(token.logprob) for token in delta.tokens],
            "top_logprobs": [None if token.logprob is None else self._best(token) for token in delta.tokens],
            "text_offset": self._offsets(delta),
        }

    def _best(self, token: Token) -> dict[str, float]:
        """OpenAI lists the chosen token too, whether or not it is among the best."""
        listed = (*token.alternatives[: self._body.logprobs], (token.id, token.logprob))
        return {token_text(self._tokenizer, index): finite(logprob) for index, logprob in listed}

    def _offsets(self, delta: Delta) -> list[int]:
        offsets = [self._echoed[delta.index] + offset for offset in delta.offsets]
        for token in delta.tokens if delta.ranks else ():
            offsets.append(self._echoed[delta.index])
            self._echoed[delta.index] += len(self._echoes[delta.index].add(token.id))
        return offsets
