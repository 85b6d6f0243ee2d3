"""From settings to a cluster, be it joined, formed or private. Ray is imported only when it is needed."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from muster.cluster.forming.leader import RollCall
from muster.cluster.forming.roster import find_roster, shared_token, with_nnodes
from muster.cluster.placement import all_keys, idle
from muster.cluster.private import OwnNode, PrivateRay
from muster.cluster.ray_node import NodeSpec
from muster.cluster.session import already_connected, shared_address
from muster.configs.geometry import Geometry
from muster.configs.settings import Settings
from muster.errors import ConfigError
from muster.topology.inventory import Inventory
from muster.topology.plan import Plan
from muster.topology.planner import make_plan
from muster.topology.pools import with_prefill
from muster.topology.probe import local_node

if TYPE_CHECKING:
    from muster.cluster.nodes import Cluster
    from muster.cluster.reservation import Reservation


class Grant(NamedTuple):
    cluster: "Cluster"
    reservation: "Reservation"
    plan: Plan


class ClusterAccess:
    """Call `begin`, do other work while Ray starts, `open` it, and `dismiss` and `close` in the end.

    Followers outlive node 0 for the sake of the detached deployment that `outlived_by` names.
    """

    def __init__(self, settings: Settings, outlived_by: str | None = None) -> None:
        self.settings, self._outlived_by = with_nnodes(settings), outlived_by
        self._roster = find_roster(settings)
        self._address = None if self._roster else shared_address(settings.cluster)
        self._own: OwnNode | None = None
        self._roll_call: RollCall | None = None
        self._joined = False
        self.on_this_machine = self._roster is None and self._address is None
        if self._roster is not None:
            if self._roster.node_rank:
                raise ConfigError(
                    f"this is node {self._roster.node_rank} of {self._roster.nnodes}, which only lends its hardware to "
                    "node 0. Run `muster launch` on it, or set nnodes to 1 for a deployment of its own"
                )
            if already_connected():
                raise ConfigError("this process is connected to a Ray cluster, so it cannot form another")
            self._token = shared_token()
        elif self.on_this_machine:
            if (nnodes := settings.layout.nnodes or 1) > 1:
                raise ConfigError(
                    f"--nnodes {nnodes} needs a cluster: name one with --address, or run this command on every node "
                    "with --node-rank and --dist-init-addr"
                )
            self._node = local_node()

    def check_fit(self, geometry: Geometry | None) -> None:
        """Refuses a layout that this machine cannot hold, before Ray starts."""
        if self.on_this_machine:
            make_plan(self.settings, (self._node,), geometry)

    def plan_when_idle(self, geometry: Geometry | None) -> Plan | None:
        """Refuses a layout that would not fit even if all GPUs were free. None where an autoscaler may add some."""
        if self.on_this_machine:
            return with_prefill(self.settings, idle((self._node,)), partial(make_plan, geometry=geometry))
        if self._address is None:
            raise ConfigError("this Slurm step would form a cluster; start Ray on its nodes, and give that address")
        from muster.cluster.nodes import open_cluster
        from muster.cluster.reservation import Reservation
        from muster.cluster.scale_up import may_supply

        with open_cluster(self._address) as cluster:
            if may_supply(cluster, self.settings):
                return None
            reservation = Reservation(cluster, real_gpus_only=True)
            whole = (
                reservation.survey.hardware_for(self.settings, geometry)
                if self.settings.scaling.prefill_replicas
                else ()
            )

            def plan(settings: Settings, nodes: Inventory) -> Plan:
                taken = all_keys(whole) - all_keys(nodes)
                return reservation.acquire(settings, geometry, timeout_s=0, without_gpus=taken, dry_run=True)

            return with_prefill(self.settings, whole, plan)

    def begin(self) -> None:
        timeout_s = self.settings.cluster.cluster_timeout
        if self._roster is not None:
            self._roll_call = RollCall(self._roster, self._token, timeout_s, self._outlived_by)
            self._own = OwnNode(self._token, timeout_s)
        elif self.on_this_machine:
            self._own = PrivateRay(len(self._node.gpus), timeout_s)

    @property
    def forms_cluster(self) -> bool:
        return self._roster is not None

    @property
    def starts_ray(self) -> bool:
        return self._address is None

    @contextlib.contextmanager
    def open(
        self, announce: Callable[[str], None], interrupted: threading.Event, *, former_host: str | None = None
    ) -> Iterator["Cluster"]:
        """`former_host` is this node's address in a cluster that it formed before, whose nodes join as they call."""
        if self._roll_call is not None:
            assert self._own is not None
            host = former_host or self._roll_call.gather(announce)
            announce(f"starting Ray at {host}")
            self._own.start(NodeSpec(gpus=len(local_node().gpus), host=host, node_rank=0))
            self._roll_call.assemble(self._own.address(), announce, wait=former_host is None)
        else:
            announce("starting a private Ray" if self._own else f"joining Ray at {self._address}")
        from muster.cluster.nodes import open_cluster

        target = self._own or self._address
        assert target is not None
        with open_cluster(target, interrupted) as cluster:
            self._joined = True
            yield cluster

    def dismiss(self, status: int, reason: str) -> None:
        """Followers exit with `status`."""
        if (roll_call := self._roll_call) is not None:
            roll_call.dismiss(status, reason)

    def close(self, *, force: bool = False) -> None:
        """Once joined, muster's own Ray ends with the last session on it, unless it is forced to now."""
        if self._own is not None and (force or not self._joined):
            self._own.close()
