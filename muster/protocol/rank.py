"""What a rank is told at its start. Loads without torch."""

import msgspec

from muster.configs.engine import EngineSettings
from muster.configs.geometry import Geometry
from muster.configs.health import HealthSettings
from muster.protocol.directives import WeightSet
from muster.protocol.wire import Endpoint
from muster.topology.plan import Plan


class WorkerSpec(msgspec.Struct, frozen=True, kw_only=True):
    """On a GPU, the rank's device is the current one by the time it serves."""

    rank: int
    attempt: int  # which start of its replica this is, from 0
    plan: Plan
    geometry: Geometry
    checkpoint: str | None  # a folder on the rank's node; None makes seeded random weights
    engine: EngineSettings
    health: HealthSettings
    host: str  # the address that its peers and the fronts reach it at; it listens on no other
    agent: Endpoint
    name: str = ""  # that its agent knows it by
    cuda_device: int = 0  # its GPU among those that the process can see
    shard: str | None = None  # the name under which its agent holds its weights
    weights: WeightSet = WeightSet()
    origin: str = ""  # its revision's

    @property
    def has_host_cache(self) -> bool:
        """The same on all ranks of a replica."""
        replica = self.plan.mesh.replica(self.plan.ranks[self.rank].dp_rank)
        return all(self.plan.ranks[rank].host_cache_bytes for rank in replica)
