"""`python -m benchmarks.faults` across nodes, where a drain has room. MUSTER_FAULT_EVENTS=200 runs the full round."""

import json
import os
import sys

import msgspec
import pytest

import muster
from benchmarks.faults.round import run_round
from muster.configs.options import load_settings
from tests.support import paced
from tests.support.commands import MUSTER, Background, Detached
from tests.support.llama import MODEL

EVENTS = int(os.environ.get("MUSTER_FAULT_EVENTS", "14"))
CHANGES = max(6, EVENTS * 3 // 10)


@pytest.mark.thorough
@pytest.mark.timeout(600 + 60 * EVENTS)
def test_faults_among_changes_lose_nothing(ray_cluster):
    flags = ["--device", "cpu", "--dp", 2, "--nnodes", 2, "--exclude", "node0", "--address", ray_cluster.address]
    flags += ["--port", 0, "--fronts", 2, "--max-total-tokens", 4096, "--max-restarts", EVENTS, "--skip-preflight"]
    program = MUSTER if "MUSTER_FAULT_EVENTS" in os.environ else paced.MUSTER
    with Detached("round", MODEL, *flags, host=ray_cluster[0], program=program) as launch:
        launch.serving()
        with Background(host=ray_cluster[0], program=[sys.executable, "-m", __name__]) as bench:
            assert bench.process.wait(300 + 60 * EVENTS) == 0
            print(bench.output)
            outcome = json.loads(bench.wait_for_line(r'(?m)^\{"schema".*')[0])
        assert (outcome["failures"], len(outcome["injections"] + outcome["changes"])) == ([], EVENTS)


if __name__ == "__main__":
    with muster.connect("round") as deployment:
        outcome = run_round(
            deployment,
            load_settings({"model": str(MODEL)}),
            faults=EVENTS - CHANGES,
            changes=CHANGES,
            targets=["rank", "controller", "agent", "front"],
            clients=4,
            seed=0,
            on_event=lambda *event: print(*event, flush=True),
        )
    print(msgspec.json.encode(outcome).decode())
