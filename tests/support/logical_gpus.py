"""Ranks that hold a real Ray's logical GPUs, and compute on the CPU.

As a program, this is the `muster` command with such ranks or, without arguments, a detached controller of them.
"""

import contextlib
import runpy
import sys
from unittest import mock

from msgspec.structs import replace

from muster.cluster.access import ClusterAccess
from muster.launcher.controller import detached
from muster.launcher.controller.ray_hosting import RayHosting
from muster.launcher.workloads.native import attempt
from muster.protocol.agents import Process
from muster.protocol.rank import WorkerSpec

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
        mock.patch.object(detached, "_CONTROLLER_MODULE", MUSTER[-1]),
    ):
        yield


def paced(**fields):
    return Process(**fields | {"module": "tests.support.paced_rank"})


if __name__ == "__main__":
    with ranks_on_logical_gpus(), mock.patch.object(attempt, "Process", paced):
        runpy.run_module("muster" if sys.argv[1:] else "muster.launcher.controller.main", run_name="__main__")
