"""A front's links to the replicas of other engines. The router sees them as it sees lead ranks."""

import asyncio
import functools
import time
from collections import Counter

from muster.launcher.front.messages import Start, Table
from muster.launcher.front.metrics import Metrics
from muster.launcher.front.relay.client import Client
from muster.launcher.front.relay.request import RelayedRequest
from muster.launcher.front.router.link import Link
from muster.launcher.front.router.router import Router
from muster.workers.inbox import Returned, ToLead
from muster.workers.messages import Abort, Submit

SHUN_S = 0.5  # after a broken connection: time for the controller to say whether the replica has failed


class Engines:
    def __init__(self, router: Router, metrics: Metrics) -> None:
        self.router, self._metrics, self.client = router, metrics, Client()
        self._links: dict[Start, Link] = {}
        self.advances: Counter[int] = Counter()  # by replica: signs that its requests get on

    def follow(self, table: Table) -> None:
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

    def count_tokens(self, request: RelayedRequest, count: int) -> None:
        """Those of an unstreamed reply, which have no times of their own."""
        if request.link is not None:
            request.generated += [0] * count
            request.link.tokens += count
            self._metrics.generated(count, time.monotonic())

    def _trust(self, link: Link) -> None:
        link.usable = True
        self.router.route()

    def _hear(self, start: Start, message: ToLead) -> None:
        if isinstance(message, Submit | Abort):
            _request(self._links[start], message.request).moved()


def _request(link: Link, ticket: int) -> RelayedRequest:
    return link.requests[ticket]  # type: ignore[return-value]
