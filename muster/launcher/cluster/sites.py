"""From a plan and the facts of its nodes: each rank's address, GPUs and environment."""

import os
from collections import Counter
from collections.abc import Mapping

from muster.errors import ConfigError
from muster.launcher.cluster.environment import (
    NodeEnvironment,
    device_environment,
    launcher_variables,
    node_environment,
)
from muster.launcher.cluster.nodes import Cluster
from muster.launcher.cluster.survey import NodeFacts
from muster.launcher.network import LOOPBACK, Interface, choose_interface, local_interfaces, resolve_host
from muster.topology.plan import Plan, RankPlan

_THREADS_BESIDE_A_GPU = 4


class Sites:
    """Raises ConfigError when made, if a node of the plan lacks the interface to use."""

    def __init__(self, cluster: Cluster, plan: Plan, facts: Mapping[str, NodeFacts], nic: str | None) -> None:
        self._cluster, self._plan, self._facts, self._nic = cluster, plan, facts, nic
        self._ranks_on = Counter(place.node for place in plan.ranks)
        self.interfaces: dict[str, Interface] = {
            node: choose_interface(node, facts[node].interfaces, facts[node].address, nic) for node in self._ranks_on
        }

    @property
    def driver_host(self) -> str:
        """Where the ranks reach this process: on --nic if this machine has it, else at its Ray address."""
        if self._cluster.private and self._nic is None:
            return LOOPBACK
        address = resolve_host(self._cluster.own_address)
        try:
            return choose_interface("of the driver", local_interfaces(), address, self._nic).address
        except ConfigError:
            return address

    def on_node(self, node: str) -> NodeEnvironment:
        facts, pinned = self._facts[node], self._nic is not None or self._cluster.private is not None
        return node_environment(
            launcher_variables(), facts.variables, facts.interfaces, self.interfaces[node], pinned=pinned
        )

    def environment(self, place: RankPlan, devices: list[str]) -> dict[str, str]:
        """`devices` are the GPUs that the rank may see."""
        facts = self._facts[place.node]
        threads = max(1, (facts.node.cpus or 1) // self._ranks_on[place.node])
        if place.gpu_device is not None:
            threads = min(threads, _THREADS_BESIDE_A_GPU)
        return {
            **self.on_node(place.node).variables,
            **device_environment(self._plan, place, devices),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads),
        }
