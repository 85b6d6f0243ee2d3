"""How keys share replicas: real routers and schedulers, with time counted in steps."""

import random
from collections import Counter

import pytest

from muster.errors import RequestError
from muster.front.metrics import Metrics
from muster.front.router.router import Router
from muster.front.router.work import Prompt, Work
from muster.protocol.fronts import Load, Route, Start
from muster.protocol.keys import OWN_KEY, Key
from muster.protocol.wire import Endpoint
from tests.front.router.simulation import VOCAB, World, expected, received


def key(name, **settings):
    return Key(name=name, digest=f"of {name}", **settings)


class Busy:
    """Keeps that many requests of one key open."""

    def __init__(self, world, key, clients, *, fronts=None, stem=(), prompt=20, reply=20, **sampling):
        self._world, self._key, self._sampling, self._stem = world, key, sampling, list(stem)
        self._fronts, self._sizes = fronts or range(len(world.routers)), (prompt, reply)
        self._dice = random.Random(key.name)
        self.all = [self._open() for _ in range(clients)]
        self._clients = list(self.all)

    def refill(self):
        for place, request in enumerate(self._clients):
            if request.made == request.sampling.max_tokens:
                self._clients[place] = self._open()
                self.all.append(self._clients[place])

    @property
    def computed(self):
        return sum(len(each.ids) - each.cached + each.made for each in self.all if each.made)

    def _open(self):
        prompt, reply = (self._dice.randint(size // 2, size * 3 // 2) for size in self._sizes)
        ids, front = self._stem + self._dice.choices(range(VOCAB), k=prompt), self._dice.choice(self._fronts)
        return self._world.open(ids, reply, front=front, key=self._key, **self._sampling)


def run(world, steps, *clients):
    for _ in range(steps):
        world.advance()
        for each in clients:
            each.refill()


@pytest.mark.parametrize(
    ("world", "heavy", "light"),
    [
        ({}, {}, {}),
        ({}, {"fronts": [0]}, {"fronts": [1]}),
        ({"models": (1, 1)}, {}, {"fronts": [1]}),
        ({}, {"prompt": 200, "reply": 4}, {"prompt": 4, "reply": 60}),
        ({}, {"stem": range(256)}, {}),
        ({}, {}, {"priority": -100}),
        ({"width": 16, "kv_tokens": 512}, {}, {"priority": -100}),
    ],
    ids=["alike", "a front each", "two replicas", "other shapes", "cached", "priority", "short of pages"],
)
def test_busy_keys_get_computed_tokens_by_their_weights(world, heavy, light):
    world = World(fronts=2, **world)
    clients = Busy(world, key("heavy", weight=3), 40, **heavy), Busy(world, key("light"), 80, **light)
    run(world, 1500, *clients)
    assert clients[0].computed / clients[1].computed == pytest.approx(3, rel=0.1)
    assert all(received(each) == expected(each)[: each.made] for client in clients for each in client.all)


def test_under_a_flood_another_key_waits_only_for_the_next_free_place():
    world = World(fronts=2)
    flood = Busy(world, key("flood"), 200, priority=-100)
    for _ in range(20):
        run(world, 7, flood)
        request, ended = world.open(key=key("calm")), len(flood.all)
        while len(flood.all) == ended and not request.made:
            run(world, 1, flood)
        run(world, 1, flood)
        assert request.made


def test_a_long_prompt_of_one_key_does_not_hold_up_anothers_short_one():
    world = World(context=1 << 15, kv_tokens=1 << 16)
    long = world.open([5] * 30_000, key=key("long"))
    world.advance()
    own, other = world.open(key=key("long")), world.open(key=key("short"))
    world.advance()
    assert (other.made, own.made, long.made) == (1, 0, 0)


def test_an_idle_key_saves_nothing_up():
    world = World()
    early = Busy(world, key("early"), 20)
    run(world, 1000, early)
    before, late = early.computed, Busy(world, key("late"), 20)
    run(world, 1000, early, late)
    assert (early.computed - before) / late.computed == pytest.approx(1, rel=0.1)


def test_a_priority_orders_its_own_keys_requests_and_takes_no_page_from_another_key():
    world = World(width=1)
    world.open(key=key("a"))
    requests = [world.open(key=key("a"), priority=priority) for priority in (5, 0, -5)]
    world.settle()
    assert sorted(requests, key=lambda each: each.first_token_at) == requests[::-1]

    world = World(kv_tokens=512)
    older = world.open([1] * 60, 400, key=key("a"))
    world.advance()
    world.open([2] * 60, 400, key=key("b"), priority=-100)
    run(world, 399)
    assert older.made == 400 and world.leads[0].scheduler.preemptions


def test_a_queue_that_one_key_has_filled_takes_other_keys_up_to_their_share_and_a_bound():
    def fill(name, front):
        for count in range(100):
            try:
                world.open(key=key(name), front=front)
            except RequestError as error:
                assert (error.status, error.code) == (429, "queue_full")
                return count
            world.gossip()
        raise AssertionError("the queue has no end")

    world = World(fronts=2, width=2, max_queued=10)
    assert [fill(name, number % 2) for number, name in enumerate("abacdef")] == [12, 6, 0, 4, 2, 0, 0]
    world.settle()
    assert all(router.load() == Load() for router in world.routers)


def test_keys_share_cached_prefixes_only_within_a_group():
    def cached(key, **sampling):
        request = world.open(range(130), key=key, **sampling)
        world.settle()
        return request.cached

    world, grouped = World((1, 1)), [key(name, cache_group="team") for name in "cd"]
    assert [cached(each) for each in (key("a"), key("b"), OWN_KEY, grouped[0])] == [0] * 4
    assert [cached(each) for each in (key("a"), key("b"), OWN_KEY, grouped[1])] == [128] * 4
    assert cached(key("a"), cache_salt=b"x") == cached(key("b"), cache_salt=key("a").salted(b"")) == 0


class FirstComeFirstServed:
    """As another engine is."""

    isolates = shares = False

    def start(self, work):
        pass


def test_a_front_takes_turns_for_a_backend_that_does_not():
    router = Router(Metrics(), lambda: 0.0, lambda call: call())
    router.capacity, router.max_queued = 4, 1000
    route = Route(start=Start(0, 0), model=1, inbox=Endpoint("", b""), max_request_tokens=512, width=4)
    link, computed = router.add(route, FirstComeFirstServed()), Counter()
    for caller, size in ((key("light"), 10), (key("heavy", weight=3), 90)):
        router.admit([Work(1, Prompt([0] * size), 0.0, caller) for _ in range(400)])
    for _ in range(400):
        assert len(link.requests) == 4
        work = next(iter(link.requests.values()))
        for _ in range(10):
            router.progress(link, work, 0.0)
        computed[work.key] += work.computed_tokens
        router.finish(work)
        router.route()
    assert computed["heavy"] / computed["light"] == pytest.approx(3, rel=0.1)
