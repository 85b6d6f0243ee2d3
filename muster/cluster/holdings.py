"""GPUs held through Ray. Each has a placement group of its own, so any one can be let go.

Ray frees a driver's placement groups when that driver ends, however it ends. A detached deployment's outlive it.
"""

import contextlib
import logging
import secrets
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import ray
from ray.util.placement_group import (
    PlacementGroup,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from muster.cluster.nodes import Cluster, Member, describe_ray_error
from muster.cluster.placement import GpuKey
from muster.cluster.ray_internals import HEAD_RESOURCE

log = logging.getLogger(__name__)

_GRANT_S = 3  # a group that Ray has not placed this long after the one before has lost its GPU to someone else
_READ_S = 60
# The head has one unit of this, of which Ray's own services take thousandths. No two can hold over half of it.
_TURN = {HEAD_RESOURCE: 0.51}


@ray.remote(max_calls=0, max_retries=0, num_cpus=0, num_gpus=1)  # by default, Ray ends a worker after one GPU task
def _granted_gpu() -> str:
    return str(ray.get_runtime_context().get_accelerator_ids()["GPU"][0])


@contextlib.contextmanager
def turn(cluster: Cluster, patience_s: float) -> Iterator[None]:
    """Has launches on one cluster choose their GPUs one after another, lest each take a part of what both need.

    Past `patience_s` this goes ahead anyway. That may cost a retry, but Ray still grants no GPU twice.
    """
    group = placement_group([dict(_TURN)])
    try:
        deadline = time.monotonic() + patience_s
        while not group.wait(1) and time.monotonic() < deadline:
            cluster.check()
        yield
    finally:
        remove_placement_group(group)


class Holdings:
    """With an `owner`, its groups are named after that and outlive this process."""

    def __init__(self, owner: str | None = None) -> None:
        self._owner = owner
        self._held: dict[GpuKey, tuple[Member, PlacementGroup]] = {}
        self._pending: list[PlacementGroup] = []

    @property
    def keys(self) -> set[GpuKey]:
        return set(self._held)

    def take(self, counts: Mapping[Member, int]) -> None:
        """As many of these GPUs as Ray grants promptly. Which ones they are is known only afterwards."""
        asked = []
        for member, count in counts.items():
            for _ in range(count):
                lasting = {"name": f"{self._owner}/{secrets.token_hex(4)}", "lifetime": "detached"}
                options: dict[str, Any] = lasting if self._owner else {}
                self._pending.append(placement_group([{"GPU": 1}], bundle_label_selector=[member.selector], **options))
                asked.append((member, self._pending[-1]))
        self._identify(asked)

    def adopt(self, members: Sequence[Member]) -> None:
        """Takes over what an earlier process held for the same owner."""
        by_id, found = {member.id: member for member in members}, []
        for entry in _groups_of(self._owner):
            self._pending.append(get_placement_group(entry["name"]))
            if member := by_id.get(entry["bundles_to_node_id"].get(0)):
                found.append((member, self._pending[-1]))
        self._identify(found)

    def keep_on(self, members: Collection[Member]) -> None:
        """Lets go of what it held on nodes that have left, though they may be back under the same name."""
        self.keep_only([key for key, (member, _) in self._held.items() if member in members])

    def keep_only(self, wanted: Collection[GpuKey]) -> None:
        self._pending += [self._held.pop(key)[1] for key in list(self._held) if key not in wanted]
        while self._pending:
            remove_placement_group(self._pending[-1])
            self._pending.pop()

    def close(self) -> None:
        self.keep_only(())

    def _identify(self, asked: list[tuple[Member, PlacementGroup]]) -> None:
        reads, deadline = [], time.monotonic() + _GRANT_S
        for member, group in asked:
            if group.wait(max(0.05, deadline - time.monotonic())):
                strategy = PlacementGroupSchedulingStrategy(group, 0)
                reads.append((member, group, _granted_gpu.options(scheduling_strategy=strategy).remote()))
                deadline = max(deadline, time.monotonic() + _GRANT_S / 3)
        deadline = time.monotonic() + _READ_S
        for member, group, read in reads:
            try:
                device = ray.get(read, timeout=max(0.05, deadline - time.monotonic()))
            except ray.exceptions.RayError as error:
                log.warning("A GPU of %s was granted, but ran no task: %s", member.name, describe_ray_error(error))
            else:
                self._held[member.name, device] = member, group
                self._pending.remove(group)
        self.keep_only(self.keys)


def release_all(owner: str) -> None:
    for entry in _groups_of(owner):
        remove_placement_group(get_placement_group(entry["name"]))


def _groups_of(owner: str | None) -> list[dict[str, Any]]:
    entries = placement_group_table().values()
    return [each for each in entries if each["state"] != "REMOVED" and each["name"].startswith(f"{owner}/")]
