"""The agent's host tier, and a rank's way to it and to other nodes'."""

import contextlib
import os
import random
import socket
import threading
import weakref

import pytest

from muster.launcher.agent import blocks
from muster.protocol.blocks import Channel, Find, HostCache, Reserve
from muster.protocol.wire import Endpoint, url_of
from muster.topology.caches import Kept
from muster.workers.cache import tiers
from muster.workers.cache.copies import Tier
from muster.workers.cache.layout import Layout
from muster.workers.cache.located import leading, tiers_of
from muster.workers.cache.tiers import Tiers
from tests.support.deployments import wait_for
from tests.support.tiers import Node

SIZES = [(900, 40), (), (900,), (900, 40)]  # of one head, for each array of each layer
NAMES = [bytes([number]) * 32 for number in range(40)]


def layout(layers=range(4), heads=range(4)):
    return Layout("pages", [tuple(Kept("pages", heads, size) for size in sizes) for sizes in SIZES], layers)


def content(name, layers=range(4), heads=range(4)):
    cells = ((layer, array, head) for layer in layers for array in range(len(SIZES[layer])) for head in heads)
    return b"".join(random.Random(repr((name, cell))).randbytes(SIZES[cell[0]][cell[1]]) for cell in cells)


def save(node, names, *share):
    """Returns those that it had to write."""
    written = []

    def contents(places):
        written.extend(names[place] for place in places)
        return memoryview(b"".join(content(name, *share) for name in written))

    with Tiers(node.keys.public).visit(layout(*share)) as visit:
        visit.write(names, contents)
    return written


def load(node, names, *share, peers=(), own=None):
    """The tiers of the first few, whose content has been checked."""
    with (own or Tiers(node.keys.public)).visit(layout(*share)) as visit:
        located = leading(visit.locate(names, peers))
        sources = list(tiers_of(located))
        visit.read(visit.fetch(located, 60), memoryview(target := bytearray(len(sources) * layout(*share).size)))
    assert target == b"".join(content(name, *share) for name in names[: len(sources)])
    return sources


def test_any_share_is_put_together_from_the_shares_of_another_layout_on_other_nodes():
    with Node() as first, Node() as second, Node() as own:
        for heads in (range(3), range(3, 4)):
            save(first, NAMES[:5], range(2), heads)
            save(second, NAMES[:4], range(2, 4), heads)
        assert load(own, NAMES, peers=[first.endpoint]) == []
        wanted, both = (range(4), range(2, 4)), [first.endpoint, second.endpoint]
        assert load(own, NAMES, *wanted, peers=both) == [Tier.REMOTE] * 4
        assert load(own, NAMES, *wanted) == load(own, NAMES, range(3, 4), range(1)) == [Tier.HOST] * 4


@pytest.mark.parametrize("seed", range(10))
def test_shares_that_are_scattered_over_nodes_are_found_up_to_the_first_gap(seed):
    dice, halves = random.Random(seed), [(range(4), range(2)), (range(4), range(2, 4))]
    with Node() as own, Node() as first, Node() as second:
        gap, holders = dice.randrange(20, 40), {}
        for share in halves:
            holders[share] = dice.choices([own, first, second], [6, 1, 1], k=len(NAMES))
            holders[halves[0]][gap] = None
            for node in (own, first, second):
                save(node, [name for name, at in zip(NAMES, holders[share], strict=True) if at is node], *share)
        wanted = [Tier.HOST if each == (own, own) else Tier.REMOTE for each in zip(*holders.values(), strict=True)]
        assert load(own, NAMES, peers=[first.endpoint, second.endpoint]) == wanted[:gap]


def test_a_peer_is_asked_once_and_read_once_for_all_gaps(monkeypatch):
    calls, find, read = [], tiers.Peer.find, tiers.Peer.read
    monkeypatch.setattr(tiers.Peer, "find", lambda peer, names: calls.append(names) or find(peer, names))
    monkeypatch.setattr(
        tiers.Peer, "read", lambda peer, some, *rest: calls.append(len(some)) or read(peer, some, *rest)
    )
    with Node() as own, Node() as holder:
        save(holder, NAMES)
        save(own, NAMES[::2])
        assert load(own, NAMES, peers=[holder.endpoint]) == [Tier.HOST, Tier.REMOTE] * 20
    assert calls == [NAMES[1::2], 20]


