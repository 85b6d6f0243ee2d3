"""What `muster status --all` shows: the nodes of a cluster, or this machine, and all that runs there."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import msgspec

from muster.errors import DeploymentError
from muster.launcher.registry.client import Client
from muster.launcher.registry.local import LocalRegistry
from muster.protocol.records import Entry, Record, Registry, entries
from muster.protocol.status import Kind, State, Status
from muster.topology.probe import local_node

_ASKED_AT_ONCE = 64


class NodeRow(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    gpus: int
    free_gpus: int
    drained: bool


class DeploymentRow(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    kind: Kind
    state: State | Literal["unknown", "killed"]
    detail: str
    model: str
    url: str
    host: str
    pid: int
    started: float
    detached: bool
    owner: str | None
    team: str | None = None
    revision: int | None = None
    change: str | None = None
    replicas: int = 0
    serving: int = 0  # replicas
    gpus: dict[str, int] = {}  # by the name of each node that has one of its ranks


class Census(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = 1
    nodes: list[NodeRow]
    deployments: list[DeploymentRow]  # oldest first
    ended: list[DeploymentRow]  # likewise


def take_census(registry: Registry) -> Census:
    known = entries(registry)
    with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:  # so that silent controllers are waited for together
        rows = list(pool.map(lambda entry: _ask(registry, entry), known))
    running = [(row, status) for row, status, runs in rows if runs]
    statuses = [status for _, status in running if status]
    return Census(
        nodes=[_this_machine(statuses)] if isinstance(registry, LocalRegistry) else _cluster_nodes(),
        deployments=[row for row, _ in running],
        ended=[row for row, _, runs in rows if not runs],
    )


def as_recorded(record: Record) -> dict[str, Any]:
    fields = ("name", "model", "url", "host", "pid", "started", "kind", "detached", "owner")
    return {field: getattr(record, field) for field in fields}


def _ask(registry: Registry, entry: Entry) -> tuple[DeploymentRow, Status | None, bool]:
    """The last is whether it runs."""
    recorded = as_recorded(entry.record)
    with contextlib.closing(Client(registry, entry)) as client:
        try:
            status = client.status()
        except DeploymentError as error:
            row = DeploymentRow(**recorded, state="unknown" if client.running else "killed", detail=str(error))
            return row, None, client.running
    places = _places(status) if client.running else set()
    recorded["model"] = status.model  # an update may have changed it
    row = DeploymentRow(
        **recorded,
        state=status.state,
        detail=status.detail,
        team=status.team,
        revision=status.revision,
        change=status.change,
        replicas=len(status.replicas),
        serving=sum(replica.state == "serving" for replica in status.replicas),
        gpus={node: sum(at == node and gpu is not None for at, gpu in places) for node in sorted(dict(places))},
    )
    return row, status, client.running


def _places(status: Status) -> set[tuple[str, str | None]]:
    """Each rank's node and GPU. A replica that is given up holds none."""
    given_up = {replica.id for replica in status.replicas if replica.state == "failed"}
    return {(rank.node, rank.gpu_device) for rank in status.ranks if rank.replica not in given_up}


def _this_machine(statuses: Sequence[Status]) -> NodeRow:
    """No Ray knows of all that runs here, so a GPU is free if no rank has it."""
    node = local_node()
    held = {gpu for status in statuses for at, gpu in _places(status) if at.partition("@")[0] == node.name}
    return NodeRow(
        name=node.name,
        gpus=len(node.gpus),
        free_gpus=sum(gpu.device not in held for gpu in node.gpus),
        drained=any(node.name in status.drained for status in statuses),
    )


def _cluster_nodes() -> list[NodeRow]:
    from muster.cluster.draining import drained_nodes  # these import Ray
    from muster.cluster.nodes import Cluster
    from muster.cluster.ray_internals import free_gpus_by_node_id

    cluster = Cluster(None)
    free, drained = free_gpus_by_node_id(), drained_nodes(cluster)
    return [
        NodeRow(name=each.name, gpus=each.gpus, free_gpus=int(free.get(each.id, 0)), drained=each.name in drained)
        for each in cluster.members()
    ]
