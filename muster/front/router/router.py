"""The queue, and the requests on each replica. All runs on one event loop."""

import itertools
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter

import msgspec

from muster.errors import RequestError
from muster.front.metrics import Metrics
from muster.front.router.link import Link
from muster.front.router.policy import PrefixPolicy, least_loaded
from muster.front.router.request import Request
from muster.protocol.fronts import NO_MODEL, Load, PoisonPrompt, Route, Start
from muster.protocol.inbox import TOKENS_TO_CLEAR, Alone, FromLead, Returned, RunIsolated, ToLead
from muster.protocol.requests import Abort, Admitted, Refused, Sampling, Submit, Token, Tokens

_TOKENS_A_TURN = 1 << 20  # of prompts sent before other work gets a turn
_PRIORITY = attrgetter("sampling.priority")
_CRASHED = "request_crashed_replica"
_BANNED = "This prompt has crashed a replica when it ran alone, and is refused."


class Router:
    """`later` calls a function on the loop's next turn."""

    def __init__(
        self, metrics: Metrics, clock: Callable[[], float], later: Callable[[Callable[[], None]], object]
    ) -> None:
        self._metrics, self._clock, self._later = metrics, clock, later
        self.links: dict[Start, Link] = {}
        self.by_prefix, self.prefixes = True, PrefixPolicy(self.links)
        self.capacity = self.max_queued = 0
        self.others = Load()
        self.refusal: str | None = None
        self._quarantine: frozenset[bytes] = frozenset()
        self.convictions: list[PoisonPrompt] = []
        self.held = 0  # requests that wait for a model before they are opened
        self._ended = False
        self.on_change: Callable[[], None] = lambda: None
        self.on_admit: Callable[[Sequence[Request]], None] = lambda requests: None
        self._queues: dict[int, dict[Request, None]] = defaultdict(dict)  # by model; ordered sets
        self._limits: dict[int, int] = {}
        self._tickets = itertools.count(secrets.randbits(62))

    def max_request_tokens(self, model: int) -> int | None:
        """That of its tightest replica, or of the last that served."""
        return self._limits.get(model)

    def load(self) -> Load:
        open_requests = Counter({NO_MODEL: self.held} | {model: len(queue) for model, queue in self._queues.items()})
        for link in self.links.values():
            open_requests[link.route.model] += len(link.requests)
        busy = {start.replica: link for start, link in self.links.items() if link.requests}
        return Load(
            dict(+open_requests),
            {replica: len(link.requests) for replica, link in busy.items()},
            {replica: link.tokens for replica, link in busy.items()},
        )

    def check_room(self, count: int, *, waiting: bool = False) -> None:
        """Counts the requests of all fronts. One that is `waiting` has been let in, and minds only the end."""
        if self.refusal and (self._ended or not waiting):
            raise RequestError(self.refusal, status=503, code="unavailable")
        if waiting:
            return
        if count > (most := self.max_queued + self.capacity):
            raise RequestError(f"This asks for {count} choices, and at most {most} may run or wait at once.")
        room = self.max_queued + sum(link.route.width for link in self.links.values())
        if sum(self.load().open.values()) + sum(self.others.open.values()) + count > room:
            message = f"The queue is full: at most {self.max_queued} requests may wait. Try again shortly."
            raise RequestError(message, status=429, code="queue_full")

    def open(self, model: int, requests: Sequence[tuple[list[int], Sampling]]) -> Sequence[Request]:
        opened = [Request(model, prompt, sampling, self._clock(), self.close) for prompt, sampling in requests]
        self.admit(opened)
        return opened

    def admit(self, requests: Sequence[Request]) -> None:
        """Queues all of them, or raises RequestError and queues none."""
        self.check_room(len(requests))
        if self._banned(requests):
            raise RequestError(_BANNED, code=_CRASHED)
        self._metrics.count("prompt_tokens", sum(request.prompt_tokens or 0 for request in requests))
        for request in requests:
            self._queues[request.model][request] = None
        for model in {request.model for request in requests}:
            self._order(model, len(requests))
        self.on_admit(requests)
        self.route()

    def close(self, request: Request, finished: bool) -> None:
        """A request's `on_close`."""
        if self._withdraw(request):
            if finished:
                request.cut_short()
                self._finish(request)
            else:
                request.fail(RequestError("The request was cancelled.", status=499, code="cancelled"))
                self._metrics.count("cancelled")
            self._later(self.route)  # so that the choices of one call, closed in turn, do not start each other

    def add(self, route: Route, send: Callable[[ToLead], None]) -> Link:
        link = self.links[route.start] = Link(route, send, self._clock())
        self._set_limit(route.model)
        return link

    def remove(self, link: Link, crash: str | None = None) -> None:
        """Its requests go back to the head of the queue. `crash` describes a fault that one of them may have caused."""
        del self.links[link.route.start]
        self._set_limit(link.route.model)
        returning = []
        for request in link.requests.values():
            request.link = None
            if crash is not None:
                request.crashes.append(link.route.start)
                request.cleared_at = len(request.generated) + TOKENS_TO_CLEAR
            if crash is not None and request.alone:
                self.convictions.append(PoisonPrompt(request.fingerprint, request.crashes))
                message = f"This request crashed its replica {len(request.crashes)} times in a row, last when alone"
                self._fail(request, RequestError(f"{message}: {crash}", status=500, code=_CRASHED))
            else:
                returning.append(request)
        link.requests.clear()
        self._requeue(returning)
        if crash is not None:
            self._refuse_banned()

    def quarantine(self, fingerprints: Iterable[bytes]) -> None:
        """Takes the convictions of all fronts."""
        before, self._quarantine = self._quarantine, frozenset(fingerprints)
        self.convictions = [each for each in self.convictions if each.fingerprint not in self._quarantine]
        if self._quarantine - before:
            self._refuse_banned()

    def recall(self, link: Link) -> None:
        """Moves its requests, if another replica can take them."""
        if any(each is not link for each in self._open_links(link.route.model)):
            requests = list(link.requests.values())
            for request in requests:
                self._withdraw(request)
            self._requeue(requests)

    def hear(self, link: Link, message: FromLead) -> None:
        match message:
            case Tokens():
                if not self._take(link, message.tokens):
                    return
            case Admitted():
                if (request := link.requests.get(message.request)) and not request.generated:
                    request.queued_s, request.cached = self._clock() - request.opened_at, message.cached
                return
            case Alone() if request := link.requests.get(message.request):
                request.alone = True
            case Returned():
                requests = [link.requests[ticket] for ticket in message.requests if ticket in link.requests]
                for request in requests:
                    self._leave(request)
                self._requeue(requests)
            case Refused() if request := link.requests.get(message.request):
                self._leave(request)
                self._fail(request, RequestError(message.reason))
        self.route()

    def end(self, reason: str) -> None:
        self.refusal, self._ended = reason, True
        self.fail_all(reason)

    def fail(self, request: Request, error: RequestError) -> None:
        """Unless it has already ended."""
        if self._withdraw(request):
            self._fail(request, error)
            self._later(self.route)

    def fail_all(self, reason: str, models: Collection[int] | None = None) -> None:
        for request in self.requests():
            if models is None or request.model in models:
                self._withdraw(request)
                self._fail(request, RequestError(reason, status=503, code="unavailable"))
        self.on_change()

    def requests(self) -> list[Request]:
        on_links = (link.requests.values() for link in self.links.values())
        return list(itertools.chain(*self._queues.values(), *on_links))

    def route(self) -> None:
        """Sends on what can be sent. A replica's own queue takes what several fronts send beyond its width."""
        sent = 0
        for model, queue in self._queues.items():
            links = self._open_links(model) if queue else []
            while queue and (links := [link for link in links if len(link.requests) < link.route.width]):
                if sent > _TOKENS_A_TURN:
                    self._later(self.route)
                    break
                del queue[request := next(iter(queue))]
                self._submit(request, self._choose(request, links))
                sent += request.length
        self.on_change()

    def _open_links(self, model: int) -> list[Link]:
        links = [link for link in self.links.values() if link.route.model == model and link.usable]
        return [link for link in links if not link.route.leaving] or links

    def _choose(self, request: Request, links: list[Link]) -> Link:
        """Where it can run to its end, if it can anywhere."""
        needed = len(request.prompt) + request.sampling.max_tokens
        needed = min(needed, max(link.route.max_request_tokens for link in links))
        links = [link for link in links if link.route.max_request_tokens >= needed]
        if self.by_prefix and len(self.links) > 1:
            return self.prefixes.choose(request.prompt, links, self.others)
        return least_loaded(links, self.others)

    def _set_limit(self, model: int) -> None:
        if limits := [link.route.max_request_tokens for link in self.links.values() if link.route.model == model]:
            self._limits[model] = min(limits)

    def _banned(self, requests: Sequence[Request]) -> list[Request]:
        if not (banned := {*self._quarantine, *(each.fingerprint for each in self.convictions)}):
            return []
        prompts = {id(request.prompt): request for request in requests}
        guilty = {key for key, request in prompts.items() if request.fingerprint in banned}
        return [request for request in requests if id(request.prompt) in guilty]

    def _refuse_banned(self) -> None:
        """Copies of a prompt that has stood trial would each crash the replica again."""
        for request in self._banned(list(itertools.chain(*self._queues.values()))):
            self._withdraw(request)
            self._fail(request, RequestError(_BANNED, code=_CRASHED))

    def _take(self, link: Link, tokens: list[Token]) -> bool:
        """Whether a request has ended."""
        link.heard_at = now = self._clock()
        delivered, finished, metrics = 0, False, self._metrics
        for token in tokens:
            if (request := link.requests.get(token.request)) is None:
                continue
            if request.generated:
                metrics.observe("between_tokens", now - request.last_progress)
            else:
                request.first_token_at = now
                metrics.observe("first_token", now - request.opened_at)
                metrics.observe("queue", request.queued_s, request.model)
                metrics.looked_up(request.prompt_tokens or 0, request.cached, request.model)
            request.last_progress = now
            request.deliver(token)
            link.tokens += 1
            delivered += 1
            if request.crashes and len(request.generated) >= request.cleared_at:
                request.crashes, request.alone = [], False
            if token.finish:
                self._leave(request)
                self._finish(request)
                finished = True
        metrics.generated(delivered, now)
        return finished

    def _submit(self, request: Request, link: Link) -> None:
        """A replica that has come back with less room gives the request what it has."""
        sampling, room = request.sampling, link.route.max_request_tokens - len(request.prompt)
        if request.generated and room <= len(request.generated):
            request.cut_short()
            self._finish(request)
            return
        if 0 < room < sampling.max_tokens:
            sampling = msgspec.structs.replace(sampling, max_tokens=room)
        if not link.requests:
            link.heard_at = self._clock()
        if not request.generated:  # until the replica says more
            request.queued_s, request.cached = self._clock() - request.opened_at, 0
        request.link, request.ticket, request.alone = link, next(self._tickets), False
        link.turn, request.replica = request.ticket, link.route.start.replica
        request.cleared_at = len(request.generated) + TOKENS_TO_CLEAR
        link.requests[request.ticket] = request
        link.tokens += request.length
        submit = Submit(request.ticket, request.prompt, sampling, request.generated)
        link.send(RunIsolated(submit) if request.suspect else submit)

    def _order(self, model: int, added: int) -> None:
        """Sorts a queue by priority, if its newest requests are out of place."""
        newest = list(map(_PRIORITY, itertools.islice(reversed(self._queues[model]), added + 1)))
        if newest != sorted(newest, reverse=True):
            self._queues[model] = dict.fromkeys(sorted(self._queues[model], key=_PRIORITY))

    def _requeue(self, requests: Iterable[Request]) -> None:
        for model, alike in itertools.groupby(requests, lambda request: request.model):
            self._queues[model] = dict.fromkeys(alike) | self._queues[model]

    def _leave(self, request: Request) -> None:
        link, request.link = request.link, None
        assert link is not None
        del link.requests[request.ticket]
        link.tokens -= request.length

    def _withdraw(self, request: Request) -> bool:
        """Takes it from wherever it is. False if it had already ended."""
        if request.link is not None:
            request.link.send(Abort(request.ticket))
            self._leave(request)
            return True
        return self._queues[request.model].pop(request, False) is None

    def _finish(self, request: Request) -> None:
        self._metrics.count("finished")
        if request.generated or request.prompt_tokens:  # unlike a relayed GET
            self._metrics.observe("end_to_end", self._clock() - request.opened_at, request.model)

    def _fail(self, request: Request, error: RequestError) -> None:
        request.fail(error)
        self._metrics.count("failed")
