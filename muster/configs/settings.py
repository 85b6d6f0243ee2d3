"""Everything that a user can set."""

from pathlib import Path

import msgspec

from muster.configs.cluster import ClusterSettings, InventorySettings
from muster.configs.engine import EngineSettings
from muster.configs.health import HealthSettings
from muster.configs.layout import Layout
from muster.configs.model import ModelSettings
from muster.configs.preflight import PreflightSettings
from muster.configs.scaling import ScalingSettings
from muster.configs.server import ServerSettings
from muster.configs.workload import WorkloadSettings
from muster.errors import ConfigError


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    model: ModelSettings = ModelSettings()
    layout: Layout = Layout()
    engine: EngineSettings = EngineSettings()
    inventory: InventorySettings = InventorySettings()
    cluster: ClusterSettings = ClusterSettings()
    server: ServerSettings = ServerSettings()
    health: HealthSettings = HealthSettings()
    preflight: PreflightSettings = PreflightSettings()
    scaling: ScalingSettings = ScalingSettings()
    workload: WorkloadSettings = WorkloadSettings()

    def served(self) -> str:
        """The model, or else the program that `--engine command` runs."""
        if self.model.model is not None:
            return self.model.model
        if self.workload.engine == "command" and self.workload.engine_args:
            return Path(self.workload.engine_args[0]).name
        raise ConfigError("name a model: a hub name, a folder, or the preset `demo`")
