"""What a deployment's processes hold, and whether that has grown."""

import contextlib
import time
from collections.abc import Callable

import msgspec
import psutil

from muster.configs.wording import in_units
from muster.protocol.status import Status

_STILL_S, _SETTLE_S, _POLL_S = 3, 90, 0.5
# Ray opens and closes a few connections of its own as it pleases, and allocators keep some of what is freed.
_DESCRIPTOR_SLACK, _MEMORY_SLACK = 8, 0.05


class Usage(msgspec.Struct, frozen=True):
    """Of each node's watchdog and all below it."""

    processes: int
    descriptors: int
    memory_bytes: int  # less the ranks' and their spares': faults replace those, and their size depends on their work


def settled_usage(status: Callable[[], Status]) -> Usage:
    """Waits until it stands still, since a new controller starts its Ray after the deployment is well again."""
    deadline, still_at, first = time.monotonic() + _SETTLE_S, time.monotonic() + _STILL_S, _usage(status())
    while time.monotonic() < min(still_at, deadline):
        time.sleep(_POLL_S)
        now = _usage(status())
        moved = abs(now.memory_bytes - first.memory_bytes) > first.memory_bytes * _MEMORY_SLACK / 25
        if moved or (now.processes, now.descriptors) != (first.processes, first.descriptors):
            still_at, first = time.monotonic() + _STILL_S, now
    return first


def growth(before: Usage, after: Usage) -> list[str]:
    found = []
    if after.processes > before.processes:
        found.append(f"processes grew from {before.processes} to {after.processes}")
    if after.descriptors > before.descriptors + _DESCRIPTOR_SLACK:
        found.append(f"descriptors grew from {before.descriptors} to {after.descriptors}")
    if after.memory_bytes > before.memory_bytes * (1 + _MEMORY_SLACK):
        found.append(f"memory grew from {in_units(before.memory_bytes)} to {in_units(after.memory_bytes)}")
    return found


def _usage(status: Status) -> Usage:
    ranks, readings = {pid for rank in status.ranks for pid in (rank.pid, rank.spare_pid)}, []
    processes: set[psutil.Process] = set()
    for agent in status.agents:
        with contextlib.suppress(psutil.Error):
            watchdog = psutil.Process(psutil.Process(agent.pid).ppid())
            processes.update([watchdog], watchdog.children(recursive=True))
    for process in processes:
        with contextlib.suppress(psutil.Error):
            readings.append((process.num_fds(), 0 if process.pid in ranks else process.memory_info().rss))
    return Usage(len(readings), *map(sum, zip(*readings, strict=True)))
