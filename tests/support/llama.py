"""The cheapest real deployment, and what transformers says that it must answer."""

import functools

from tests.support.checkpoints import golden, tiny_checkpoint
from tests.support.deployments import deploy

MODEL = tiny_checkpoint("llama")
PROMPT, EXPECTED = golden("llama")[0]
llama = functools.partial(deploy, MODEL, max_total_tokens=1024)

OTHER = tiny_checkpoint("qwen3")  # to update to


@functools.cache
def others_answer():
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(OTHER, dtype=torch.float32, attn_implementation="eager")
    tokens = model.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=len(EXPECTED), pad_token_id=0)
    return tuple(tokens[0, len(PROMPT) :].tolist())
