"""Reading the log-probabilities of a prompt, which arrive packed with its first token."""

import math
from collections.abc import Iterator
from struct import iter_unpack

from muster.errors import RequestError
from muster.protocol.requests import NOT_FINITE, Token


def not_finite() -> RequestError:
    return RequestError(NOT_FINITE, status=500, code="logits_not_finite")


def scored_tokens(ids: list[int], scores: bytes) -> Iterator[tuple[Token, int]]:
    """Each of `ids` with its rank. The first has neither that nor a log-probability."""
    alternatives = len(scores) // (8 * (len(ids) - 1)) - 1 if scores else 0
    rows = iter_unpack(f"{2 + 2 * alternatives}f", scores)
    for index in ids[:1]:
        yield Token(0, index), 0
    for index, (logprob, rank, *best) in zip(ids[1:], rows, strict=True):
        if math.isnan(logprob):
            raise not_finite()
        yield Token(0, index, None, logprob, tuple(zip(map(int, best), best[alternatives:], strict=False))), int(rank)
