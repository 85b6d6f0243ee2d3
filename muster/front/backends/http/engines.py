"""The replicas of other engines as backends. Each request's own task talks to the one that it has been given."""

import asyncio
import re
from collections import Counter

from muster.front.backends.http.client import Client
from muster.front.backends.http.request import RelayedRequest
from muster.front.router.router import Router
from muster.front.router.work import Link, Work
from muster.protocol.fronts import RoutingTable, Start

SHUN_S = 0.5  # after a broken connection: time for the controller to say whether the replica has failed
FAILED = "its replica has failed"
_COUNTS = [
    re.compile(rb'"(?:%b)_tokens": ?(\d{1,7})' % names) for names in (b"prompt|input", b"cached", b"completion|output")
]


class Engines:
    """The `Backend` of them all."""

    isolates = shares = False

    def __init__(self, router: Router) -> None:
        self.router, self.client = router, Client()
        self._links: dict[Start, Link] = {}
        self.advances: Counter[int] = Counter()  # by replica: signs that its requests get on

    def follow(self, table: RoutingTable) -> None:
        routes = {route.start: route for route in table.routes if route.backend == "http"}
        for start in self._links.keys() - routes.keys():
            link = self._links.pop(start)
            for work in link.requests.values():
                self.stop(work)
            counted = [work for work in link.requests.values() if start in work.crashes]  # they have met this failure
            self.router.take_back(link, counted)
            self.router.remove(link, FAILED)
            del self.advances[start.replica]
        for start, route in routes.items():
            if start in self._links:
                self.router.renew(route)
            else:
                self._links[start] = self.router.add(route, self)

    def start(self, work: Work) -> None:
        work.wake()

    def stop(self, work: Work) -> None:
        assert isinstance(work, RelayedRequest)
        work.interrupt()

    def shun(self, request: RelayedRequest, link: Link, crash: str | None) -> None:
        """Takes the request off a replica whose connection broke."""
        if link.usable:
            link.usable = False
            asyncio.get_running_loop().call_later(SHUN_S, self._trust, link)
        if request.link is link:
            self.router.take_back(link, [request], crash)
            self.router.route()

    def count_events(self, request: RelayedRequest, link: Link, count: int) -> None:
        """Each is taken for a token, until the engine gives its own count."""
        if request.link is link:
            now = self.router.clock()
            for _ in range(count):
                self.router.progress(link, request, now)
            self.router.metrics.generated(count, now)

    def account(self, request: RelayedRequest, usage: bytes) -> None:
        """Takes the engine's counts from a whole reply, or from the last event of a stream that has them."""
        if request.link is None:
            return
        metrics = self.router.metrics
        prompt, cached, completion = (sum(map(int, pattern.findall(usage))) for pattern in _COUNTS)
        if prompt:
            request.prompt_tokens, request.cached = prompt, cached
            metrics.count("prompt_tokens", prompt)
            metrics.looked_up(prompt, cached, request.model)
            if not request.made:
                metrics.observe("queue", request.queued_s, request.model)
        if completion:
            more, request.made = completion - request.made, completion
            request.link.tokens += more
            metrics.generated(max(0, more), self.router.clock())

    def _trust(self, link: Link) -> None:
        link.usable = True
        self.router.route()
