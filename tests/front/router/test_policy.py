import random
import subprocess
import sys
from array import array

import pytest
from msgspec.structs import replace

from muster.front.router.prefixes import Prefixes, block_keys
from muster.protocol.fronts import Start
from tests.front.router.simulation import VOCAB, World


def four_replicas(**options):
    return World((1,) * 4, width=64, context=8192, kv_tokens=65_536, **options)


def text(rng, length):
    return rng.choices(range(VOCAB), k=length)


def converse(world, conversations=32, turns=8, at_once=16):
    """Each turn goes to any front. Returns the prompt tokens that were computed, and the requests."""
    rng, requests, talking = random.Random(0), [], {}
    system = text(rng, 256)
    waiting = [(system, turns)] * conversations
    while waiting or talking:
        while waiting and len(talking) < at_once:
            history, left = waiting.pop(rng.randrange(len(waiting)))
            front = rng.randrange(len(world.routers))
            requests.append(world.open(history + text(rng, rng.randint(50, 250)), rng.randint(8, 40), front=front))
            talking[requests[-1]] = left - 1
        world.advance()
        for request in [request for request in talking if request.link is None]:
            if left := talking.pop(request):
                waiting.append((request.ids + request.generated, left))
    return sum(lead.computed for lead in world.leads.values()), requests


@pytest.mark.parametrize("fronts", [1, 2])
def test_conversations_compute_at_most_half_the_prompt_tokens_of_least_loaded_routing(fronts):
    world = four_replicas(fronts=fronts)
    computed, requests = converse(world)
    baseline, _ = converse(four_replicas(fronts=fronts, by_prefix=False))
    asked = sum(len(request.ids) for request in requests)
    print(f"{fronts} fronts: {computed:,} of {asked:,} prompt tokens by prefix, {baseline:,} by load")
    assert computed <= baseline / 2
    assert sum(request.cached for request in requests) == asked - computed
    assert min(lead.admitted for lead in world.leads.values()) > len(requests) / 8


@pytest.mark.parametrize(("fronts", "at_once"), [(1, 4), (2, 8), (8, 8), (1, 64)])
def test_one_hot_prefix_still_uses_every_replica(fronts, at_once):
    world, rng = four_replicas(fronts=fronts), random.Random(0)
    hot, sent = text(rng, 2000), 0
    while sent < 200:
        for _ in range(at_once - sum(len(router.requests()) for router in world.routers)):
            world.open(hot + text(rng, 20), rng.randint(4, 12), front=(sent := sent + 1) % fronts)
        world.advance()
    assert min(lead.admitted for lead in world.leads.values()) > sent / 8


def test_many_shared_prefixes_are_spread_and_each_is_computed_about_once():
    world, rng = four_replicas(), random.Random(0)
    prefixes = [text(rng, 1024) for _ in range(40)]
    for _ in range(300):
        world.open(rng.choice(prefixes) + text(rng, 1), 8)
        world.advance()
    computed = [lead.computed // 1024 for lead in world.leads.values()]
    assert sum(computed) < 50 and min(computed) >= 5


def test_a_lone_client_stays_with_its_prefix_until_that_replica_starts_again():
    world, prompt, places = four_replicas(), text(random.Random(0), 1000), []
    for turn in range(41):
        if turn == 40:
            world.restart(0)
            world.open([1], 100)
        places.append(world.open(prompt, 1).replica)
        world.advance()
    assert set(places[:40]) == {0} and places[40] != 0


def test_a_block_has_one_key_in_every_process_and_kind_of_sequence():
    keys = block_keys(list(range(131_072)))
    code = "from muster.front.router.prefixes import *; print(block_keys(range(131_072)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).strip() == str(keys)
    assert len(keys) < 110 and block_keys(array("I", range(200))) == keys[:3]
    assert not set(block_keys([7, *range(1, 200)])) & set(keys)


def test_what_is_remembered_is_bounded_and_a_prefix_is_forgotten_from_its_end():
    prefixes, one, other = Prefixes(most=5), Start(0, 0), Start(1, 0)
    prefixes.add(one, [1, 2, 3, 4], {one, other})
    prefixes.add(other, [1, 8, 9], {one, other})
    assert len(prefixes) == 5 and prefixes.held([1, 2, 3, 4]) == {one: 3, other: 1}
    prefixes.add(again := Start(0, 1), [1], {again, other})
    assert prefixes.held([1]) == {other: 1, again: 1}


@pytest.mark.parametrize("by_prefix", [False, True])
def test_a_replica_with_a_straggler_gets_less_in_proportion(by_prefix):
    world, rng = World((1, 1), width=64, by_prefix=by_prefix), random.Random(0)
    slow, other = world.routers[0].links.values()
    slow.route = replace(slow.route, slowdown=2.0)
    for _ in range(30):
        world.open(text(rng, 100))
    assert (len(slow.requests), len(other.requests)) == (10, 20)
