"""Which nodes keep a host tier, and where the others reach each."""

import zlib

import msgspec

from muster.configs.settings import Settings
from muster.launcher.controller.agents import Agents
from muster.launcher.controller.fleet import Fleet
from muster.launcher.controller.phases import ReplicaPhase
from muster.launcher.controller.state import State
from muster.protocol.agents import Port
from muster.protocol.blocks import PORT, HostCache, peer_key
from muster.protocol.wire import Endpoint, url_of
from muster.topology.host_cache import tier_limits

LINGER_S = 300  # after a node's last replica, so that its conversations' next turns still find their blocks


class _Kept(msgspec.Struct):
    address: str
    limit_bytes: int
    needed_at: float


class HostCaches:
    def __init__(self, state: State, agents: Agents, fleet: Fleet) -> None:
        self._state, self._agents, self._fleet = state, agents, fleet
        self._generation = 0
        self._kept: dict[str, _Kept] = {}  # by node

    def declare(self, now: float, wanted: Settings) -> None:
        """`wanted` are the settings that the deployment is moving to."""
        is_wanted = wanted.host_cache_gib(on_gpus=self._state.is_on_gpus)
        lingering = {
            node: kept
            for node, kept in self._kept.items()
            if is_wanted and now < kept.needed_at + LINGER_S and self._agents.is_heard(node)
        }
        placements = [each.placement for each in self._state.replicas if each.phase is not ReplicaPhase.GIVEN_UP]
        sites = {node: site for each in placements for node, site in each.sites.items()}
        limits = tier_limits(place for each in placements for place in each.plan.ranks)
        in_use = {node: _Kept(sites[node].address, limit, now) for node, limit in limits.items()}
        self._kept = lingering | in_use
        self._generation = generation = self._faults() if self._kept else 0
        for node, kept in self._kept.items():
            self._agents.keep_cache(
                node, HostCache(kept.limit_bytes, generation), Port(PORT, kept.address, listen=True)
            )

    def endpoints(self) -> dict[str, Endpoint]:
        """By node, of those that can be expected to answer."""
        agents, generation, endpoints = self._agents, self._generation, {}
        for node, kept in self._kept.items():
            if agents.is_heard(node) and isinstance(port := agents.port(node, PORT), int):
                key = self._state.agents[agents.key_of(node)].address.endpoint.key
                endpoints[node] = Endpoint(url_of(kept.address, port), peer_key(key, generation))
        return endpoints

    def _faults(self) -> int:
        """What is computed wrongly reaches later layers, other ranks and other nodes. So all tiers are emptied."""
        retired = {
            (each.node, each.gpu) for own in self._state.replicas for each in self._fleet.causes(own) if each.gpu
        }
        faults = self._state.gpu_evidence, sorted(retired), self._state.miscomputed
        return zlib.crc32(msgspec.msgpack.encode(faults, order="sorted"))
