"""Between which counts of replicas a deployment follows its load, and how many it has for prefill."""

from typing import Annotated

import msgspec

from muster.configs.section import Count, Index, Seconds, Section, about
from muster.errors import ConfigError


class ScalingSettings(Section, frozen=True):
    min_replicas: Annotated[
        Index | None,
        about("With --max-replicas: the fewest, 1 by default. At 0, a request waits for a start.", cost="nothing"),
    ] = None
    max_replicas: Annotated[
        Count | None, about("Add and remove replicas with the load, up to this many.", cost="nothing")
    ] = None
    scale_down_delay: Annotated[
        Seconds, about("Seconds that a replica must be spare before it is removed.", cost="nothing")
    ] = 300.0
    prefill_replicas: Annotated[
        Annotated[int, msgspec.Meta(ge=0, le=4096)],
        about("Replicas that compute long prompts, beside the --dp that decode.", cost="nothing"),
    ] = 0
    prefill_tp: Annotated[Count | None, about("Their --tp, if it is another.", cost="rollout")] = None
    prefill_pp: Annotated[Count | None, about("Their --pp, if it is another.", cost="rollout")] = None

    def __post_init__(self) -> None:
        if self.min_replicas is not None and self.max_replicas is None:
            raise ConfigError("--min-replicas needs --max-replicas; for a fixed count, use --dp")
        if self.max_replicas is not None and self.fewest > self.max_replicas:
            raise ConfigError(f"--min-replicas {self.min_replicas} is more than --max-replicas {self.max_replicas}")

    @property
    def fewest(self) -> int:
        return 1 if self.min_replicas is None else self.min_replicas

    def bounded(self, replicas: int) -> int:
        return replicas if self.max_replicas is None else max(self.fewest, min(replicas, self.max_replicas))

    def check(self, replicas: int) -> None:
        if self.bounded(replicas) != replicas:
            raise ConfigError(
                f"--dp {replicas} is not between --min-replicas {self.fewest} and --max-replicas {self.max_replicas}"
            )
