"""Open requests: where each one runs, what it has produced, and how it goes on when its replica does not.

A request is kept as its prompt and its tokens so far, so any replica can take it up. All runs on one event loop.
"""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

from muster.errors import RequestError
from muster.launcher.control.metrics import Metrics
from muster.workers.messages import Abort, Refused, Sampling, Submit, Token

_CRASHES_TO_SUSPECT = 2
# One token proves too little: prefill gives it, and a request that crashes in decode would get it after each restart.
TOKENS_TO_CLEAR = 8


class Request:
    """The front's `TokenStream`."""

    def __init__(self, prompt: list[int], sampling: Sampling, on_close: Callable[["Request", bool], None]) -> None:
        self.prompt, self.sampling = prompt, sampling
        self.generated: list[int] = []
        self.last_progress = time.monotonic()
        self.crashes = 0  # that it was running in, with too few tokens between them to clear it
        self.cleared_at = 0  # the count of generated tokens that clears it
        self.lane: Lane | None = None
        self.ticket = 0  # its id on the lane; new with each submission, so that late tokens of an old one are ignored
        self._on_close = on_close
        self._unread: list[Token] = []
        self._error: RequestError | None = None
        self._changed = asyncio.Event()

    @property
    def suspect(self) -> bool:
        return self.crashes >= _CRASHES_TO_SUSPECT

    async def __aiter__(self) -> AsyncIterator[list[Token]]:
        while True:
            if self._unread:
                tokens, self._unread = self._unread, []
                yield tokens
                if tokens[-1].finish:
                    return
            elif self._error:
                raise self._error
            else:
                self._changed.clear()
                await self._changed.wait()

    def close(self, *, finished: bool = False) -> None:
        self._on_close(self, finished)

    def deliver(self, token: Token) -> None:
        self.generated.append(token.id)
        self._unread.append(token)
        self._changed.set()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._changed.set()


@dataclass(eq=False)
class Lane:
    """One start of a replica, while it serves."""

    send: Callable[[Submit | Abort], None]
    alive_at: Callable[[], float]  # the last moment at which all its ranks are known to have lived
    requests: dict[int, Request] = field(default_factory=dict)  # by ticket
    tokens: int = 0  # that those requests may grow to
    on_trial: Request | None = None  # a suspect, which runs alone until it is cleared


