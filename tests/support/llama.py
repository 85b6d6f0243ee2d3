"""The cheapest real deployment, and what transformers says that it must answer."""

import functools

from tests.support.checkpoints import golden, tiny_checkpoint
from tests.support.deployments import deploy
from tests.support.retrained import by_transformers

MODEL = tiny_checkpoint("llama")
PROMPT, EXPECTED = golden("llama")[0]
llama = functools.partial(deploy, MODEL, max_total_tokens=1024)

OTHER = tiny_checkpoint("qwen3")  # to update to


@functools.cache
def others_answer():
    return tuple(by_transformers(OTHER, PROMPT))
