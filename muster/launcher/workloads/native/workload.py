"""A model, served by muster's own engine."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from muster.configs.geometry import Geometry
from muster.configs.settings import Settings
from muster.configs.source import ModelSource
from muster.launcher.diagnostics.preflight import preflight
from muster.launcher.weights import layers_by_node, provision
from muster.launcher.workloads.base import Attempt, Serving, Setup
from muster.launcher.workloads.native.attempt import NativeAttempt

if TYPE_CHECKING:
    from muster.launcher.cluster.access import Grant


class Native(Serving):
    geometry: Geometry

    def __init__(self, settings: Settings, source: ModelSource) -> None:
        super().__init__(settings)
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
