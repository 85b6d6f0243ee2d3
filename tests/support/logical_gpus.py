"""Ranks that hold a real Ray's logical GPUs, and compute on the CPU.

As a program, this is the `muster` command with such ranks or, without arguments, a detached controller of them.
They are paced, and have no spares, each of which would import torch.
"""

import contextlib
import math
import sys
from unittest import mock

from msgspec.structs import replace

from muster.cluster.access import ClusterAccess
from muster.launcher.controller import replica
from muster.launcher.controller.ray_hosting import RayHosting
from muster.launcher.workloads.native import attempt
from muster.protocol.rank import WorkerSpec
from tests.support import paced

MUSTER = [sys.executable, "-m", "tests.support.logical_gpus"]


def on_the_cpu(spec):
    ranks = tuple(replace(place, attention_backends=None) for place in spec.plan.ranks)
    return replace(spec, plan=replace(spec.plan, device="cpu", ranks=ranks))


@contextlib.contextmanager
def ranks_on_logical_gpus():
    make, try_out = RayHosting.__init__, ClusterAccess.plan_when_idle

    def lenient(self, access, **options):
        make(self, access, **options | {"real_gpus_only": False})

    def lenient_dry_run(self, geometry):
        with mock.patch("muster.cluster.reservation.Reservation._logical", return_value=set()):
            return try_out(self, geometry)

    with (
        mock.patch.object(ClusterAccess, "plan_when_idle", lenient_dry_run),
        mock.patch.object(RayHosting, "__init__", lenient),
        mock.patch.object(attempt, "WorkerSpec", lambda **fields: on_the_cpu(WorkerSpec(**fields))),
    ):
        yield


if __name__ == "__main__":
    with ranks_on_logical_gpus(), mock.patch.object(replica, "_SPARE_AFTER_S", math.inf):
        paced.run("muster" if sys.argv[1:] else None, MUSTER[-1])
