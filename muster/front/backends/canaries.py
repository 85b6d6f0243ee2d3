"""A short request to each replica that joins a serving deployment. It gets no others until all fronts have one back."""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Callable
from http import HTTPStatus

import msgspec

from muster.front.backends.http.client import Broken, Client, Message
from muster.protocol.fronts import Model, Route, RoutingTable, Start
from muster.protocol.inbox import FromLead
from muster.protocol.requests import Sampling, Submit, Tokens
from muster.protocol.sockets import Driven
from muster.protocol.wire import Connection

_TOKENS = 2  # one from prefill, and one from decode
_AGAIN_S = 1


class Canaries:
    def __init__(self, name: str, client: Client, on_answer: Callable[[], None]) -> None:
        self._name, self._client, self._on_answer = name, client, on_answer
        self._asked: dict[Start, Callable[[], object]] = {}  # each with what ends the asking
        self.answered: set[Start] = set()

    def follow(self, table: RoutingTable) -> None:
        routes = {route.start: route for route in table.canaries}
        self.answered &= routes.keys()
        for start in self._asked.keys() - routes.keys():
            self._asked.pop(start)()
        for start in routes.keys() - self._asked.keys():
            if (route := routes[start]).backend == "http":
                model = next(model for model in table.models if model.number == route.model)
                self._asked[start] = asyncio.create_task(self._ask_engine(route, model)).cancel
            else:
                self._asked[start] = self._ask_lead(route).close

    def _ask_lead(self, route: Route) -> Driven[Connection[FromLead]]:
        connection = Connection[FromLead](route.inbox, f"{self._name}/canary".encode(), FromLead)
        lead = Driven(connection, functools.partial(self._hear, route.start))
        sampling = Sampling(max_tokens=max(1, min(_TOKENS, route.max_request_tokens - 1)))
        lead.send(Submit(secrets.randbits(62), [0], sampling))
        return lead

    def _hear(self, start: Start, message: FromLead) -> None:
        if isinstance(message, Tokens) and message.tokens[-1].finish:
            self._answer(start)

    async def _ask_engine(self, route: Route, model: Model) -> None:
        """Any answer but a server's error will do, since it may have other routes, another name or a key of its own."""
        body = {"model": next(iter(model.names), "default"), "prompt": "Hi", "max_tokens": _TOKENS}
        message = Message(
            "POST", "/v1/completions", [(b"content-type", b"application/json")], msgspec.json.encode(body)
        )
        while True:
            with contextlib.suppress(Broken):
                async with self._client.ask(route.inbox.url, message) as reply:
                    await reply.whole()
                if reply.status < HTTPStatus.INTERNAL_SERVER_ERROR or reply.status == HTTPStatus.NOT_IMPLEMENTED:
                    self._answer(route.start)
                    return
            await asyncio.sleep(_AGAIN_S)

    def _answer(self, start: Start) -> None:
        self.answered.add(start)
        self._on_answer()
