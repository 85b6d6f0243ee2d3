"""A model, served by muster's own engine."""

import hashlib
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from muster.cluster.placement import Placement
from muster.configs.fingerprints import fingerprints
from muster.configs.geometry import Geometry
from muster.configs.hf_config import read_geometry
from muster.configs.settings import Settings
from muster.configs.source import ModelSource
from muster.diagnostics.preflight import preflight
from muster.downloads import layers_by_node, provision
from muster.errors import ModelError
from muster.launcher.workloads.base import Attempt, Serving, Setup
from muster.launcher.workloads.native.attempt import NativeAttempt

if TYPE_CHECKING:
    from muster.cluster.access import Grant


class Native(Serving):
    geometry: Geometry

    def __init__(self, settings: Settings, source: ModelSource, origin: str) -> None:
        """`origin` is its revision's."""
        super().__init__(settings)
        self.source, self.geometry, self._origin = source, source.geometry, origin

    def prepare(self, grant: "Grant", announce: Callable[[str], None], *, check: bool) -> Mapping[str, str | None]:
        cluster, reservation, plan = grant
        if check:
            preflight(grant, self.settings, announce, serving=True)
        announce("checking the model's files")
        layers = {reservation.survey.members[node]: own for node, own in layers_by_node(plan.ranks).items()}
        return provision(cluster, self.source, self.settings, announce, layers)

    def shards(self, placement: Placement) -> list[str]:
        plan, names = placement.plan, []
        model = msgspec.msgpack.encode([self._origin, self.geometry, plan.precision, replace(plan.mesh, dp=1)])
        for place in plan.ranks:
            own = [place.tp_rank, place.layers, place.nextn, place.gpu_device, placement.sites[place.node].checkpoint]
            names.append(hashlib.sha256(model + msgspec.msgpack.encode(own)).hexdigest()[:24])
        return names

    def check_weights(self, folder: str) -> dict[str, str]:
        why = f"no rank runs that could check {folder}, and on {socket.gethostname()}"
        try:
            files = fingerprints(Path(folder))
            is_same_model = read_geometry(Path(folder)) == self.geometry
        except ModelError as error:
            raise ModelError(f"{why} {error}") from None
        if not is_same_model:
            raise ModelError(f"{why} its config.json is not the model's")
        return files

    def attempt(self, setup: Setup) -> Attempt:
        return NativeAttempt(setup, self.settings, self.geometry, self._origin)
