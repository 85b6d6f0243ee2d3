"""One network test, as its driver holds it."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Self, TypeVar

from muster.diagnostics.fabric import peer, tcp
from muster.diagnostics.fabric.rounds import Group, Pair
from muster.diagnostics.fabric.task import CollectiveTask, RankResult
from muster.diagnostics.reach import Answers, Reach, ask
from muster.diagnostics.report import Link
from muster.errors import MusterError
from muster.system.network import Address

T = TypeVar("T")

Devices = Mapping[str, tuple[str | None, ...]]  # each node's ranks, as in a CollectiveTask

_SLACK_S = 6  # for a call to get to a node and back
_CLOSE_S = 2


class Session:
    """Making one only sets the nodes going. A node that fails at any point is listed in `lost` and left alone."""

    def __init__(
        self,
        reach: Reach,
        ray_addresses: Mapping[str, str | None],
        nic: str | None,
        environments: Mapping[str, Mapping[str, str]],
    ) -> None:
        """`environments` has an entry for each node that may take part in a collective."""
        self.token = secrets.token_bytes(16)
        self.addresses: dict[str, Address] = {}
        self.lost: dict[str, str] = {}
        self._reach = reach
        self._opening = reach.start(
            {
                node: partial(peer.open_peer, (self.token, node), address, nic, environments.get(node))
                for node, address in ray_addresses.items()
            }
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        nodes = [*self.addresses] or [*self._opening(0)]
        ask(self._reach, {node: partial(peer.close_peer, (self.token, node)) for node in nodes}, _CLOSE_S)

    @property
    def nodes(self) -> list[str]:
        return [node for node in self.addresses if node not in self.lost]

    def await_peers(self, timeout_s: float) -> None:
        self.addresses = self._sift(self._opening(timeout_s))

    def leave_out(self, node: str) -> None:
        """For a node whose failure has been told already."""
        self.addresses.pop(node, None)
        self.lost.pop(node, None)

    def try_links(self, targets: Mapping[str, Mapping[str, Address]]) -> list[Link]:
        """From each node to its `targets`, all in one round."""
        calls = {node: partial(tcp.try_links, node, others, self.token) for node, others in targets.items() if others}
        batches = 1 + max(map(len, targets.values()), default=0) // tcp.AT_ONCE
        answers = self._sift(ask(self._reach, calls, 2 * tcp.PATIENCE_S * batches + _SLACK_S))
        return [link for links in answers.values() for link in links if link.target not in self.lost]

    def measure_links(self, pairs: Collection[Pair]) -> list[Link]:
        """From the first of each pair to the second."""
        calls = {
            source: partial(tcp.measure_link, source, target, self.addresses[target], self.token)
            for source, target in pairs
            if not {source, target} & self.lost.keys()
        }
        return list(self._sift(ask(self._reach, calls, 2 * tcp.PATIENCE_S + _SLACK_S)).values())

    def await_testers(self, nodes: Collection[str], timeout_s: float) -> Answers[Address]:
        calls = {node: partial(peer.store_address, (self.token, node), timeout_s) for node in nodes}
        return ask(self._reach, calls, timeout_s + _SLACK_S)

    def run_tasks(
        self,
        groups: Sequence[Group],
        devices: Devices,
        timeout_s: float,
        *,
        measure: bool = False,
        compare: bool = False,
    ) -> Answers[list[RankResult]]:
        """A collective in each group, all at once. A group with a node that is not ready does not start."""
        stores = self.await_testers([node for group in groups for node in group], _SLACK_S)
        calls = {}
        for group in groups:
            store, world, first = stores[group[0]], sum(len(devices[node]) for node in group), 0
            if isinstance(store, Address) and all(isinstance(stores[node], Address) for node in group):
                for node in group:
                    task = CollectiveTask(
                        store=store,
                        first_rank=first,
                        world=world,
                        devices=devices[node],
                        measure=measure,
                        compare=compare,
                        timeout_s=timeout_s,
                    )
                    calls[node] = partial(peer.run_task, (self.token, node), task)
                    first += len(devices[node])
        unready = {node: answer for node, answer in stores.items() if isinstance(answer, MusterError)}
        return {**ask(self._reach, calls, timeout_s + peer.REPORT_S + _SLACK_S), **unready}

    def _sift(self, answers: Answers[T]) -> dict[str, T]:
        self.lost |= {node: str(answer) for node, answer in answers.items() if isinstance(answer, MusterError)}
        return {node: answer for node, answer in answers.items() if not isinstance(answer, MusterError)}
