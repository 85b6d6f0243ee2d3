"""A model, served by another engine."""

import os
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

from muster.configs.settings import Settings
from muster.configs.source import ModelSource
from muster.diagnostics.preflight import preflight
from muster.errors import ConfigError
from muster.launcher.workloads.base import Attempt, Serving, Setup
from muster.launcher.workloads.http.attempt import HttpAttempt
from muster.launcher.workloads.http.commands import check_plan, executable
from muster.launcher.workloads.program.command import check_command, check_on_nodes

if TYPE_CHECKING:
    from muster.cluster.access import Grant


class HttpWorkload(Serving):
    """The engine fetches its own weights, since only it knows which files it reads."""

    def __init__(
        self, settings: Settings, source: ModelSource | None, front_nodes: Callable[[], Collection[str | None]]
    ) -> None:
        super().__init__(settings)
        self.geometry, self._front_nodes = source.geometry if source else None, front_nodes
        self._is_preset = source is not None and source.kind == "preset"

    def prepare(self, grant: "Grant", announce: Callable[[str], None], *, check: bool) -> Mapping[str, str | None]:
        if self._is_preset and self.settings.workload.engine != "command":
            raise ConfigError(f"only muster knows the preset {self.settings.model.model}; give a hub name or a folder")
        check_plan(self.settings, grant.plan)
        name, folder = executable(self.settings), self.settings.workload.working_dir
        if grant.cluster.private and (fault := check_command(name, folder, os.environ).fault):
            raise ConfigError(f"{name} {fault}")
        check_on_nodes(grant, name, folder, {})
        if check:
            preflight(grant, self.settings, announce, serving=False)
        return dict.fromkeys(place.node for place in grant.plan.ranks)

    def attempt(self, setup: Setup) -> Attempt:
        return HttpAttempt(setup, self.settings, self._front_nodes())
