"""Where the router sends requests, and where it has replicas look, when nodes keep a host tier."""

import random

from msgspec.structs import replace

from muster.front.router.prefixes import block_keys
from muster.front.router.work import Prompt
from muster.protocol.fronts import Placed, Start
from muster.protocol.requests import Image
from muster.protocol.wire import Endpoint
from tests.front.router.simulation import VOCAB, Lead, World, expected, received

TIERS = {node: Endpoint(node, b"") for node in "abc"}


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


def world_of(*nodes, prefills=(), **options):
    world = World((), **{"context": 200_000, "kv_tokens": 400_000} | options)
    for router in world.routers:
        router.capacity, router.prefixes.holders.tiers = 100, dict(TIERS)
    for replica, node in enumerate(nodes):
        add(world, Start(replica, 0), node, replica in prefills)
    return world


def add(world, start, node, prefills=False):
    lead = world.leads[start.replica] = Lead(start, 1, world.width, **world.sizes)
    lead.route = replace(lead.route, nodes=(node,), prefills=prefills)
    for router in world.routers:
        world.connect(lead, router)


def sent(world, prompt, **options):
    """The replica that it goes to first, and the nodes that this is to ask."""
    request = world.open(prompt, **options)
    first = request.replica, [peer.url for peer in request.peers]
    world.settle()
    assert received(request) == expected(request)
    return first


def test_a_conversation_returns_to_the_node_of_a_replica_that_has_restarted():
    world = world_of("a", "b")
    assert [sent(world, text(3000, seed)) for seed in range(2)] == [(0, []), (1, [])]
    world.end(1)
    add(world, Start(1, 1), "b")
    assert [sent(world, text(3000, 1) + text(100, seed)) for seed in range(2)] == [(1, [])] * 2


def test_the_next_turn_asks_the_node_that_its_replica_has_left_for_as_long_as_that_answers():
    world = world_of("a", fronts=2, by_prefix=False)
    for seed in range(2):
        sent(world, text(3000, seed))
    add(world, Start(1, 0), "b")
    world.end(0)
    assert sent(world, text(3000) + text(500, 7), front=1) == (1, ["a"])
    assert sent(world, text(3000) + text(500, 7)) == sent(world, text(3000, 5)) == (1, [])
    del world.routers[0].prefixes.holders.tiers["a"]
    assert sent(world, text(3000, 1)) == (1, [])


def test_a_request_that_moves_asks_the_node_where_it_ran():
    world = world_of("a", "b")
    request = world.open(text(10), 100)
    for _ in range(70):
        world.advance()
    world.end(0)
    assert (request.replica, request.peers) == (1, (TIERS["a"],))


def test_only_a_long_prompt_that_is_mostly_new_goes_to_a_prefill_replica():
    world = world_of("a", "b", prefills=[1])
    assert sent(world, text(2000, 1))[0] == 0
    request = world.open(text(100_000))
    assert (request.replica, request.hands_over) == (1, True)
    while not request.made:
        world.advance()
    world.routers[0].recall(request.link)
    world.routers[0].route()
    assert (request.replica, request.hands_over, request.peers) == (0, False, (TIERS["b"],))
    world.settle()
    assert sent(world, text(100_000) + text(5000, 2))[0] == 0
    assert sent(world, text(3000) + text(9000, 3)) == (1, ["a"])


def test_a_prompt_is_new_again_after_a_flush_or_with_another_model():
    world = world_of("a", "b", prefills=[1])
    router = world.routers[0]
    main = router.links[Start(0, 0)].route
    for change in (
        lambda: router.renew(replace(main, epoch="flushed")),
        lambda: router.prefixes.holders.meet(replace(main, model=main.model + 1)),
    ):
        router.prefixes.learn(Placed(main.start, block_keys(text(3000))))
        assert sent(world, text(3000))[0] == 0
        change()
        assert sent(world, text(3000))[0] == 1


def test_a_prompt_is_new_from_its_first_other_image_on():
    one, same, other = (Prompt(text(256), [Image(130, 100, digest, 1, b"")]).keys for digest in (b"a", b"a", b"b"))
    assert one == same and [key in other for key in one] == [True, True, False, False]


def test_either_pool_does_both_without_the_other():
    for gone, left in ((0, 1), (1, 0)):
        world = world_of("a", "b", prefills=[1])
        world.end(gone)
        request = world.open(text(3000))
        assert (request.replica, request.hands_over) == (left, False)