class Dispatcher:
    """The front's `Engine`."""

    def __init__(self, *, replicas: int, lane_width: int, max_queued: int, metrics: Metrics) -> None:
        self._lane_width, self._max_queued, self._metrics = lane_width, max_queued, metrics
        self.replicas = replicas
        self._lanes: list[Lane] = []
        self._queue: dict[Request, None] = {}  # an ordered set
        self._suspects: dict[Request, None] = {}  # waiting for a lane of their own
        self._tickets = itertools.count(1)
        self._max_request_tokens: int | None = None
        self._refusal: str | None = None
        self._crashed_at = 0.0
        self.lanes_coming = 0  # replicas that are starting

    @property
    def max_request_tokens(self) -> int:
        if self._max_request_tokens is None:
            raise RequestError(self._refusal or "The model is still loading.", status=503, code="unavailable")
        return self._max_request_tokens

    @property
    def queued(self) -> int:
        return len(self._queue) + len(self._suspects)

    @property
    def open_requests(self) -> int:
        return self.queued + sum(len(lane.requests) for lane in self._lanes)

    def open(self, requests: Sequence[tuple[list[int], Sampling]]) -> Sequence[Request]:
        if self._refusal:
            raise RequestError(self._refusal, status=503, code="unavailable")
        if len(requests) > (most := self._max_queued + self.replicas * self._lane_width):
            raise RequestError(f"This asks for {len(requests)} choices, and at most {most} may run or wait at once.")
        room = self._max_queued + sum(self._lane_width - len(lane.requests) for lane in self._lanes)
        if self.queued + len(requests) > room:
            message = f"The queue is full: at most {self._max_queued} requests may wait. Try again shortly."
            raise RequestError(message, status=429, code="queue_full")
        opened = [Request(prompt, sampling, self._close) for prompt, sampling in requests]
        self._metrics.prompt_tokens.inc(sum(len(request.prompt) for request in opened))
        self._queue.update(dict.fromkeys(opened))
        self.route()
        return opened

    def add_lane(self, lane: Lane, max_request_tokens: int) -> None:
        self._max_request_tokens = min(max_request_tokens, self._max_request_tokens or max_request_tokens)
        self._lanes.append(lane)
        self.route()

    def remove_lane(self, lane: Lane, crash: str | None) -> None:
        """Its requests go back to the head of the queue. `crash` describes a fault that one of them may have caused."""
        self._lanes.remove(lane)
        self._crashed_at = time.monotonic()
        returning = list(lane.requests.values())
        for request in returning:
            request.lane = None
            if crash is not None:
                request.crashes, request.cleared_at = request.crashes + 1, len(request.generated) + TOKENS_TO_CLEAR
        if crash is not None and (culprit := lane.on_trial) is not None:
            returning.remove(culprit)
            message = f"This request crashed its replica {culprit.crashes} times in a row, last when alone: {crash}"
            self._fail(culprit, RequestError(message, status=500, code="request_crashed_replica"))
        self._requeue(returning)
        self.route()

    def on_tokens(self, lane: Lane, tokens: list[Token]) -> None:
        now, delivered = time.monotonic(), 0
        for token in tokens:
            if (request := lane.requests.get(token.request)) is None:
                continue
            wait = self._metrics.between_tokens if request.generated else self._metrics.first_token
            wait.observe(now - request.last_progress)
            request.last_progress = now
            request.deliver(token)
            if len(request.generated) >= request.cleared_at:
                request.crashes = 0
            delivered += 1
            if token.finish:
                self._leave_lane(request)
                self._metrics.requests.labels("finished").inc()
            elif request is lane.on_trial and not request.suspect:
                lane.on_trial = None
                if self._suspects:  # it steps aside, so that the next trial need not wait for its end
                    self._withdraw(request)
                    self._requeue([request])
        self._metrics.generated(delivered)
        self.route()

    def on_heartbeat(self, lane: Lane) -> None:
        if self._suspects and not lane.requests:
            self.route()

    def on_refused(self, lane: Lane, refusal: Refused) -> None:
        if request := lane.requests.get(refusal.request):
            self._leave_lane(request)
            self._fail(request, RequestError(refusal.reason))
            self.route()

    def refuse_new(self, reason: str) -> None:
        self._refusal = reason

    def fail_all(self, reason: str) -> None:
        self.refuse_new(reason)
        for request in [*self._queue, *self._suspects, *(r for lane in self._lanes for r in lane.requests.values())]:
            self._withdraw(request)
            self._fail(request, RequestError(reason, status=503, code="unavailable"))

    def route(self) -> None:
        """Sends on what can be sent: each suspect to an empty lane, the others to the least loaded."""
        if not self.queued:
            return
        for lane in self._lanes:
            # Replicas that go down together are noticed one by one, and a trial on a dead one would be lost.
            if self._suspects and not lane.requests and lane.alive_at() > self._crashed_at:
                lane.on_trial = _pop_first(self._suspects)
                self._submit(lane.on_trial, lane)
        lanes = [lane for lane in self._lanes if lane.on_trial is None]
        if self._suspects and lanes and len(lanes) == len(self._lanes) and not self.lanes_coming:
            lanes.remove(min(lanes, key=_load))  # no lane will come empty unless one is left to drain
        while self._queue and (lanes := [lane for lane in lanes if len(lane.requests) < self._lane_width]):
            self._submit(_pop_first(self._queue), min(lanes, key=_load))

    def _submit(self, request: Request, lane: Lane) -> None:
        request.lane, request.ticket = lane, next(self._tickets)
        lane.requests[request.ticket] = request
        lane.tokens += len(request.prompt) + request.sampling.max_tokens
        lane.send(Submit(request.ticket, request.prompt, request.sampling, request.generated))

    def _requeue(self, requests: list[Request]) -> None:
        self._suspects.update({request: None for request in requests if request.suspect})
        self._queue = {request: None for request in requests if not request.suspect} | self._queue

    def _leave_lane(self, request: Request) -> None:
        lane, request.lane = request.lane, None
        assert lane is not None
        del lane.requests[request.ticket]
        lane.tokens -= len(request.prompt) + request.sampling.max_tokens
        if lane.on_trial is request:
            lane.on_trial = None

    def _withdraw(self, request: Request) -> bool:
        """Takes it from wherever it is. False if it had already ended."""
        if request.lane is not None:
            request.lane.send(Abort(request.ticket))
            self._leave_lane(request)
            return True
        for waiting in (self._queue, self._suspects):
            if request in waiting:
                del waiting[request]
                return True
        return False

    def _close(self, request: Request, finished: bool) -> None:
        if self._withdraw(request):
            request.fail(RequestError("The request was cancelled.", status=499, code="cancelled"))
            self._metrics.requests.labels("finished" if finished else "cancelled").inc()
            self.route()

    def _fail(self, request: Request, error: RequestError) -> None:
        request.fail(error)
        self._metrics.requests.labels("failed").inc()


def _load(lane: Lane) -> tuple[int, int]:
    return lane.tokens, len(lane.requests)


def _pop_first(requests: dict[Request, None]) -> Request:
    request = next(iter(requests))
    del requests[request]
    return request
