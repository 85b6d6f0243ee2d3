import contextlib
import random

import msgspec
import pytest

from muster.errors import RequestError
from muster.protocol.fronts import Load, Start
from tests.front.router.simulation import POISON, VOCAB, World, expected, received


def refusal(world, **options):
    with pytest.raises(RequestError) as caught:
        world.open(**options)
    return caught.value.status, caught.value.code


def check_books(world, requests):
    """Each open request is in one place, on its own model, and weighs what it holds."""
    placed = [request for router in world.routers for request in router.requests()]
    ended = {each for each in requests if each.error or len(each.generated) == each.sampling.max_tokens}
    assert len(placed) == len(set(placed)) and set(placed) == set(requests) - ended
    for link in (link for router in world.routers for link in router.links.values()):
        held = link.requests.values()
        assert len(held) <= link.route.width and link.tokens == sum(request.cost for request in held)
        assert all(request.model == link.route.model and request.link is link for request in held)


@pytest.mark.parametrize("seed", range(30))
def test_through_any_order_of_events_no_token_is_lost_repeated_or_from_another_model(seed):
    rng = random.Random(seed)
    fronts = rng.randint(1, 3)
    world = World((1, 1, 2, 1, 2)[: rng.randint(3, 5)], fronts=fronts, by_prefix=seed % 2, kv_tokens=512, max_queued=8)
    stems, requests, cancelled = [rng.choices(range(VOCAB), k=150) for _ in range(3)], [], set()
    for _ in range(700):
        world.now += rng.random()
        replica, lead = rng.choice(list(world.leads.items()))
        name, wire = rng.choice(list(lead.wires.items()))
        events = {"open": 8, "up": 30, "step": 25, "down": 30, "due": 4, "gossip": 3, "cancel": 1}
        events |= {"break": 1, "restart": 0.5, "recall": 0.5, "leave": 0.5}
        match rng.choices(list(events), list(events.values()))[0]:
            case "open":
                poison = rng.random() < 0.04
                prompt = [0] if poison else [*rng.choice(stems)[: rng.randint(1, 150)], 1]
                options = {"front": rng.randrange(fronts), "model": lead.route.model, "seed": len(requests)}
                options |= {"seed": POISON} if poison else {"choices": rng.choice([1, 1, 3])}
                with contextlib.suppress(RequestError):
                    opened = world.open(prompt, rng.randint(1, 30), **options)
                    requests += opened if isinstance(opened, list) else [opened]
            case "up" if wire.up:
                lead.take(name)
            case "step":
                lead.step()
                if lead.crashed and rng.random() < 0.5:
                    world.restart(replica, "it crashed")
            case "down" if wire.down:
                wire.deliver()
            case "due" if world.due:
                world.due.popleft()()
            case "gossip":
                world.gossip()
            case "cancel" if requests:
                cancelled.add(request := rng.choice(requests))
                request.close()
            case "break":
                world.disconnect(lead, name, drain=False)
                world.connect(lead, wire.router)
            case "restart":
                world.restart(replica)
            case "recall":
                wire.router.recall(wire.link)
                wire.router.route()
            case "leave":
                wire.link.route = msgspec.structs.replace(wire.link.route, leaving=not wire.link.route.leaving)
        check_books(world, requests)
    world.settle()
    world.advance()

    assert len(requests) > 20
    for request in requests:
        assert received(request) == expected(request)[: len(request.generated)]
        if request.error is None:
            assert received(request) == expected(request)
        elif request.error.status == 499:
            assert request in cancelled
        else:
            assert (request.sampling.seed, request.error.code) == (POISON, "request_crashed_replica")
    assert all(router.load() == Load() for router in world.routers)
    ended = sum(each.totals.counts[key] for each in world.metrics for key in ("finished", "failed", "cancelled"))
    assert ended == len(requests)


def test_the_queue_limit_is_shared_by_the_fronts_and_a_batch_is_taken_whole_or_not_at_all():
    world = World((1, 1), fronts=2, width=2, max_queued=3)
    first = world.open(choices=4)
    world.gossip()
    assert refusal(world, front=1, choices=4) == (429, "queue_full") and not world.routers[1].requests()
    assert refusal(world, front=1, choices=8) == (400, None)
    second = world.open(front=1, choices=3)
    world.gossip()
    assert refusal(world, front=0) == refusal(world, front=1) == (429, "queue_full")
    first[0].close()
    world.gossip()
    last = world.open(front=1)
    world.settle()
    assert all(received(request) == expected(request) for request in [*first[1:], *second, last])


def test_requests_wait_for_their_own_model_and_resume_ahead_of_newer_ones():
    world = World((1, 2), width=1)
    older = world.open(max_tokens=6)
    world.advance()
    newer = world.open()
    world.end(0)
    for _ in range(3):
        world.advance()
    assert (len(older.generated), newer.generated, world.leads[1].admitted) == (1, [], 0)
    world.start(Start(2, 0), 1)
    assert older.link is not None and newer.link is None
    world.settle()
    assert [received(older), received(newer)] == [expected(older), expected(newer)]


