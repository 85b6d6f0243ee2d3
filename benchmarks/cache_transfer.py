"""The rates of the host tier: into it, out of it, and between two nodes beside a plain socket's.

sudo python -m benchmarks.cache_transfer [MIB]

The nodes are network namespaces of this machine, so the figures show what its cores can do, and not a network.
A block is a page of one of DeepSeek-V3.2's two stages.
"""

import contextlib
import multiprocessing
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from muster.protocol.blocks import HostCache
from muster.topology.caches import Kept
from muster.workers.cache.layout import Layout
from muster.workers.cache.located import names_of
from muster.workers.cache.tiers import Tiers
from tests.support.namespaces import Host, Network
from tests.support.tiers import Node

LAYOUT = Layout("pages", [(Kept("pages", range(1), 64 * 788),)] * 30, range(30))
PIECE = (64 << 20) // LAYOUT.size  # blocks, as a rank saves or fetches them
REPEATS = 5


def pieces(count: int) -> list[list[bytes]]:
    return [[b"%16d%16d" % (piece, block) for block in range(PIECE)] for piece in range(count)]


def rate(work: Callable[[], object], count: int, emptied: Node | None = None) -> str:
    rates = []
    for repeat in range(1 + REPEATS):  # the first touches memory that a virtual machine may not have yet
        if emptied:
            emptied.keep(HostCache(emptied.wanted.limit_bytes, 1 + repeat))
        began = time.perf_counter()
        work()
        rates.append(count * PIECE * LAYOUT.size / (time.perf_counter() - began) / 1e9)
    del rates[0]
    return f"{statistics.median(rates):.2f} GB/s ({min(rates):.2f} to {max(rates):.2f})"


def hold(host: Host, count: int, pipe: Connection) -> None:
    """The node that has the blocks."""
    content = memoryview(os.urandom(PIECE * LAYOUT.size))
    with host.network(), Node(1 << 40, host.address) as node, socket.create_server((host.address, 0)) as plain:

        def save() -> None:
            with Tiers(node.keys.public).visit(LAYOUT) as visit:
                for names in pieces(count):
                    visit.write(names, lambda places: content)

        pipe.send((rate(save, count, node), node.endpoint, plain.getsockname()))
        for _ in range(1 + REPEATS):
            with plain.accept()[0] as receiver:
                for _ in range(count):
                    receiver.sendall(content)
        pipe.recv()


def main(mib: str = "512") -> None:
    count, buffer = max(1, int(mib) // 64), memoryview(bytearray(PIECE * LAYOUT.size))
    ours, theirs = multiprocessing.Pipe()
    with contextlib.closing(Network(2)) as network:
        holder = multiprocessing.get_context("fork").Process(target=hold, args=(network[0], count, theirs), daemon=True)
        holder.start()
        saving, endpoint, plain = ours.recv()
        with network[1].network(), Node(1 << 40, network[1].address) as node:
            tiers = Tiers(node.keys.public)

            def receive() -> None:
                with socket.create_connection(plain, 60) as sender:
                    while sender.recv_into(buffer):
                        pass

            def load() -> None:
                with tiers.visit(LAYOUT) as visit:
                    for names in pieces(count):
                        here = visit.fetch(visit.locate(names, [endpoint]), 60)
                        assert names_of(here) == names
                        visit.read(here, buffer)

            print(f"from a rank's buffer into its node's tier: {saving}")
            print(f"a plain socket between the nodes: {rate(receive, count)}")
            print(f"from the other node's tier, through its own, into a rank's buffer: {rate(load, count, node)}")
            print(f"from its own node's tier into a rank's buffer: {rate(load, count)}")
        ours.send(None)
        holder.join(60)


if __name__ == "__main__":
    main(*sys.argv[1:])
