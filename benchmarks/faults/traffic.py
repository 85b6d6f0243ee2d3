"""The clients of `python -m benchmarks.faults`. They repeat a few requests, and compare each answer with the first."""

import contextlib
import http.client
import json
import operator
import random
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any
from urllib.parse import urlsplit

from muster.errors import DeploymentError
from muster.protocol.inbox import TOKENS_TO_CLEAR
from muster.protocol.sse import DONE, event_data

_PROMPTS, _NEW_TOKENS = 8, 32
_POLL_S = 0.01

Body = dict[str, Any]


@dataclass
class _Reply:
    began: float = field(default_factory=time.monotonic)
    port: int = 0  # at the client's end
    tokens: list[int] = field(default_factory=list)
    failure: str | None = None


class Traffic:
    """Half of the requests are greedy, and half are seeded."""

    def __init__(self, url: str, vocab: int, clients: int, timeout_s: float, rng: random.Random) -> None:
        self._address, self._clients, self._timeout_s = urlsplit(url).netloc, clients, timeout_s
        self._rng, self._lock = random.Random(rng.random()), threading.Lock()
        self.events = self.requests = self.interrupted = self.cut = self.tokens = self.wrong = 0
        self.losses: list[str] = []
        self._excused: dict[int, float] = {}  # by port: when the front that it was connected to was killed
        self._progress = [0] * clients  # each one's tokens; a lost request counts too, so that none is waited for
        self._bodies: list[Body] = [
            {"prompt": rng.choices(range(vocab), k=rng.randrange(8, 100)), "temperature": number % 2, "seed": number}
            for number in range(_PROMPTS)
        ]
        with ThreadPoolExecutor(_PROMPTS) as pool:
            self._expected = list(pool.map(self._stream, self._bodies))
        if failure := next((reply.failure for reply in self._expected if reply.failure), None):
            raise DeploymentError(f"a request failed before any fault was caused: {failure}")

    @contextlib.contextmanager
    def flowing(self) -> Iterator[None]:
        """On leaving, the open requests finish."""
        over = threading.Event()
        clients = [threading.Thread(target=self._repeat, args=(n, over), daemon=True) for n in range(self._clients)]
        for client in clients:
            client.start()
        try:
            yield
        finally:
            over.set()
        for client in clients:
            client.join()  # bounded by the requests' own deadline

    def let_flow(self, seconds: float) -> None:
        """And until each client has moved on, since crashes without tokens between them are blamed on a request."""
        marks, deadline = [count + TOKENS_TO_CLEAR for count in self._progress], time.monotonic() + self._timeout_s
        time.sleep(seconds)
        while any(map(operator.lt, self._progress, marks)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)

    def excuse(self, ports: Collection[int]) -> None:
        """The requests that are open on these ports are about to lose their front."""
        self._excused |= dict.fromkeys(ports, time.monotonic())

    def _repeat(self, client: int, over: threading.Event) -> None:
        def advance(tokens: int) -> None:
            self._progress[client] += tokens

        while not over.is_set():
            number, events = self._rng.randrange(_PROMPTS), self.events
            reply, expected = self._stream(self._bodies[number], advance), self._expected[number].tokens
            with self._lock:
                self.requests += 1
                if events != self.events:
                    self.interrupted += 1
                self.tokens += len(reply.tokens)
                due = expected[: len(reply.tokens)] if reply.failure else expected
                self.wrong += sum(ours != theirs for ours, theirs in zip_longest(reply.tokens, due))
                if reply.failure and reply.began < self._excused.get(reply.port, 0):
                    self.cut += 1
                elif reply.failure:
                    self.losses.append(reply.failure)
                    advance(TOKENS_TO_CLEAR)
            if reply.failure:
                over.wait(0.1)

    def _stream(self, body: Body, on_tokens: Callable[[int], None] = lambda count: None) -> _Reply:
        fixed = {"max_tokens": _NEW_TOKENS, "ignore_eos": True, "return_token_ids": True, "stream": True}
        reply = _Reply()
        try:
            with contextlib.closing(http.client.HTTPConnection(self._address, timeout=self._timeout_s)) as connection:
                connection.connect()
                reply.port = connection.sock.getsockname()[1]
                connection.request("POST", "/v1/completions", json.dumps(body | fixed))
                response = connection.getresponse()
                for event in event_data(response) if response.status == http.client.OK else [response.read()]:
                    if event == DONE:
                        return reply
                    if "error" in (chunk := json.loads(event)):
                        reply.failure = chunk["error"]["message"]
                        return reply
                    reply.tokens += (new := [each for one in chunk.get("choices", ()) for each in one["token_ids"]])
                    on_tokens(len(new))
            reply.failure = "the stream was cut"
        except (OSError, ValueError, http.client.HTTPException) as error:
            reply.failure = repr(error)
        return reply
