"""A replica of muster's own ranks as a backend: requests go to its lead as tokens, and come back as tokens."""

from collections.abc import Callable, Sequence
from typing import Self

from msgspec.structs import asdict, replace

from muster.errors import RequestError
from muster.front.router.router import Router
from muster.front.router.work import Prompt, Work
from muster.protocol.fronts import Route
from muster.protocol.inbox import Alone, FromLead, Returned, RunIsolated, ToLead
from muster.protocol.keys import OWN_KEY, Key
from muster.protocol.requests import Abort, Admitted, Refused, Sampling, Submit, Token, Tokens
from muster.protocol.status import CacheTotals

_OTHER_WEIGHTS = "The model's weights were replaced before this request could finish."


class TokenRequest(Work):
    """The front's `TokenStream`. It is kept as its prompt and its tokens so far."""

    __slots__ = ("_over", "_unread", "generated", "weights")

    def __init__(
        self, router: Router, model: int, ids: list[int], prompt: Prompt, sampling: Sampling, key: Key
    ) -> None:
        longest = len(ids) + sampling.max_tokens
        super().__init__(model, prompt, router.clock(), key, priority=sampling.priority, longest=longest)
        self._router, self.ids, self.sampling, self.prompt_tokens = router, ids, sampling, len(ids)
        self.generated: list[int] = []
        self.weights = 0  # the version that its tokens have come from
        self._unread: list[Token] = []
        self._over = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Token]:
        while not self._unread:
            if self._over:
                raise StopAsyncIteration
            if self.is_cut_short:
                self._over = True
                return []
            if self.error:
                raise self.error
            await self.news()
        tokens, self._unread = self._unread, []
        self._over = tokens[-1].finish is not None
        return tokens

    def close(self, *, finished: bool = False) -> None:
        self._router.close(self, finished=finished)

    def deliver(self, token: Token) -> None:
        self.generated.append(token.id)
        self._unread.append(token)
        self.wake()


def open_requests(
    router: Router, model: int, asked: Sequence[tuple[list[int], Sampling]], key: Key = OWN_KEY
) -> list[TokenRequest]:
    """All of them, or none. The choices of one prompt have the same list."""
    if key is not OWN_KEY:
        asked = [
            (ids, replace(sampling, key=key.name, weight=key.weight, cache_salt=key.salted(sampling.cache_salt)))
            for ids, sampling in asked
        ]
    prompts = {id(ids): Prompt(ids, sampling.images, sampling.cache_salt) for ids, sampling in asked}
    requests = [TokenRequest(router, model, ids, prompts[id(ids)], sampling, key) for ids, sampling in asked]
    router.admit(requests)
    return requests


class Lead:
    """Making one adds it to the router."""

    isolates = shares = True

    def __init__(self, router: Router, route: Route, send: Callable[[ToLead], None]) -> None:
        self._router, self._send = router, send
        self._requests: dict[int, TokenRequest] = {}  # by ticket
        self.link = router.add(route, self)

    def start(self, work: Work) -> None:
        """A replica that has come back with less room gives the request what it has."""
        assert isinstance(work, TokenRequest)
        sampling, room = work.sampling, self.link.route.max_request_tokens - len(work.ids)
        if work.made and room <= work.made:
            work.cut_short()
            self._router.finish(work)
            return
        if 0 < room < sampling.max_tokens:
            sampling = replace(sampling, max_tokens=room)
        self._requests[work.ticket] = work
        submit = Submit(work.ticket, work.ids, sampling, work.generated, work.peers, work.hands_over)
        self._send(RunIsolated(submit) if work.suspect else submit)

    def stop(self, work: Work) -> None:
        if self._requests.pop(work.ticket, None) is not None:
            self._send(Abort(work.ticket))

    def hear(self, message: FromLead) -> None:
        router, requests = self._router, self._requests
        match message:
            case Tokens():
                if self._take(message):
                    router.route()
            case Admitted():
                self._count(message)
            case Alone() if request := requests.get(message.request):
                request.alone = True
            case Returned():
                router.take_back(self.link, [requests.pop(ticket) for ticket in message.requests if ticket in requests])
                router.route()
            case Refused() if request := requests.pop(message.request, None):
                router.fail(request, RequestError(message.reason))

    def _count(self, message: Admitted) -> None:
        router, request = self._router, self._requests.get(message.request)
        if request and not (request.made or message.was_preempted):
            request.queued_s, request.cached = router.clock() - request.opened_at, message.cached
        found = message.from_host, message.from_remote
        totals = CacheTotals(message.cached - sum(found), *found, message.computed)
        for name, tokens in asdict(totals).items():
            router.metrics.count(name, tokens)

    def _take(self, message: Tokens) -> bool:
        """Whether a request has ended."""
        router, link, requests = self._router, self.link, self._requests
        now, delivered, finished = router.clock(), 0, False
        for token in message.tokens:
            if (request := requests.get(token.request)) is None:
                continue
            if request.weights != message.weights:
                if request.made:  # this front was out of reach while the others drained
                    router.fail(request, RequestError(_OTHER_WEIGHTS, status=503, code="unavailable"))
                    continue
                request.weights = message.weights
            router.progress(link, request, now)
            request.deliver(token)
            delivered += 1
            if token.finish:
                router.finish(requests.pop(token.request))
                finished = True
        router.metrics.generated(delivered, now)
        return finished
