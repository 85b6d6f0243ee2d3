"""The document that `muster health --json` prints: each node's and GPU's state, and the cluster's history."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from muster.cluster.history import unwell
from muster.diagnostics.check import TIMEOUT_S, Target, node_or_gap
from muster.diagnostics.examine import examine
from muster.diagnostics.health.signals import at_a_look
from muster.diagnostics.reach import Reach, ask
from muster.diagnostics.report import NodeReport, Record
from muster.protocol.health import Incident, PartState, Unwell

_SLACK_S = 5


class GpuHealth(Record, frozen=True, kw_only=True):
    gpu: str  # as nvidia-smi counts
    uuid: str | None = None
    name: str | None = None
    state: PartState = "ok"
    cause: Incident | None = None  # of that state
    readings: tuple[str, ...] = ()  # what is wrong with it now


class NodeHealth(Record, frozen=True, kw_only=True):
    name: str
    state: PartState
    cause: Incident | None
    drained: bool
    unread: str | None  # why its GPUs could not be read now
    gpus: tuple[GpuHealth, ...]


class Overview(Record, frozen=True, kw_only=True):
    schema: int = 1
    breaker_is_open: bool
    nodes: tuple[NodeHealth, ...]
    incidents: tuple[Incident, ...]  # oldest first


def take_overview(
    reach: Reach, targets: Mapping[str, Target], history: Sequence[Incident], drained: Collection[str]
) -> Overview:
    calls = {name: partial(examine, name, TIMEOUT_S, ["nvidia"]) for name in targets}
    nodes = [node_or_gap(name, answer) for name, answer in ask(reach, calls, TIMEOUT_S + _SLACK_S).items()]
    counts = {node.name: targets[node.name].ray_gpus or len(node.gpus) for node in nodes}
    return overview(nodes, counts, history, drained)


def overview(
    nodes: Sequence[NodeReport], counts: Mapping[str, int], history: Sequence[Incident], drained: Collection[str]
) -> Overview:
    """`counts` are the nodes' GPUs, as Ray has them. A node that is away is listed if anything is held against it."""
    parts = unwell(history, counts)
    uuids = {gpu.uuid for node in nodes for gpu in node.gpus}
    away = {each.incident.node for each in parts if each.incident.uuid not in uuids - {None}} - counts.keys()
    here = sorted(nodes, key=lambda node: node.name)
    rows = [_node(node, counts[node.name], parts, uuids, drained) for node in here]
    rows += [_node(NodeReport(name=name), 0, parts, uuids, drained) for name in sorted(away)]
    is_open = any(each.state == "suspect" for each in parts)
    return Overview(breaker_is_open=is_open, nodes=tuple(rows), incidents=tuple(history))


def _node(
    node: NodeReport, count: int, parts: Sequence[Unwell], uuids: Collection[str | None], drained: Collection[str]
) -> NodeHealth:
    by_part = {each.incident.part: each for each in parts}
    gpus = {str(number): GpuHealth(gpu=str(number)) for number in range(0 if node.gpus else count)}
    for gpu in node.gpus:
        found = by_part.get((gpu.uuid, None) if gpu.uuid else (node.name, str(gpu.index)))
        gpus[str(gpu.index)] = GpuHealth(
            gpu=str(gpu.index),
            uuid=gpu.uuid,
            name=gpu.name,
            state=found.state if found else "ok",
            cause=found.incident if found else None,
            readings=(*(detail for _, detail in at_a_look(gpu)), *gpu.slowed_by),
        )
    for each in parts:  # those that NVML does not show now
        cause = each.incident
        if cause.node == node.name and cause.gpu is not None and not (cause.uuid and cause.uuid in uuids):
            seen = gpus.get(cause.gpu)
            key = cause.gpu if seen is None or seen.uuid is None or cause.uuid is None else cause.uuid
            readings = seen.readings if seen and key == cause.gpu else ()
            gpus[key] = GpuHealth(gpu=cause.gpu, uuid=cause.uuid, state=each.state, cause=cause, readings=readings)
    own = by_part.get((node.name, None))
    unread = next((gap.reason for gap in node.gaps.values()), None if node.nvidia else "it is not in the cluster now")
    return NodeHealth(
        name=node.name,
        state=own.state if own else "ok",
        cause=own.incident if own else None,
        drained=node.name in drained,
        unread=unread,
        gpus=tuple(gpus.values()),
    )
