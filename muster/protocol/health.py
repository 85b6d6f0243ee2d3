"""What is known against a node or a GPU: what an agent sees now, and what a cluster remembers."""

from typing import Literal

import msgspec

CLEARED = "cleared"  # the signal of an incident that closes the earlier ones of its part

Part = tuple[str, str | None]  # a GPU's UUID and None; or else a node, and its GPU if it is not meant whole
PartState = Literal["ok", "suspect", "retired"]  # a suspect would be retired, but for the breaker


class Alarm(msgspec.Struct, frozen=True):
    """A signal that an agent has seen lately."""

    signal: str  # a key of `diagnostics.health.signals.SIGNALS`
    detail: str  # as in "GPU 3 ..."
    time: float  # since the epoch: of its latest occurrence, or of the first sight of a state that lasts
    gpu: int | None = None  # as nvidia-smi counts; None is the node itself


class WatchedGpu(msgspec.Struct, frozen=True, array_like=True):
    index: int
    uuid: str
    instances: tuple[str, ...] = ()  # the UUIDs of its MIG instances

    def is_called(self, device: str) -> bool:
        """`device` is an entry of CUDA_VISIBLE_DEVICES."""
        return device == str(self.index) or any(each.startswith(device) for each in (self.uuid, *self.instances))


class NodeWatch(msgspec.Struct, frozen=True):
    gpus: tuple[WatchedGpu, ...] = ()
    alarms: tuple[Alarm, ...] = ()


class Incident(msgspec.Struct, frozen=True, kw_only=True):
    """An entry in a cluster's history, which never changes. A stored format: fields may be added, with defaults."""

    time: float
    node: str
    gpu: str | None = None  # as nvidia-smi counted it then, where the node has NVML; None is the node itself
    uuid: str | None = None
    signal: str
    detail: str
    retires: bool = False

    @property
    def part(self) -> Part:
        """A scheduler may give another GPU the same number in the next job, so a UUID comes first."""
        return (self.uuid, None) if self.uuid else (self.node, self.gpu)

    @property
    def name(self) -> str:
        """As commands take it."""
        return self.node if self.gpu is None else f"{self.node}:{self.gpu}"

    def describe(self) -> str:
        return f"Node {self.node} {self.detail}" if self.gpu is None else f"GPU {self.gpu} of {self.node} {self.detail}"


class Unwell(msgspec.Struct, frozen=True):
    """A part that is not well, with the incident that began that."""

    state: PartState
    incident: Incident
