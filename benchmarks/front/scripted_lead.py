"""A lead rank without a model, which answers each request with the same few tokens over and over."""

import time
from collections.abc import Sequence

from muster.protocol.inbox import Inbox
from muster.protocol.requests import Abort, Sampling, Submit, Token, Tokens
from muster.system.network import LOOPBACK

STEP_S = 0.02
_SILENCE_S = 60


class ScriptedLead:
    """Each step gives a request one token, or `top_k` of them so that a large answer does not take minutes."""

    def __init__(self, script: Sequence[int]) -> None:
        self.inbox = Inbox(LOOPBACK, _SILENCE_S)
        self._script, self._due = script, 0.0
        self._alternatives = tuple((index, -1 - rank / 7) for rank, index in enumerate(dict.fromkeys(script)))
        self._running: dict[int, tuple[Sampling, int]] = {}  # each with its count of tokens

    def step_if_due(self) -> float:
        """Returns the seconds until the next step."""
        if (now := time.monotonic()) >= self._due:
            self._due = now + STEP_S
            for order in self.inbox.receive():
                if isinstance(order, Submit):
                    self._running[order.request] = order.sampling, len(order.generated)
                elif isinstance(order, Abort):
                    self._running.pop(order.request, None)
            self.inbox.send(Tokens([token for request in list(self._running) for token in self._advance(request)]))
        return max(0, self._due - time.monotonic())

    def _advance(self, request: int) -> list[Token]:
        sampling, done = self._running.pop(request)
        end = min(sampling.max_tokens, done + max(1, sampling.top_k))
        if end < sampling.max_tokens:
            self._running[request] = sampling, end
        return [
            Token(
                request,
                self._script[count % len(self._script)],
                "length" if count + 1 == sampling.max_tokens else None,
                None if sampling.logprobs is None else -1 / 3,
                self._alternatives[: sampling.logprobs or 0],
            )
            for count in range(done, end)
        ]
