"""Real routers, inboxes and schedulers in one process. The test moves every message, step and tick of the clock."""

from collections import deque
from unittest import mock

import msgspec

from muster.front.backends import lead as backend
from muster.front.metrics import Metrics
from muster.front.router.router import Router
from muster.protocol import inbox
from muster.protocol.fronts import Load, Route, Start
from muster.protocol.keys import OWN_KEY
from muster.protocol.requests import Abort, Sampling, Tokens
from muster.protocol.wire import Endpoint
from muster.workers.scheduling.scheduler import Capacity, Scheduler
from muster.workers.scheduling.steps import Outcome, Run

VOCAB = 1000
POISON = 666  # a seed whose request crashes a replica as it decodes


def token_at(model, seed, position):
    return hash((model, seed, position)) % VOCAB


def expected(request):
    start, sampling = len(request.ids), request.sampling
    return [token_at(request.model, sampling.seed, start + index) for index in range(sampling.max_tokens)]


def received(request):
    """What its reader would get."""
    return [token.id for token in request._unread]


class Wire:
    """Between one front and one lead: in order each way, and copied as a socket would."""

    def __init__(self, router, route):
        self.router, self.up, self.down = router, deque(), deque()
        self.backend = backend.Lead(router, route, lambda message: self.up.append(msgspec.msgpack.encode(message)))
        self.link = self.backend.link

    def deliver(self):
        self.backend.hear(self.down.popleft())


class Lead:
    """It is also its inbox's listener."""

    endpoint, socket = Endpoint("", b""), None

    def __init__(self, start, model, width, context, kv_tokens):
        self.route = Route(start=start, model=model, inbox=self.endpoint, max_request_tokens=context, width=width)
        capacity = Capacity(kv_tokens=kv_tokens, context=context, requests=width, step_tokens=4096, vocab=VOCAB)
        self.scheduler, self.wires, self._arrived, self._seeds = Scheduler(capacity), {}, [], {}
        with mock.patch.object(inbox, "Listener", lambda *_, **__: self):
            self.inbox = inbox.Inbox("", 1)
        self.computed = self.admitted = 0  # tokens of prompts, and requests
        self.crashed = False

    def send(self, name, message):
        if name in self.wires:
            self.wires[name].down.append(message)
        return name in self.wires

    def receive(self, most):
        arrived, self._arrived = self._arrived[:most], self._arrived[most:]
        return arrived

    def take(self, name):
        self._arrived.append((name, msgspec.msgpack.decode(self.wires[name].up.popleft(), type=inbox.ToLead)))

    def step(self):
        """As `loops.lead`."""
        scheduler = self.scheduler
        for order in [] if self.crashed else self.inbox.receive():
            if isinstance(order, Abort):
                scheduler.abort(order.request)
            elif refusal := scheduler.submit(order):
                self.inbox.send(refusal)
        if self.crashed or (step := scheduler.next_step()) is None:
            return
        while scheduler.admitted:
            self.admitted += 1
            self.inbox.send(scheduler.admitted.popleft())
        (part,) = step.parts
        self._seeds |= {each.row: each.sampling.seed for each in part.admissions}
        self.computed += sum(len(chunk.tokens) for chunk in part.chunks)
        sampled = [*part.decodes, *((chunk.row, chunk.end) for chunk in part.chunks if chunk.following is None)]
        self.crashed = any(self._seeds[row] == POISON for row, _ in sampled)
        runs = [Run([token_at(self.route.model, self._seeds[row], position)]) for row, position in sampled]
        if not self.crashed and (tokens := scheduler.commit(Outcome(runs))):
            self.inbox.send(Tokens(tokens))


class World:
    """It plays the controller too."""

    def __init__(self, models=(1,), *, fronts=1, width=4, max_queued=1000, by_prefix=True, **sizes):
        self.now, self.due, self.width, self.crashes = 0.0, deque(), width, 0
        self.sizes = {"context": 512, "kv_tokens": 2048} | sizes
        self.metrics = [Metrics() for _ in range(fronts)]
        self.routers = [Router(metrics, lambda: self.now, self.due.append) for metrics in self.metrics]
        for router in self.routers:
            router.capacity, router.max_queued, router.by_prefix = width * len(models), max_queued, by_prefix
        self.leads, self.convictions, self._names = {}, [], 0
        for replica, model in enumerate(models):
            self.start(Start(replica, 0), model)

    def open(self, prompt=(1, 2, 3), max_tokens=4, *, front=0, model=1, seed=0, choices=1, key=OWN_KEY, **sampling):
        prompt = list(prompt)
        asked = [(prompt, Sampling(max_tokens=max_tokens, seed=seed + choice, **sampling)) for choice in range(choices)]
        opened = backend.open_requests(self.routers[front], model, asked, key)
        return opened[0] if choices == 1 else opened

    def start(self, start, model, **sizes):
        lead = self.leads[start.replica] = Lead(start, model, self.width, **self.sizes | sizes)
        for router in self.routers:
            self.connect(lead, router)

    def connect(self, lead, router):
        self._names += 1
        lead.wires[b"%d" % self._names] = Wire(router, lead.route)
        router.route()

    def disconnect(self, lead, name, crash=None, *, drain=True):
        wire = lead.wires.pop(name)
        while drain and wire.down:
            wire.deliver()
        wire.router.remove(wire.link, crash)
        wire.router.route()

    def end(self, replica, crash=None):
        lead = self.leads.pop(replica)
        for name in list(lead.wires):
            self.disconnect(lead, name, crash)
        return lead.route

    def restart(self, replica, crash=None, **sizes):
        route = self.end(replica, crash)
        if crash is not None:
            self.crashes += 1
        self.gossip()
        self.start(Start(replica, route.start.attempt + 1), route.model, **sizes)

    def gossip(self):
        news = [router.prefixes.take_news() for router in self.routers]
        self.convictions += [each for router in self.routers for each in router.convictions]
        for router, own in zip(self.routers, news, strict=True):
            router.others = Load.total(other.load() for other in self.routers if other is not router)
            router.quarantine(each.fingerprint for each in self.convictions)
            for placed in (placed for others in news if others is not own for placed in others):
                router.prefixes.learn(placed)

    def advance(self):
        """Everything moves once."""
        self.now += 1
        for _ in range(len(self.due)):
            self.due.popleft()()
        for replica, lead in list(self.leads.items()):
            for name, wire in lead.wires.items():
                while wire.up:
                    lead.take(name)
            lead.step()
            for wire in lead.wires.values():
                while wire.down:
                    wire.deliver()
            if lead.crashed:
                self.restart(replica, "it crashed")
        self.gossip()

    def settle(self):
        for _ in range(5000):
            self.advance()
            if not any(router.requests() for router in self.routers):
                return
        raise AssertionError("requests are stuck")
