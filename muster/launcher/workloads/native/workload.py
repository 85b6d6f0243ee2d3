"""A model, served by muster's own engine."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from muster.configs.geometry import Geometry
from muster.configs.settings import Settings
from muster.configs.source import ModelSource
from muster.errors import DeploymentError, MusterError
from muster.launcher.diagnostics.preflight import preflight
from muster.launcher.weights import layers_by_node, provision
from muster.launcher.workloads.base import Attempt, Policy, Setup, Workload
from muster.launcher.workloads.native.attempt import NativeAttempt

if TYPE_CHECKING:
    from muster.launcher.cluster.access import Grant

RESTART_WINDOW_S = 600
_NODE_PATIENCE = 6  # heartbeat timeouts. Much more would not help: Ray writes a node off a minute after it falls silent


class Native(Workload):
    geometry: Geometry

    def __init__(self, settings: Settings, source: ModelSource) -> None:
        health = settings.health
        policy = Policy(
            health.max_restarts,
            RESTART_WINDOW_S,
            silence_s=1.6 * health.heartbeat_timeout,
            node_patience_s=_NODE_PATIENCE * health.heartbeat_timeout,
            drain_s=health.drain_timeout,
        )
        super().__init__(settings, policy)
        self.source, self.geometry = source, source.geometry

    def prepare(self, grant: "Grant", announce: Callable[[str], None], *, check: bool) -> Mapping[str, str | None]:
        cluster, reservation, plan = grant
        if check:
            preflight(grant, self.settings, announce, serving=True)
        announce("checking the model's files")
        layers = {reservation.survey.members[node]: own for node, own in layers_by_node(plan.ranks).items()}
        return provision(cluster, self.source, self.settings, announce, layers)

    def attempt(self, setup: Setup) -> Attempt:
        return NativeAttempt(setup, self.settings, self.geometry)

    def restarting(self, dp_rank: int, restarts: int) -> str:
        return f"Starting replica {dp_rank} again"

    def no_restart_left(self, error: MusterError, dp_rank: int, restarts: int) -> MusterError:
        return DeploymentError(
            f"{error}\nReplica {dp_rank} has no restart left: --max-restarts allows {self.policy.restarts} in "
            f"{RESTART_WINDOW_S // 60} minutes, or in a row if none of them lasts."
        )
