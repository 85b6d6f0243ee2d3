"""A short request to each replica that joins a serving deployment. It gets no others until all fronts have one back."""

import functools
import secrets
from collections.abc import Callable

from muster.launcher.front.messages import Start, Table
from muster.launcher.sockets import Driven
from muster.workers.inbox import FromLead
from muster.workers.messages import Sampling, Submit, Tokens
from muster.workers.wire import Connection

_TOKENS = 2  # one from prefill, and one from decode


class Canaries:
    def __init__(self, name: str, on_answer: Callable[[], None]) -> None:
        self._name, self._on_answer = name, on_answer
        self._asked: dict[Start, Driven[Connection[FromLead]]] = {}
        self.answered: set[Start] = set()

    def follow(self, table: Table) -> None:
        routes = {route.start: route for route in table.canaries}
        self.answered &= routes.keys()
        for start in self._asked.keys() - routes.keys():
            self._asked.pop(start).close()
        for start in routes.keys() - self._asked.keys():
            connection = Connection[FromLead](routes[start].inbox, f"{self._name}/canary".encode(), FromLead)
            self._asked[start] = Driven(connection, functools.partial(self._hear, start))
            sampling = Sampling(max_tokens=max(1, min(_TOKENS, routes[start].max_request_tokens - 1)))
            self._asked[start].send(Submit(secrets.randbits(62), [0], sampling))

    def _hear(self, start: Start, message: FromLead) -> None:
        if isinstance(message, Tokens) and message.tokens[-1].finish:
            self.answered.add(start)
            self._on_answer()
