"""Tensors that a trainer broadcasts, in a process group that is formed as SGLang forms it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from muster.configs.checkpoint_files import (
    EMBEDDING,
    HEAD,
    PACKED,
    folds_into,
    is_needless,
    is_quantized,
    scale_suffix,
    stored_name,
)
from muster.configs.geometry import Geometry
from muster.configs.wording import first_line, quoted
from muster.errors import ConfigError, DeploymentError, ModelError
from muster.protocol.directives import JoinTrainer, ReceiveTensors, SentTensor
from muster.protocol.vitals import Vitals
from muster.workers.distributed.collectives import join_store
from muster.workers.weights.loader import Loader, Read


class Trainers:
    """`place` is this rank's within its replica."""

    def __init__(self, device: torch.device, place: int, timeout_s: float, vitals: Vitals) -> None:
        self._device, self._place, self._vitals = device, place, vitals
        self._timeout = timedelta(seconds=timeout_s)
        self._groups: dict[str, tuple[Any, torch.device]] = {}  # each with where its tensors arrive

    def join(self, weight_op: JoinTrainer) -> None:
        """In place of any group of that name."""
        device = torch.device("cpu") if weight_op.backend == "gloo" else self._device
        if weight_op.backend == "nccl" and device.type == "cpu":
            raise ConfigError("its ranks run on CPUs, so the backend must be gloo")
        self.leave(weight_op.group)
        rank, size = weight_op.first_rank + self._place, weight_op.size
        try:
            store: Any = join_store(weight_op.host, weight_op.port, size, self._timeout)
            for prefix in (
                weight_op.group,
                f"{weight_op.group}/",
                f"{device.type}/",
            ):  # as the trainer's torch nests them
                store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
            kind = getattr(dist, "ProcessGroupNCCL" if device.type == "cuda" else "ProcessGroupGloo")
            self._groups[weight_op.group] = kind(store, rank, size, self._timeout), device
        except (RuntimeError, OSError, UnicodeError) as error:
            raise DeploymentError(
                f"no group was formed at {weight_op.host}:{weight_op.port}: {first_line(error)}"
            ) from None

    def leave(self, group: str) -> None:
        if joined := self._groups.pop(group, None):
            joined[0].abort()

    def receive(self, weight_op: ReceiveTensors, take: Callable[[str, Tensor], None]) -> None:
        """Takes part in every broadcast, so that the trainer is not left waiting by an update that is refused."""
        if weight_op.group not in self._groups:
            raise ConfigError(f"it is in no group {quoted(weight_op.group)}; call /init_weights_update_group")
        group, device = self._groups[weight_op.group]
        for tensor in weight_op.tensors:
            try:
                arrived = torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype), device=device)
                group.broadcast(arrived.view(-1).view(torch.uint8), 0).wait(self._timeout)
            except RuntimeError as error:
                self.leave(weight_op.group)
                message = f"{tensor.name} did not arrive, so the group is left: {first_line(error)}"
                raise DeploymentError(message) from None
            take(tensor.name, arrived)
            self._vitals.done += 1


class Sent:
    """A source of the parts that a rank needs of some tensors. They wait on the host until all ranks have theirs."""

    waits = False

    def __init__(self, tensors: Sequence[SentTensor], geometry: Geometry, loader: Loader) -> None:
        self._geometry, self._stored = geometry, partial(stored_name, geometry)
        self.token_modules, self.scale_suffix = loader.token_modules, scale_suffix(geometry)
        self._check_finite = loader.check_finite
        self._tensors = {tensor.name: tensor for tensor in tensors}
        self._dtypes = {tensor.name: tensor.dtype for tensor in tensors}
        sent = {name.removesuffix(PACKED) for name in self._tensors}
        self._names = [name for name in loader.names if self._stored(name) in sent]
        self._reads: dict[str, list[Read]] = defaultdict(list)
        self._parts: dict[Read, Tensor] = {}
        self._error: ModelError | None = None
        try:
            for read in loader.checked_reads(self, self._names):
                self._reads[self._stored(read.name)].append(read)
        except ModelError as error:
            self._error = error

    def keep(self, name: str, tensor: Tensor) -> None:
        try:
            for read in self._reads.get(name, ()):
                rows = tensor.view(read.shape[0], -1)[read.rows.start : read.rows.stop]
                self._check_finite(name, part := rows[:, read.columns.start : read.columns.stop])
                self._parts[read] = part.to("cpu", copy=True)
        except ModelError as error:
            self._error = self._error or error

    def names(self) -> list[str]:
        """Those for the loader. Raises ModelError if they do not suit it."""
        if self._error is not None:
            raise self._error
        return self._names

    def unread(self) -> tuple[str, ...]:
        """A tied matrix is sent under both of its names."""
        pair = {self._stored(f"{module}.weight") for module in (EMBEDDING, HEAD)}
        is_tied = len(set(self.token_modules)) == 1 and not pair.isdisjoint(self._reads)
        unread = (name for name in self._tensors if name not in self._reads and not (is_tied and name in pair))
        return tuple(name for name in unread if not is_needless(self._geometry, name))

    def is_quantized(self, name: str) -> bool:
        return is_quantized(self._geometry, self._stored(name), self._dtypes.get, "float8_e4m3fn")

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if (tensor := self._tensors.get(self._stored(name))) is None:
            raise ModelError(f"{name} must be sent in the same update as the tensor that it scales")
        if (tensor.dtype == "int32") != name.endswith(PACKED):
            raise ModelError(f"{name} is sent as {tensor.dtype}; packed INT4 weights are int32, and no others are")
        if not folds_into(tensor.shape, shape):
            raise ModelError(f"{name} is sent with shape {list(tensor.shape)}, but the model has {list(shape)}")

    def read(self, name: str, shape: tuple[int, ...], rows: range, columns: range) -> Tensor:
        return self._parts[Read(name, shape, rows, columns)]

    def finish(self) -> list[str]:
        return []
