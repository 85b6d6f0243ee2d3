"""Ranks as Ray actors, on the GPUs that were reserved for them."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import ray

from muster.configs.geometry import Geometry
from muster.configs.settings import Settings
from muster.errors import PlanError
from muster.launcher.cluster.actor import Rank, RankProcess
from muster.launcher.cluster.environment import visible_devices
from muster.launcher.cluster.nodes import Cluster, Member, describe_ray_error
from muster.launcher.cluster.reservation import Reservation, gpu_keys
from muster.launcher.cluster.session import is_borrowed
from muster.launcher.cluster.sites import Sites
from muster.launcher.control.pool import Site
from muster.launcher.processes import ProcessState, end_processes, own_id, process_state, take_log
from muster.launcher.weights import layers_by_node
from muster.topology.plan import Plan
from muster.workers.messages import WorkerSpec

_EXIT_S = 30  # a process that holds much GPU memory takes a while to go
_RAYS_TURN_S = 3
_MOVE_S = 5  # requests are waiting, so a move takes what is free now

# Makes sure that these nodes have the files of these layers, and gives the checkpoint's folder on each.
Provision = Callable[[Mapping[Member, Collection[int]]], Mapping[str, str | None]]

_RankActor: Any = ray.remote(Rank)  # made once, since Ray stores each such class in the cluster for good


@dataclass
class _Running:
    actor: Any
    member: Member
    process: RankProcess | None = None


def _end_and_take_logs(processes: dict[int, RankProcess], wait_s: float) -> dict[int, str]:
    deadline = time.monotonic() + wait_s
    while time.monotonic() < deadline and any(process.identity.find() for process in processes.values()):
        time.sleep(0.01)
    end_processes([process.identity for process in processes.values()], _EXIT_S)
    return {rank: take_log(process.log_path) for rank, process in processes.items()}


async def _kill(actors: list[Any], timeout_s: float) -> None:
    def kill() -> None:
        for actor in actors:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.kill(actor)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):  # each kill waits for the head
            await asyncio.to_thread(kill)


class RayPool:
    def __init__(
        self,
        cluster: Cluster,
        reservation: Reservation,
        settings: Settings,
        geometry: Geometry,
        plan: Plan,
        provision: Provision,
    ) -> None:
        self._cluster, self._reservation, self._survey = cluster, reservation, reservation.survey
        self._settings, self._geometry, self._provision = settings, geometry, provision
        self._checkpoints: dict[str, str | None] = {}
        self._layers: dict[str, set[int]] = {}
        self._running: dict[int, _Running] = {}
        self._moving = asyncio.Lock()
        self._adopt(plan)
        self.controller_host = self._sites.driver_host

    def site(self, rank: int) -> Site:
        place = self.plan.ranks[rank]
        cuda_device = visible_devices(self.plan, place).index(place.gpu_device) if place.gpu_device else 0
        return Site(self._sites.interfaces[place.node].address, self._checkpoints[place.node], cuda_device)

    async def run(self, spec: WorkerSpec) -> str:
        place, private = self.plan.ranks[spec.rank], self._cluster.private
        options = self._reservation.placement(place, self.plan.ranks_per_gpu)
        actor = _RankActor.options(**options).remote(spec.rank, private.folder if private else None)
        running = self._running[spec.rank] = _Running(actor, self._survey.members[place.node])
        try:
            running.process = await actor.identify.remote()
            await actor.serve.remote(spec, self._sites.environment(place, visible_devices(self.plan, place)))
        except ray.exceptions.OutOfMemoryError:
            return "Ray killed it because its node ran out of memory"
        except ray.exceptions.RayError as error:
            if running.process is None:
                return f"it could not be started: {describe_ray_error(error)}"
            if isinstance(error, ray.exceptions.RayActorError):
                return f"its process (pid {running.process.identity.pid}) was killed or crashed"
            return describe_ray_error(error)
        return "it returned"

    async def inspect(self, rank: int, timeout_s: float) -> ProcessState | None:
        running = self._running[rank]
        try:
            async with asyncio.timeout(timeout_s):
                if running.process is None:
                    await self._cluster.submit(running.member, own_id)
                    return "busy"  # Ray is still starting it
                return await self._cluster.submit(running.member, process_state, running.process.identity)
        except (TimeoutError, ray.exceptions.RayError):
            return None

    async def stop(self, ranks: Collection[int], lost_nodes: Collection[str] = ()) -> dict[int, str]:
        by_node: dict[Member, dict[int, RankProcess]] = defaultdict(dict)
        stopping = {rank: self._running[rank] for rank in ranks if rank in self._running}
        for rank, running in stopping.items():
            if running.process is not None and running.member.name not in lost_nodes:
                by_node[running.member][rank] = running.process
        tails: dict[int, str] = {}
        actors = [running.actor for running in stopping.values()]
        # A program's own connection prints a paragraph on OOM kills for each worker that Ray did not end itself.
        if wait_s := _RAYS_TURN_S * is_borrowed():
            await _kill(actors, wait_s)

        async def stop_on(member: Member) -> None:
            if not await self.silent_nodes([member.name]):
                with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
                    async with asyncio.timeout(_EXIT_S + 5):
                        tails.update(await self._cluster.submit(member, _end_and_take_logs, by_node[member], wait_s))

        # A frozen actor ignores Ray's kill, and only its node's agent can tell when its GPU memory is free.
        await asyncio.gather(*map(stop_on, by_node))
        await _kill(actors, _EXIT_S)
        for rank in ranks:
            self._running.pop(rank, None)
        return tails

    async def silent_nodes(self, nodes: Collection[str]) -> set[str]:
        async def is_silent(node: str) -> bool:
            try:
                async with asyncio.timeout(self._settings.health.heartbeat_timeout):
                    await self._cluster.submit(self._survey.members[node], own_id)
            except (TimeoutError, ray.exceptions.RayError):
                return True
            return False

        silent = await asyncio.gather(*map(is_silent, nodes))
        return {node for node, verdict in zip(nodes, silent, strict=True) if verdict}

    async def move(self, dp_rank: int, nodes: Collection[str], gpus: Collection[tuple[str, int]]) -> None:
        async with self._moving:
            moving = asyncio.ensure_future(asyncio.to_thread(self._move, dp_rank, nodes, gpus))
            try:
                await asyncio.shield(moving)
            finally:  # if cancelled, it must not go on reserving after the reservation is closed
                await asyncio.gather(moving, return_exceptions=True)

    def _move(self, dp_rank: int, nodes: Collection[str], gpus: Collection[tuple[str, int]]) -> None:
        plan, layout = self.plan, self._settings.layout
        others = [place for place in plan.ranks if place.dp_rank != dp_rank]
        bad = {(node, gpu.device) for node, id in gpus for gpu in self._survey.facts[node].node.gpus if gpu.id == id}
        nnodes = None  # the fewest that will do
        if plan.device == "cpu":
            remaining = len(self._survey.hardware(nodes))
            if not remaining:
                raise PlanError("no node is left")
            nnodes = min(remaining, len({plan.ranks[rank].node for rank in plan.mesh.replica(dp_rank)}))
        alone = msgspec.structs.replace(
            layout, tp=plan.mesh.tp, pp=plan.mesh.pp, dp=1, nnodes=nnodes, device=plan.device
        )
        try:
            replica = self._reservation.acquire(
                msgspec.structs.replace(self._settings, layout=alone),
                self._geometry,
                timeout_s=_MOVE_S,
                without_nodes=nodes,
                without_gpus=bad | gpu_keys(others),
            )
            self._adopt(_with_replica(plan, dp_rank, replica))
        finally:
            # A bad GPU stays reserved, since Ray would hand it to the next that asks.
            self._reservation.keep_only(gpu_keys(self.plan.ranks) | bad)

    def _adopt(self, plan: Plan) -> None:
        sites = Sites(self._cluster, plan, self._survey.facts, self._settings.cluster.nic)
        layers = layers_by_node(plan.ranks)
        new = {self._survey.members[node]: own for node, own in layers.items() if own != self._layers.get(node)}
        self._checkpoints |= self._provision(new)
        self.plan, self._sites, self._layers = plan, sites, layers


def _with_replica(plan: Plan, dp_rank: int, replica: Plan) -> Plan:
    """`plan` with one replica's ranks where the one-replica plan `replica` has them."""
    places = list(plan.ranks)
    for rank, place in zip(plan.mesh.replica(dp_rank), replica.ranks, strict=True):
        places[rank] = msgspec.structs.replace(place, rank=rank, dp_rank=dp_rank)
    node_ranks = {node: number for number, node in enumerate(dict.fromkeys(place.node for place in places))}
    seen: Counter[str] = Counter()
    for rank, place in enumerate(places):
        places[rank] = msgspec.structs.replace(place, node_rank=node_ranks[place.node], local_rank=seen[place.node])
        seen[place.node] += 1
    return msgspec.structs.replace(plan, ranks=tuple(places))
