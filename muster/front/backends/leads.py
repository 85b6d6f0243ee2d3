"""A front's connections to the lead ranks. They follow the table, and are looked after when there is no controller."""

import time
from collections.abc import Callable

from muster.configs.health import HealthSettings
from muster.front.backends.lead import Lead
from muster.front.router.router import Router
from muster.protocol.fronts import Route, RoutingTable, Start
from muster.protocol.inbox import FromLead, RunIsolated, ToLead
from muster.protocol.requests import Submit, Vocabulary
from muster.protocol.sockets import Driven
from muster.protocol.wire import Session

_VERDICT_S = 2  # after a connection breaks, for the controller to say whether a request may be to blame


class Leads:
    def __init__(
        self, router: Router, health: HealthSettings, name: str, vocabulary: Callable[[int], Vocabulary]
    ) -> None:
        """`vocabulary` gives that of a model, by its number."""
        self._router, self._health, self._name, self._vocabulary = router, health, name, vocabulary
        self._sessions: dict[Start, Driven[Session[FromLead]]] = {}
        self._broken_at: dict[Start, float] = {}
        self._made = 0

    def follow(self, table: RoutingTable) -> None:
        router, crashes = self._router, dict(table.crashes)
        routes = {route.start: route for route in table.routes if route.backend == "lead"}
        for start in self._sessions.keys() - routes.keys():
            self._disconnect(start, crashes.get(start))
        for start, route in routes.items():
            if start in self._sessions:
                router.renew(route)
            else:
                self._connect(route)
        router.route()

    def look(self, *, unsupervised: bool) -> None:
        """Without a controller nobody names a failed replica, so its requests are moved on suspicion."""
        router, now = self._router, time.monotonic()
        for start, link in [(start, router.links[start]) for start in self._sessions]:
            if self._sessions[start].socket.broken:
                link.usable = False
                if now - self._broken_at.setdefault(start, now) > _VERDICT_S:
                    self._disconnect(start, None)
                    self._connect(link.route)
                    router.links[start].usable = False  # until the next look finds this one whole
            elif not unsupervised or (not link.usable and link.heard_at > now - _VERDICT_S and link.requests):
                link.usable = True
            elif link.requests and now - link.heard_at > 2 * self._health.heartbeat_timeout:
                router.recall(link)
                link.usable = bool(link.requests)
        if unsupervised:
            limit_s = self._health.step_timeout
            waits = [now - request.last_progress for request in router.requests()]
            if waits and min(waits) > limit_s:
                router.fail_all(f"No replica has answered for {limit_s:g} s, and the controller cannot be reached.")
        router.route()

    def close(self) -> None:
        for start in list(self._sessions):
            self._disconnect(start, None)

    def _connect(self, route: Route) -> None:
        self._made += 1
        name, silence_s = f"{self._name}/{self._made}".encode(), 2 * self._health.heartbeat_timeout
        session = Driven(
            Session[FromLead](route.inbox, name, FromLead, silence_s=silence_s),
            lambda message: lead.hear(message),
        )
        taught = False

        def send(message: ToLead) -> None:
            nonlocal taught
            submit = message.submit if isinstance(message, RunIsolated) else message
            if not taught and isinstance(submit, Submit) and submit.sampling.grammar:
                session.send(self._vocabulary(route.model))
                taught = True
            session.send(message)

        self._sessions[route.start], lead = session, Lead(self._router, route, send)

    def _disconnect(self, start: Start, crash: str | None) -> None:
        session = self._sessions.pop(start)
        session.drain()  # its last tokens, and the word that a suspect ran alone
        session.close()
        self._broken_at.pop(start, None)
        self._router.remove(self._router.links[start], crash)
