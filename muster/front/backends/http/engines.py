"""A front's links to the replicas of other engines. The router sees them as it sees lead ranks."""

import asyncio
import functools
import re
import time
from collections import Counter

from muster.front.backends.http.client import Client
from muster.front.backends.http.request import RelayedRequest
from muster.front.metrics import Metrics
from muster.front.router.link import Link
from muster.front.router.router import Router
from muster.protocol.fronts import RoutingTable, Start
from muster.protocol.inbox import Returned, ToLead
from muster.protocol.requests import Abort, Submit

SHUN_S = 0.5  # after a broken connection: time for the controller to say whether the replica has failed
_COUNTS = [
    re.compile(rb'"(?:%b)_tokens": ?(\d{1,7})' % names) for names in (b"prompt|input", b"cached", b"completion|output")
]


class Engines:
    def __init__(self, router: Router, metrics: Metrics) -> None:
        self.router, self._metrics, self.client = router, metrics, Client()
        self._links: dict[Start, Link] = {}
        self.advances: Counter[int] = Counter()  # by replica: signs that its requests get on

    def follow(self, table: RoutingTable) -> None:
        routes = {route.start: route for route in table.routes if route.is_http}
        for start in self._links.keys() - routes.keys():
            link = self._links.pop(start)
            for ticket in link.requests:
                _request(link, ticket).moved()
            self.router.remove(link)
            del self.advances[start.replica]
        for start, route in routes.items():
            if start not in self._links:
                self._links[start] = self.router.add(route, functools.partial(self._hear, start))
            self._links[start].route = route

    def shun(self, request: RelayedRequest, link: Link) -> None:
        """Takes the request off a replica whose connection broke."""
        if link.usable:
            link.usable = False
            asyncio.get_running_loop().call_later(SHUN_S, self._trust, link)
        if request.link is link:
            self.router.hear(link, Returned([request.ticket]))

    def account(self, request: RelayedRequest, usage: bytes) -> None:
        """Takes the engine's counts from a whole reply, or from the last event of a stream that has them."""
        if request.link is None:
            return
        prompt, cached, completion = (sum(map(int, pattern.findall(usage))) for pattern in _COUNTS)
        if prompt:
            request.prompt_tokens, request.cached = prompt, cached
            self._metrics.count("prompt_tokens", prompt)
            self._metrics.looked_up(prompt, cached, request.model)
            if not request.generated:
                self._metrics.observe("queue", request.queued_s, request.model)
        if completion:
            more = completion - len(request.generated)  # until now, each event was taken for a token
            request.generated = [0] * completion
            request.link.tokens += more
            self._metrics.generated(max(0, more), time.monotonic())

    def _trust(self, link: Link) -> None:
        link.usable = True
        self.router.route()

    def _hear(self, start: Start, message: ToLead) -> None:
        if isinstance(message, Submit | Abort):
            _request(self._links[start], message.request).moved()


def _request(link: Link, ticket: int) -> RelayedRequest:
    return link.requests[ticket]  # type: ignore[return-value]
