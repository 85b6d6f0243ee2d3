"""What a node keeps between the rounds of a network test. These functions run on the node."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from muster.cluster.environment import node_environment, own_variables
from muster.diagnostics.fabric.task import CollectiveTask, RankResult
from muster.diagnostics.fabric.tcp import Responder
from muster.errors import ClusterError
from muster.system.children import Child, NoAnswer
from muster.system.masking import Masker
from muster.system.nccl import implied
from muster.system.network import LOOPBACK, Address, choose_interface, local_interfaces, resolve_host

REPORT_S = 8  # beyond a task's own limit, to end its ranks and tell of them

_TESTER = f"{__package__}.tester"  # named and not imported, since it imports torch
_LONGEST_IMPORT_S = 600

Key = tuple[bytes, str]  # the test's token, and the node


@dataclass
class _Peer:
    responder: Responder
    tester: Child | None
    port: int | None = None  # of the next task's store


_peers: dict[Key, _Peer] = {}


def open_peer(key: Key, ray_address: str | None, nic: str | None, environment: Mapping[str, str] | None) -> Address:
    """Listens where a rank would. With the launcher's `environment` for collectives, it also sets torch loading."""
    token, node = key
    interfaces = local_interfaces()
    interface = choose_interface(node, interfaces, resolve_host(ray_address or LOOPBACK), nic)
    peer = _peers[key] = _Peer(Responder(interface.address, token), None)
    if environment is not None:
        pinned = nic is not None or ray_address is None
        environment = node_environment(environment, own_variables(), interfaces, interface, pinned=pinned).variables
        environment |= implied({**os.environ, **environment})
        peer.tester = Child(_TESTER, interface.address, lifetime_s=_LONGEST_IMPORT_S, environment=environment)
    return peer.responder.address


def store_address(key: Key, timeout_s: float) -> Address:
    """Waits until the node is ready for a task."""
    peer = _peers[key]
    if peer.port is None:
        peer.port = _hear(peer, timeout_s)
    return Address(peer.responder.address.host, peer.port)


def run_task(key: Key, task: CollectiveTask) -> list[RankResult]:
    peer = _peers[key]
    assert peer.tester is not None and peer.port is not None
    peer.port = None
    peer.tester.send(task)
    results = msgspec.convert(_hear(peer, task.timeout_s + REPORT_S), list[RankResult])
    return list(map(Masker().record, results))


def close_peer(key: Key) -> None:
    if peer := _peers.pop(key, None):
        peer.responder.close()
        if peer.tester:
            peer.tester.close()


def _hear(peer: _Peer, timeout_s: float) -> Any:
    assert peer.tester is not None
    try:
        return peer.tester.receive(time.monotonic() + timeout_s)
    except NoAnswer as silence:
        raise ClusterError(Masker().text(str(silence))) from None
