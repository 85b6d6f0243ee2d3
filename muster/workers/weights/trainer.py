"""Tensors that a trainer broadcasts, in a process group that is formed as SGLang forms it."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from muster.configs.wording import first_line, quoted
from muster.errors import ConfigError, DeploymentError
from muster.protocol.directives import JoinTrainer, ReceiveTensors
from muster.protocol.vitals import Vitals
from muster.workers.distributed.collectives import join_store

_ID_KEY = "0"  # under which torch's older NCCL backend publishes the id of a group's first communicator
_EAGER_S = 3  # for a trainer that connects as it makes its group to publish its id
_POLL_S = 0.01


class _Gloo:
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        self.backend: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.device = torch.device("cpu")

    def connect(self) -> None:
        pass


class _Nccl:
    """torch's older backend, which connects at its first broadcast.

    The one that is the default from torch 2.15 may connect as the group is made, and names its id otherwise.
    """

    def __init__(self, store: Any, name: str, rank: int, size: int, timeout: timedelta, device: torch.device) -> None:
        # Such a group has no watchdog, which would end this process when a broadcast fails. Its waits raise instead.
        with _variable("TORCH_NCCL_BLOCKING_WAIT", "1"):
            self.backend: Any = dist.ProcessGroupNCCL(store, rank, size, timeout)  # type: ignore[arg-type]
        self.device, self._store, self._timeout_s = device, store, timeout.total_seconds()
        self._newer_keys = [f"{prefix}/nccl_storekey_0" for prefix in (name, "nccl2")]
        self._has_id = self._await_id(min(_EAGER_S, self._timeout_s))

    def connect(self) -> None:
        self._has_id = self._has_id or self._await_id(self._timeout_s)
        if not self._has_id:
            raise RuntimeError(f"the trainer began no broadcast in {self._timeout_s:g} s")

    def _await_id(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            has_id = self._store.check([_ID_KEY])  # before the others, since a peer may be copying it from one
            for key in self._newer_keys:
                if self._store.check([key]):
                    self._store.set(_ID_KEY, self._store.get(key))
                    self.backend.eager_connect_single_device(self.device)
                    return True
            if has_id or time.monotonic() > deadline:
                return has_id
            time.sleep(_POLL_S)


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


class Trainers:
    """`place` is this rank's within its replica."""

    def __init__(self, device: torch.device, place: int, timeout_s: float, vitals: Vitals) -> None:
        self._device, self._place, self._vitals = device, place, vitals
        self._timeout = timedelta(seconds=timeout_s)
        self._groups: dict[str, _Gloo | _Nccl] = {}

    def join(self, weight_op: JoinTrainer) -> None:
        """In place of any group of that name."""
        device = torch.device("cpu") if weight_op.backend == "gloo" else self._device
        if weight_op.backend == "nccl" and device.type == "cpu":
            raise ConfigError("its ranks run on CPUs, so the backend must be gloo")
        self.leave(name := weight_op.group)
        rank, size = weight_op.first_rank + self._place, weight_op.size
        try:
            store: Any = join_store(weight_op.host, weight_op.port, size, self._timeout)
            for prefix in (name, f"{name}/", f"{device.type}/"):  # as the trainer's torch nests them
                store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
            if device.type == "cuda":
                self._groups[name] = _Nccl(store, name, rank, size, self._timeout, device)
            else:
                self._groups[name] = _Gloo(store, rank, size, self._timeout)
        except (RuntimeError, OSError, UnicodeError) as error:
            raise DeploymentError(
                f"no group was formed at {weight_op.host}:{weight_op.port}: {first_line(error)}"
            ) from None

    def leave(self, group: str) -> None:
        if joined := self._groups.pop(group, None):
            joined.backend.abort()

    def receive(self, weight_op: ReceiveTensors, take: Callable[[str, Tensor], None]) -> None:
        """Takes part in every broadcast, so that the trainer is not left waiting by an update that is refused."""
        if weight_op.group not in self._groups:
            raise ConfigError(f"it is in no group {quoted(weight_op.group)}; call /init_weights_update_group")
        group = self._groups[weight_op.group]
        for tensor in weight_op.tensors:
            try:
                arrived = torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype), device=group.device)
                group.connect()
                group.backend.broadcast(arrived.view(-1).view(torch.uint8), 0).wait(self._timeout)
            except RuntimeError as error:
                self.leave(weight_op.group)
                message = f"{tensor.name} did not arrive, so the group is left: {first_line(error)}"
                raise DeploymentError(message) from None
            take(tensor.name, arrived)
            self._vitals.done += 1
