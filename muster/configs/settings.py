"""Everything that a user can set."""

from pathlib import Path
from typing import Literal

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

    def __post_init__(self) -> None:
        if not self.scaling.prefill_replicas:
            return
        if self.workload.is_relayed:
            raise ConfigError("--prefill-replicas is for muster's own engine")
        if self.layout.dp == "auto":
            raise ConfigError("--dp auto would leave no room for --prefill-replicas; give --dp a number")
        if not self.host_cache_gib(on_gpus=True):
            cause = "--disable-prefix-cache" if self.engine.disable_prefix_cache else "--host-cache-gib 0"
            raise ConfigError(f"--prefill-replicas hand prompts over through the host cache, which {cause} turns off")

    def host_cache_gib(self, *, on_gpus: bool) -> float | Literal["auto"]:
        """The default is decided here alone. A CPU rank's own cache is in host memory already."""
        if self.engine.disable_prefix_cache:
            return 0
        if self.engine.host_cache_gib is None:
            return "auto" if on_gpus or self.scaling.prefill_replicas else 0
        return self.engine.host_cache_gib

    def served(self) -> str:
        """The model, or else the program that `--engine command` runs."""
        if self.model.model is not None:
            return self.model.model
        if self.workload.engine == "command" and self.workload.engine_args:
            return Path(self.workload.engine_args[0]).name
        raise ConfigError("name a model: a hub name, a folder, or the preset `demo`")
