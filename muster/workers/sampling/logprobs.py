"""The log-probabilities that requests ask for. Nothing here waits for the device before `read`."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from muster.kernels.layers.interface import GREEDY_BELOW, LOGIT_LIMIT
from muster.kernels.transfer import download, uploaded
from muster.protocol.requests import Sampling
from muster.workers.scheduling.steps import Logprobs

_SORTED_ROWS = 32  # at once, since finding a nucleus takes ten times the memory of its logits


def score(logits: Tensor, tokens: Tensor, alternatives: int) -> Tensor:
    """Rows of `Token.scores` for tokens of a prompt, on their way to the host."""
    chosen, ids, values = _logprobs(logits, tokens, alternatives)
    ranks = 1 + (logits > logits.gather(1, tokens[:, None])).sum(1)
    return download(torch.column_stack([chosen, ranks.float(), ids.float(), values]))


class StepLogprobs:
    """Those of a step's runs, on their way to the host."""

    def __init__(self, logits: Tensor, adjusted: Tensor | None, tokens: Tensor, wanted: Sequence[Sampling]) -> None:
        """`logits` is [rows, width, vocab]. `adjusted` is the same after biases, grammars and penalties, if any."""
        self._wanted, self._width = wanted, logits.shape[1]
        self._nuclei: Tensor | None = None
        if any(one.logprobs_of != "model" for one in wanted):
            table = uploaded(np.array(list(map(_shaping, wanted)), np.float32), logits.device)
            is_adjusted, temperature, *limits = table[:, :, None, None].unbind(1)
            if adjusted is not None:
                logits = adjusted.where(is_adjusted > 0, logits)
            logits = logits / temperature
            if places := [place for place, one in enumerate(wanted) if one.logprobs_of == "nucleus"]:
                inside = torch.ones(logits.shape, dtype=torch.bool, device=logits.device)
                for some in uploaded(np.array(places, np.int64), logits.device).split(_SORTED_ROWS):
                    inside[some] = _nucleus(logits[some], *(limit[some] for limit in limits))
                # The kernel adds up in another order, and may have drawn a token that is just outside.
                inside.scatter_(2, tokens[..., None].long(), True)
                logits, self._nuclei = logits.where(inside, -torch.inf), download(_packed(inside))
        most = max(one.logprobs or 0 for one in wanted)
        self._scores = list(map(download, _logprobs(logits.flatten(0, 1), tokens.flatten(), most)))

    def read(self, place: int, length: int) -> list[Logprobs]:
        """For a run of `length` tokens."""
        if (count := self._wanted[place].logprobs) is None:
            return []
        own = (scores[place * self._width :][:length].tolist() for scores in self._scores)
        return [
            Logprobs(chosen, tuple(zip(ids[:count], values[:count], strict=True)), self._nucleus_ids(place, column))
            for column, (chosen, ids, values) in enumerate(zip(*own, strict=True))
        ]

    def _nucleus_ids(self, place: int, column: int) -> bytes:
        if self._nuclei is None or self._wanted[place].logprobs_of != "nucleus":
            return b""
        inside = np.unpackbits(self._nuclei[place, column].numpy(), bitorder="little").view(bool)
        return np.flatnonzero(inside).astype(np.int32).tobytes()


def _logprobs(logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor, Tensor]:
    """Those of `tokens`, then the ids of the best `alternatives`, then theirs."""
    logprobs = logits.log_softmax(1).clamp_(min=-LOGIT_LIMIT)  # JSON has no infinity
    best = logprobs.topk(min(alternatives, logits.shape[1]))
    return logprobs.gather(1, tokens[:, None].long())[:, 0], best.indices, best.values


def _shaping(wanted: Sampling) -> tuple[bool, float, float, float, float]:
    """Whether its adjusted logits count; the temperature that divides them; then its top-k, top-p and min-p."""
    is_adjusted, is_greedy = wanted.logprobs_of != "model", wanted.temperature < GREEDY_BELOW
    temperature = wanted.temperature if is_adjusted and not is_greedy else 1.0
    top_k = 1 if is_greedy else wanted.top_k or math.inf
    return is_adjusted, temperature, top_k, wanted.top_p if wanted.top_p < 1 else math.inf, wanted.min_p


def _nucleus(logits: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Whether the sampler may draw each token. Tokens that tie are in or out together."""
    best = logits.sort(2, descending=True).values
    likely = best >= best[..., :1] + min_p.log()
    mass = best.where(likely, -torch.inf).softmax(2)
    allowed = likely & (mass.cumsum(2) - mass < top_p) & (torch.arange(best.shape[2], device=best.device) < top_k)
    return logits >= best.gather(2, (allowed.sum(2, keepdim=True) - 1).clamp_(min=0))


def _packed(flags: Tensor) -> Tensor:
    """Eight to a byte, the first in the lowest bit."""
    octets = functional.pad(flags.view(torch.uint8), (0, -flags.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (octets << torch.arange(8, dtype=torch.uint8, device=flags.device)).sum(-1, dtype=torch.uint8)