@pytest.mark.parametrize("fronts", [1, 2])
def test_a_request_that_crashes_alone_is_convicted_and_its_neighbours_finish(fronts):
    world = World(fronts=fronts)
    bystanders = [world.open([5, index], 20, seed=index, front=index % fronts) for index in range(2)]
    world.advance()
    poison = world.open([0], seed=POISON)
    world.settle()
    assert (poison.error.status, poison.error.code, world.crashes) == (500, "request_crashed_replica", 3)
    assert all(received(request) == expected(request) for request in bystanders)
    assert [each.starts for each in world.convictions] == [[Start(0, attempt) for attempt in range(3)]]
    assert refusal(world, prompt=[0], front=fronts - 1) == (400, "request_crashed_replica")


@pytest.mark.parametrize("fronts", [1, 2])
def test_copies_of_a_convicted_prompt_do_not_each_crash_the_replica(fronts):
    world = World(fronts=fronts)
    copies = [world.open([0], seed=POISON, front=index % fronts) for index in range(12)]
    world.settle()
    assert {request.error.code for request in copies} == {"request_crashed_replica"} and world.crashes == 3


def test_crashes_with_enough_tokens_between_them_or_with_no_request_to_blame_convict_nobody():
    world = World()
    request = world.open(max_tokens=100)
    for crash, tokens in [("it crashed", 8)] * 4 + [(None, 1)] * 4:
        for _ in range(tokens):
            world.advance()
        world.restart(0, crash)
        assert not request.suspect
    world.settle()
    assert received(request) == expected(request)


@pytest.mark.parametrize(("context", "tokens"), [(23, 20), (8, 5), (4, 5)])
def test_a_request_resumed_with_less_room_ends_for_its_length(context, tokens):
    world = World()
    request = world.open(max_tokens=100)
    for _ in range(5):
        world.advance()
    world.restart(0, context=context)
    world.settle()
    assert request.error is None and received(request) == expected(request)[:tokens]
    assert request.is_cut_short or request._unread[-1].finish == "length"
    assert world.routers[0].max_request_tokens(1) == context


def test_a_request_is_not_cut_short_while_another_replica_has_room_for_it():
    world = World((1, 1))
    world.restart(1, context=16)
    requests = [world.open(max_tokens=100, seed=seed) for seed in range(3)]
    world.settle()
    assert all(received(request) == expected(request) for request in requests)
    world.end(1)
    assert world.routers[0].max_request_tokens(1) == 512


@pytest.mark.parametrize("by_prefix", [False, True])
def test_a_request_weighs_what_it_holds_and_not_what_it_may_grow_to(by_prefix):
    world = World((1, 1), fronts=2, width=16, context=100_000, kv_tokens=100_000, by_prefix=by_prefix)
    unbounded, long = world.open([1], 99_999), world.open([2] * 1000, 1)
    world.gossip()
    assert unbounded.replica != long.replica
    assert {world.open([3], front=1).replica for _ in range(5)} == {unbounded.replica}


def test_a_leaving_replica_gets_only_what_no_other_can_take():
    world = World((1, 1))
    link = world.routers[0].links[Start(0, 0)]
    link.route = msgspec.structs.replace(link.route, leaving=True)
    requests = [world.open() for _ in range(3)]
    assert {request.replica for request in requests} == {1}
    world.end(1)
    assert {request.replica for request in requests} == {0}


def test_queue_time_counts_the_wait_inside_a_replica_too():
    world = World(fronts=2, width=1)
    first, second = world.open(max_tokens=10), world.open(front=1)
    assert second.link is not None
    world.settle()
    assert (first.queued_s, second.queued_s) == (1, 11)


def test_a_request_that_only_a_leaving_replica_has_room_for_waits_for_it_and_holds_no_other_up():
    world = World(width=1)
    router, (running, queued) = world.routers[0], [world.open(max_tokens=100, seed=seed) for seed in range(2)]
    world.start(Start(1, 0), 1, context=16)
    old = router.links[Start(0, 0)]
    old.route = msgspec.structs.replace(old.route, leaving=True)
    short = world.open()
    assert (queued.link, short.replica, router.load().longest) == (None, 1, {1: 103})
    world.settle()
    assert all(received(request) == expected(request) for request in (running, queued, short))


def test_a_reply_never_goes_on_with_other_weights():
    world = World()
    begun = world.open(max_tokens=100)
    world.advance()
    world.restart(0)
    world.leads[0].inbox.weights = 1
    new = world.open()
    world.settle()
    assert (len(begun.generated), begun.error.status) == (1, 503) and received(new) == expected(new)
