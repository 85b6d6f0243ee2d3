"""`python -m tests.support.paced MODULE ARGS` runs that module, and its deployments get `paced_rank`s.

Without arguments, it is the detached controller of such a deployment.
"""

import runpy
import sys
from unittest import mock

from muster.launcher.controller import detached
from muster.launcher.workloads.native import attempt
from muster.protocol.agents import Process

PYTHON_M = [sys.executable, "-m", "tests.support.paced"]
MUSTER = [*PYTHON_M, "muster"]


def run(module, controller_module):
    """With no `module`, the real controller."""
    with (
        mock.patch.object(attempt, "Process", _paced),
        mock.patch.object(detached, "_CONTROLLER_MODULE", controller_module),
    ):
        runpy.run_module(module or "muster.launcher.controller.main", run_name="__main__")


def _paced(**fields):
    return Process(**fields | {"module": "tests.support.paced_rank"})


if __name__ == "__main__":
    run(sys.argv.pop(1) if sys.argv[1:] else None, PYTHON_M[-1])
