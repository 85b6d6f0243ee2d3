"""POST /v1/completions."""

from functools import cache, partial
from typing import Any

from muster.launcher.front.exchange import Exchange, Json
from muster.launcher.front.generation import Delta, Served
from muster.launcher.front.routes.bodies import Neutral, finite, read_body, read_fields, read_prompts, unsupported
from muster.launcher.front.routes.openai import NEUTRAL_OPENAI, Envelope, OpenAIBody, check_model, token_text
from muster.launcher.front.tokenizer import Tokenizer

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
    body = await read_body(exchange.body, lambda given: read_fields(given, CompletionBody, _NEUTRAL))
    check_model(body.model, names)
    tokenizer = generator.text.tokenizer
    if body.best_of not in (None, 1, body.n):
        raise unsupported("best_of", "use n and choose among the results")
    if body.echo and body.logprobs is not None:
        raise unsupported("echo", "with logprobs it asks for those of the prompt, which muster does not compute")
    if body.echo and tokenizer is None:
        raise unsupported("echo", f"this model {generator.text.why_no_tokenizer}")
    prompts = read_prompts(body.prompt, "prompt")
    params = body.params(max_tokens=body.max_tokens, logprobs=body.logprobs, add_special_tokens=body.add_special_tokens)

    with await generator.start(prompts, params, kept=not body.stream) as generation:
        unechoed = dict(enumerate(generation.prompt_of) if body.echo else ())

        @cache
        def text_of(index: int) -> str:
            prompt = prompts[index]
            return prompt if isinstance(prompt, str) or tokenizer is None else tokenizer.decode(prompt)

        def choice_of(delta: Delta) -> Json:
            text = text_of(unechoed.pop(delta.index)) if delta.index in unechoed else ""
            return {"index": delta.index, "text": text + delta.text, "finish_reason": delta.finish}

        logprobs_of = None if body.logprobs is None else partial(_logprobs, tokenizer)
        envelope = Envelope(generation, body, names[0], "cmpl", ids_only=tokenizer is None)
        if body.stream:
            await exchange.stream(envelope.chunks("text_completion", choice_of, logprobs_of))
        else:
            await exchange.answer(await envelope.whole("text_completion", choice_of, logprobs_of))


def _logprobs(tokenizer: Tokenizer | None, delta: Delta) -> Json:
    return {
        "tokens": [token_text(tokenizer, token.id) for token in delta.tokens],
        "token_logprobs": [finite(token.logprob) for token in delta.tokens],
        # OpenAI lists the chosen token too, whether or not it is among the best.
        "top_logprobs": [
            {token_text(tokenizer, i): finite(value) for i, value in (*token.alternatives, (token.id, token.logprob))}
            for token in delta.tokens
        ],
        "text_offset": delta.offsets,
    }
