"""Small routes that the clients of SGLang and vLLM ask before they begin."""

from muster.front.generation import Served
from muster.front.http.exchange import Exchange
from muster.front.params import Params


async def tokenizer_info(served: Served, exchange: Exchange) -> None:
    text = served.generator.text
    named = text.tokenizer.named_tokens if text.tokenizer else {}
    await exchange.answer(named | {"chat_template": text.template and text.template.source})


async def health_generate(served: Served, exchange: Exchange) -> None:
    """Waits its turn, as any request does."""
    with await served.generator.start([[0]], Params(max_tokens=1, temperature=0)) as generation:
        await generation.collect(lambda _: None)
    await exchange.answer({})
