"""From the facts of some nodes: the address that each one uses, and its network variables."""

from collections.abc import Iterable, Mapping

from muster.cluster.environment import (
    NodeEnvironment,
    forwarded,
    launcher_variables,
    node_environment,
)
from muster.cluster.nodes import Cluster
from muster.cluster.placement import Site
from muster.cluster.survey import NodeFacts
from muster.errors import ConfigError
from muster.system.network import LOOPBACK, Interface, choose_interface, local_interfaces, resolve_host


class Sites:
    """Raises ConfigError when made, if a node lacks the interface to use."""

    def __init__(self, cluster: Cluster, nodes: Iterable[str], facts: Mapping[str, NodeFacts], nic: str | None) -> None:
        self._cluster, self._facts, self._nic = cluster, facts, nic
        self.interfaces: dict[str, Interface] = {
            node: choose_interface(node, facts[node].interfaces, facts[node].address, nic) for node in nodes
        }

    def on_node(self, node: str) -> NodeEnvironment:
        facts, pinned = self._facts[node], self._nic is not None or self._cluster.private is not None
        return node_environment(
            launcher_variables(), facts.variables, facts.interfaces, self.interfaces[node], pinned=pinned
        )

    def describe(self, node: str) -> Site:
        shared = forwarded()
        return Site(
            address=self.interfaces[node].address,
            variables={name: value for name, value in self.on_node(node).variables.items() if name not in shared},
            cpus=self._facts[node].node.cpus or 1,
            is_launchers=self._facts[node].address == resolve_host(self._cluster.own_address),
        )


def own_host(cluster: Cluster, nic: str | None) -> str:
    """Where other nodes reach this process: on --nic if this machine has it, else at its Ray address."""
    if cluster.private and nic is None:
        return LOOPBACK
    address = resolve_host(cluster.own_address)
    try:
        return choose_interface("of the driver", local_interfaces(), address, nic).address
    except ConfigError:
        return address
