"""Hardware that is described instead of probed: a cluster file, or a number of equal nodes."""

import functools
from pathlib import Path
from typing import Annotated

import msgspec

from muster.configs.documents import read_document
from muster.configs.fields import by_spelling, dashed, fields_of, read_fields
from muster.configs.gpus import GPUS, GpuName
from muster.configs.layout import MAX_RANKS
from muster.configs.section import GpuGib, Index
from muster.configs.wording import GIB, counted, quoted
from muster.errors import ConfigError
from muster.topology.inventory import Gpu, Inventory, Node

MAX_GPUS_PER_NODE = 1024


class _NodeEntry(msgspec.Struct, frozen=True, kw_only=True):
    name: str | None = None
    gpus: Annotated[int, msgspec.Meta(ge=0, le=MAX_GPUS_PER_NODE)]
    gpu: GpuName | None = None
    gpu_memory_gib: GpuGib | None = None
    nvlink: tuple[tuple[Index, ...], ...] = ()


_NODE_KEYS = by_spelling(fields_of(_NodeEntry))


def equal_nodes(count: int, gpus: int, gpu_memory_gib: float | None = None, gpu: GpuName | None = None) -> Inventory:
    if gpus > MAX_GPUS_PER_NODE or count * max(gpus, 1) > MAX_RANKS:
        raise ConfigError(
            f"{counted(count, 'node')} of {counted(gpus, 'GPU')} is past the limit of {MAX_RANKS:,} GPUs, "
            f"and {MAX_GPUS_PER_NODE:,} a node"
        )
    return tuple(Node(name=f"node{index}", gpus=_gpus(gpus, gpu, gpu_memory_gib, ())) for index in range(count))


def read_cluster(path: Path) -> Inventory:
    nodes: dict[str, Node] = {}
    total = 0
    for index, given in enumerate(_node_list(read_document(path), path)):
        where = f"{path}: nodes[{index}]"
        entry = _entry(given, where)
        name = entry.name or f"node{index}"
        if name in nodes:
            raise ConfigError(f"{where}: the name {quoted(name)} is repeated")
        total += entry.gpus
        if total > MAX_RANKS:
            raise ConfigError(f"{path}: more than the {MAX_RANKS:,} GPUs that muster plans for")
        nodes[name] = Node(name=name, gpus=_gpus(entry.gpus, entry.gpu, entry.gpu_memory_gib, entry.nvlink))
    return tuple(nodes.values())


def _node_list(document: object, path: Path) -> list[object]:
    if isinstance(document, dict):
        for key in document:
            if dashed(key) != "nodes":
                raise ConfigError(f"{path}: unknown key {quoted(key)}; a cluster file has only 'nodes'")
        if len(document) > 1:
            raise ConfigError(f"{path}: the key 'nodes' is repeated")
        listed = next(iter(document.values()), None)
        if isinstance(listed, list) and listed:
            return listed
    raise ConfigError(f"{path}: expected 'nodes' with a list of at least one node, such as nodes: [{{gpus: 8}}]")


def _entry(given: object, where: str) -> _NodeEntry:
    if not isinstance(given, dict):
        raise ConfigError(f"{where} must be a mapping, such as {{name: a, gpus: 8}}, not {quoted(given)}")
    values = read_fields(given, _NODE_KEYS, f"{where}: ")
    if "gpus" not in values:
        raise ConfigError(f"{where}: gpus is missing")
    entry = _NodeEntry(**values)
    linked: set[int] = set()
    for gpu in (gpu for group in entry.nvlink for gpu in group):
        if gpu >= entry.gpus:
            raise ConfigError(f"{where}: nvlink names GPU {gpu}, but the node has {counted(entry.gpus, 'GPU')}, from 0")
        if gpu in linked:
            raise ConfigError(f"{where}: nvlink names GPU {gpu} twice; GPUs that reach each other go in one group")
        linked.add(gpu)
    return entry


@functools.lru_cache(maxsize=64)  # equal nodes share one tuple
def _gpus(
    count: int, name: GpuName | None, memory_gib: float | None, nvlink: tuple[tuple[int, ...], ...]
) -> tuple[Gpu, ...]:
    groups = {gpu: number for number, group in enumerate(nvlink) for gpu in group}
    memory, capability = (GPUS[name].memory_mib << 20, GPUS[name].capability) if name else (None, None)
    if memory_gib is not None:
        memory = int(memory_gib * GIB)
    return tuple(
        Gpu(
            id=gpu, device=str(gpu), memory_bytes=memory, name=name, nvlink_group=groups.get(gpu), capability=capability
        )
        for gpu in range(count)
    )