def test_names_with_the_same_shares_are_located_together_whichever_rank_wrote_first():
    with Node() as node:
        for names, heads in [(NAMES[:3], range(2)), (NAMES[:6], range(2, 4)), (NAMES[3:6], range(2))]:
            save(node, names, range(4), heads)
        with Tiers(node.keys.public).visit(layout()) as visit:
            assert [each.names for each in visit.locate(NAMES)] == [NAMES[:6], NAMES[6:]]


def test_what_ranks_hold_alike_is_written_once():
    with Node() as node:
        assert save(node, NAMES[:3]) == NAMES[:3]
        assert save(node, NAMES[:5]) == NAMES[3:5]


def test_it_stays_within_its_limit_and_forgets_the_end_of_the_longest_unused_prefix():
    with Node(limit_bytes=10 * 12288) as node:
        save(node, NAMES[:6])
        save(node, NAMES[10:14])
        assert node.used_bytes == 10 * 12288
        load(node, NAMES[:6])
        save(node, NAMES[20:23])
        assert [len(load(node, NAMES[start:])) for start in (0, 10, 20)] == [6, 1, 3]
        assert len(save(node, NAMES[25:])) == 10
        assert node.used_bytes == 10 * 12288


def test_it_shrinks_to_a_lower_limit_with_no_save():
    with Node(limit_bytes=10 * 12288) as node:
        save(node, NAMES[:10])
        node.keep(HostCache(3 * 12288))
        wait_for(lambda: node.used_bytes == 3 * 12288)
        assert len(load(node, NAMES[:10])) == 3


def test_it_shrinks_when_its_node_is_short_of_memory(monkeypatch):
    monkeypatch.setattr(blocks, "_LOOK_S", -1)
    with Node(limit_bytes=40 * 12288) as node:
        save(node, NAMES[:20])
        monkeypatch.setattr(blocks, "available_memory", lambda: 5 * 12288)  # of the 10 that it leaves free
        save(node, NAMES[20:22])
        assert node.used_bytes == 15 * 12288


def test_a_block_that_is_half_written_is_never_found_and_takes_no_memory_once_its_rank_is_gone():
    with Node() as node:
        with pytest.raises(ZeroDivisionError), Tiers(node.keys.public).visit(layout()) as visit:
            visit._write = lambda data, offset: os.pwrite(visit._file, data, offset) and load(node, NAMES) == 1 / 0
            visit.write(NAMES[:2], lambda places: memoryview(content(NAMES[0]) * 2))
        wait_for(lambda: node.used_bytes == 0)
        assert load(node, NAMES) == []
        assert save(node, NAMES[:2]) == NAMES[:2]


def test_a_new_agent_takes_up_the_whole_blocks_and_frees_the_rest():
    with Node() as node:
        save(node, NAMES[:3])
        save(node, NAMES[:3], range(1), range(2))
        used = node.used_bytes
        with Tiers(node.keys.public).visit(layout()) as visit:
            (offset,) = visit._ask(Reserve(NAMES[3:4], layout().share, layout().size), list[int])
            visit._write(content(NAMES[3]), offset)
            node.restart_agent()
            assert load(node, NAMES) == [Tier.HOST] * 3
            assert node.used_bytes == used
            save(node, NAMES[3:5])
            visit._write(bytes(layout().size), offset)  # the old agent's writer comes late
        assert load(node, NAMES) == [Tier.HOST] * 5


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_block_that_is_evicted_while_it_is_read_is_not_used(is_remote):
    with Node(limit_bytes=2 * 12288) as holder, Node() as other:
        save(holder, NAMES[:2])
        node = other if is_remote else holder
        with Tiers(node.keys.public).visit(layout()) as visit, pytest.raises(FileNotFoundError):
            located = visit.locate(NAMES[:2], [holder.endpoint])
            save(holder, NAMES[2:3])
            visit.read(visit.fetch(located, 60), memoryview(bytearray(2 * layout().size)))
        assert load(other, NAMES) == []


