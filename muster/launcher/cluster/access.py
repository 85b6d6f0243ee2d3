"""From settings to reserved hardware, on whichever cluster they name. Ray is imported only when it is needed.

A command first calls `follow`. Where that returns None, it goes on to a `ClusterAccess`.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from muster.configs.geometry import Geometry
from muster.configs.settings import Settings
from muster.errors import ConfigError, MusterError
from muster.launcher.cli.signals import stop_signals
from muster.launcher.cluster.forming.follower import Follower
from muster.launcher.cluster.forming.leader import RollCall
from muster.launcher.cluster.forming.roster import find_roster, shared_token
from muster.launcher.cluster.keeper import NodeSpec
from muster.launcher.cluster.private import OwnNode, PrivateRay
from muster.launcher.cluster.session import already_connected, shared_address
from muster.topology.plan import Plan
from muster.topology.planner import make_plan
from muster.topology.probe import local_node

if TYPE_CHECKING:
    from muster.launcher.cluster.nodes import Cluster
    from muster.launcher.cluster.reservation import Reservation

_STOP_S = 10  # what node 0 may need after its last request


class Grant(NamedTuple):
    cluster: "Cluster"
    reservation: "Reservation"
    plan: Plan


def follow(settings: Settings) -> int | None:
    """With a --node-rank above 0, given or from Slurm: lends this node to node 0, and returns the status to exit with.

    Anywhere else it returns None at once. Call it in the main thread, as it handles the signals meanwhile.
    """
    if (roster := find_roster(settings)) is None or roster.node_rank == 0:
        return None
    follower = Follower(roster, shared_token(), settings.cluster.cluster_timeout)
    with stop_signals() as signals:
        signals.on_sigterm = lambda: follower.leave_within(settings.health.drain_timeout + _STOP_S)
        return follower.run()


class ClusterAccess:
    """Call `begin`, do other work while Ray starts, use `reserve`, and `close` in the end.

    With a model, the plan uses only GPUs that NVML can see. Without one it may use logical GPUs, and warns of them.
    """

    def __init__(self, settings: Settings, geometry: Geometry | None) -> None:
        self._settings, self._geometry = settings, geometry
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
            self._settings = replace(settings, layout=replace(settings.layout, nnodes=self._roster.nnodes))
        elif self.on_this_machine:
            if (nnodes := settings.layout.nnodes or 1) > 1:
                raise ConfigError(
                    f"--nnodes {nnodes} needs a cluster: name one with --address, or run this command on every node "
                    "with --node-rank and --dist-init-addr"
                )
            self._node = local_node()
            make_plan(settings, (self._node,), geometry)  # a layout that cannot fit is refused before Ray starts

    def begin(self) -> None:
        if self._roster is not None:
            self._roll_call = RollCall(self._roster, self._token, self._settings.cluster.cluster_timeout)
            self._own = OwnNode(self._token, self._settings.cluster.cluster_timeout)
        elif self.on_this_machine:
            self._own = PrivateRay(len(self._node.gpus), self._settings.cluster.cluster_timeout)

    @contextlib.contextmanager
    def reserve(self, announce: Callable[[str], None]) -> Iterator[Grant]:
        if self._roll_call is not None:
            self._form(self._roll_call, announce)
        else:
            announce("starting a private Ray" if self._own else f"joining Ray at {self._address}")
        from muster.launcher.cluster.nodes import open_cluster
        from muster.launcher.cluster.reservation import Reservation, gpu_keys
        from muster.launcher.cluster.scale_up import await_gpus

        target, settings = self._own or self._address, self._settings
        assert target is not None
        with open_cluster(target) as cluster:
            self._joined = True
            await_gpus(cluster, settings, announce)
            with contextlib.closing(Reservation(cluster, real_gpus_only=self._geometry is not None)) as reservation:
                announce("planning and reserving")
                plan = reservation.acquire(settings, self._geometry, timeout_s=settings.cluster.cluster_timeout)
                reservation.keep_only(gpu_keys(plan.ranks))
                yield Grant(cluster, reservation, plan)

    def close(self, status: int | None = None) -> None:
        """Followers exit with `status`. By default that is the status of the exception being handled, or 0."""
        roll_call, self._roll_call = self._roll_call, None
        try:
            if roll_call is not None:
                roll_call.dismiss(*(_outcome(sys.exception()) if status is None else (status, "")))
        finally:
            if self._own is not None and not self._joined:  # once joined, it ends with the last session on it
                self._own.close()

    def _form(self, roll_call: RollCall, announce: Callable[[str], None]) -> None:
        assert self._own is not None
        host = roll_call.gather(announce)
        announce(f"starting Ray at {host}")
        self._own.start(NodeSpec(gpus=len(local_node().gpus), host=host, node_rank=0))
        roll_call.assemble(self._own.address(), announce)


def _outcome(error: BaseException | None) -> tuple[int, str]:
    if error is None or isinstance(error, KeyboardInterrupt):
        return 0, ""
    if isinstance(error, MusterError):
        return error.exit_status, str(error)
    status = error.code or 0 if isinstance(error, SystemExit) else getattr(error, "exit_code", None)  # click's Exit
    return (status, "") if isinstance(status, int) else (1, type(error).__name__)
