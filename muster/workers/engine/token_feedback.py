"""How the other stages of a pipeline learn what the last one sampled: from device to device, beside their work."""

from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from muster.workers.distributed.collectives import Communicator


class _Message(NamedTuple):
    rows: frozenset[int]
    content: Tensor  # [rows, 1 + a cursor]: each row's number, and its new cursor
    wait: Callable[[], None]


class TokenFeedback:
    def __init__(self, peers: Communicator, cursors: Tensor) -> None:
        self._peers, self._cursors = peers, cursors
        self._sends = peers.pp_rank == peers.pp - 1
        self._pending: deque[_Message] = deque()

    def post(self, rows: list[int], device_rows: Tensor) -> None:
        """Every stage calls this after a step that samples for `rows`. It waits for nothing."""
        if self._sends:
            content = torch.cat([device_rows[:, None], self._cursors[device_rows]], 1)
        else:
            content = self._cursors.new_empty(len(rows), 1 + self._cursors.shape[1])
        self._pending.append(_Message(frozenset(rows), content, self._peers.send_back(content)))

    def collect(self, rows: Collection[int]) -> None:
        """Brings the cursors of `rows` up to date. It waits for no later step, which another stage may be running."""
        pending = self._pending
        while len(pending) > self._peers.pp or (not self._sends and any(not m.rows.isdisjoint(rows) for m in pending)):
            _, content, wait = pending.popleft()
            wait()
            if not self._sends:
                self._cursors[content[:, 0]] = content[:, 1:]