def test_a_new_generation_empties_it_and_shuts_out_who_has_not_heard_of_that():
    with Node() as node, Node() as other:
        save(node, NAMES[:2])
        old = node.endpoint
        node.keep(HostCache(1 << 20, generation=1))
        assert (load(node, NAMES), node.used_bytes) == ([], 0)
        save(node, NAMES[:2])
        assert load(other, NAMES, peers=[old]) == []
        assert load(other, NAMES, peers=[node.endpoint]) == [Tier.REMOTE] * 2


def test_a_rank_keeps_its_connection_but_nothing_of_a_tier_that_is_emptied():
    with Node() as node:
        save(node, NAMES[:2])
        own = Tiers(node.keys.public)
        assert load(node, NAMES, own=own) == [Tier.HOST] * 2
        (channel,), old = own._idle, weakref.ref(node._tier._open[1])
        node.keep(HostCache(1 << 20, generation=1))
        wait_for(lambda: old() is None)
        assert load(node, NAMES, own=own) == [] and list(own._idle) == [channel]
        save(node, NAMES[:3])
        node.restart_agent()
        assert load(node, NAMES, own=own) == [Tier.HOST] * 3


def test_blocks_are_read_whole_in_whatever_order_they_lie(monkeypatch):
    monkeypatch.setattr(tiers, "_MOST_PARTS", 6)
    monkeypatch.setattr(tiers, "_READER_BYTES", 100_000)
    with Node() as node:
        save(node, NAMES[20:30] + NAMES[10:20][::-1] + NAMES[:10:2] + NAMES[1:10:2])
        assert len(load(node, NAMES)) == len(load(node, NAMES, range(2, 4), range(1, 3))) == 30


def test_a_stranger_gets_nothing_and_another_node_cannot_write():
    with Node() as node:
        save(node, NAMES[:1])
        address = "127.0.0.1", int(node.endpoint.url.rpartition(":")[2])
        with socket.create_connection(address) as connected, pytest.raises(ConnectionError):
            with contextlib.suppress(PermissionError):
                (channel := Channel(connected, 60)).greet(b"another deployment's", serves=False)
            channel.send(Find(NAMES[:1]))
            channel.receive(list)
        with socket.create_connection(address) as connected, pytest.raises(ConnectionError):
            (channel := Channel(connected, 60)).greet(node.endpoint.key, serves=False)
            channel.send(Reserve(NAMES[1:2], layout().share, 1))
            channel.receive(list)


def test_a_silent_peer_is_given_up_and_not_asked_again(monkeypatch):
    monkeypatch.setattr(tiers, "_PEER_S", 0.05)
    with Node() as node, socket.create_server(("127.0.0.1", 0)) as silent:
        save(node, NAMES[:1])
        own, peers = Tiers(node.keys.public), [Endpoint(url_of(*silent.getsockname()), b"")]
        assert load(node, NAMES, peers=peers, own=own) == load(node, NAMES, peers=peers, own=own) == [Tier.HOST]
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_ranks_of_one_node_fetch_a_block_once(monkeypatch):
    reads, read, results = [], tiers.Peer.read, []
    monkeypatch.setattr(tiers.Peer, "read", lambda peer, some, *rest: reads.extend(some) or read(peer, some, *rest))
    monkeypatch.setattr(blocks, "PENDING_S", 9)
    with Node() as holder, Node() as node:
        save(holder, NAMES)
        ranks = [
            threading.Thread(target=lambda: results.append(len(load(node, NAMES, peers=[holder.endpoint]))))
            for _ in range(4)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    assert (results, len(reads)) == ([len(NAMES)] * 4, len(NAMES))
