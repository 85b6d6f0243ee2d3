"""What the front asks of a deployment. All of it is called on the front's event loop."""

from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from muster.protocol.requests import Sampling, Token


class TokenStream(Protocol):
    cached: int  # tokens of its prompt that were not computed, known with its first token
    rid: str | None  # of one that /abort_request ends with what it has so far
    is_aborted: bool
    wanted: int | None  # its reader sets how many of its tokens it has used, at the end

    def __aiter__(self) -> AsyncIterator[list[Token]]:
        """Yields what has arrived since the last time, until a token has `finish` set.

        A restart shows only as a pause. An empty list ends it for its length, on a replica with less room than before.
        Raises RequestError if the request fails.
        """

    def close(self, *, finished: bool = False) -> None:
        """Frees what the request holds; harmless a second time. `finished` says that a stop string has ended it."""


class Engine(Protocol):
    @property
    def max_request_tokens(self) -> int:
        """The most that a prompt and its `max_tokens` may add up to. Raises RequestError (503) before it is known."""

    def open(self, requests: Sequence[tuple[list[int], Sampling]]) -> Sequence[TokenStream]:
        """Queues all of these prompts or none. Raises RequestError: 400 if they never fit, 429 or 503 if not now."""
