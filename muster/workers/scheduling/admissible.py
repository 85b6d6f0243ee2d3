"""Why a request cannot run on a replica."""

import math

from muster.protocol.requests import Sampling, Submit, stray_place


def objection(submit: Submit, *, context: int, kv_tokens: int, vocab: int) -> str | None:
    sampling = submit.sampling
    if not submit.prompt:
        return "the prompt is empty"
    if sampling.max_tokens <= len(submit.generated):
        return f"max_tokens is {sampling.max_tokens}, which leaves nothing to generate"
    for limit, what in ((context, "the context length"), (kv_tokens, "the KV cache")):
        if len(submit.prompt) + sampling.max_tokens > limit:
            return (
                f"a prompt of {len(submit.prompt)} tokens and max_tokens of {sampling.max_tokens} "
                f"exceed {what} of {limit} tokens"
            )
    suppressed = sampling.stop_ids if sampling.min_tokens else ()
    for ids in (submit.prompt, submit.generated, suppressed, list(dict(sampling.logit_bias))):
        if (place := stray_place(ids, vocab)) is not None:
            return f"token id {ids[place]} is outside the vocabulary of {vocab}"
    return _sampling_objection(sampling)


def _sampling_objection(sampling: Sampling) -> str | None:
    """NaN fails every comparison, and so every range."""
    ranges = {
        "seed": (0, 2**63 - 1),
        "temperature": (0, 1e30),
        "top_p": (0, 1),
        "top_k": (0, math.inf),
        "presence_penalty": (-1e30, 1e30),
        "frequency_penalty": (-1e30, 1e30),
        "repetition_penalty": (1e-30, 1e30),
        "logprobs": (0, math.inf),
        "prompt_logprobs": (0, math.inf),
        "scored_from": (1, math.inf),
        "min_p": (0, 1),
        "weight": (1e-30, 1e30),
    }
    for name, (low, high) in ranges.items():
        value = getattr(sampling, name)
        if value is not None and not low <= value <= high:
            return f"{name} must be from {low} to {high}, not {value}"
    return None
