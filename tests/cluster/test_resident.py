"""Resident weights, sleep and new weights, for a detached replica that spans nodes."""

import os
import shutil
import signal

import pytest

from tests.support.checkpoints import NEW_TOKENS
from tests.support.commands import Detached, muster
from tests.support.deployments import wait_for
from tests.support.llama import EXPECTED, MODEL, PROMPT
from tests.support.retrained import by_transformers, retrained


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_across_nodes_it_recovers_without_a_checkpoint_and_sleeps_through_a_new_controller(ray_cluster, tmp_path):
    at, folder = ["--address", ray_cluster.address], shutil.copytree(MODEL, tmp_path / "model")
    flags = ["--device", "cpu", "--tp", 2, "--pp", 2, "--nnodes", 2, "--port", 0, "--max-total-tokens", 1024]
    with Detached(
        "kept", folder, *flags, *at, "--enable-memory-saver", "--skip-preflight", host=ray_cluster[0]
    ) as launch:
        launch.serving()
        (folder / "model.safetensors").write_bytes(b"unreadable")
        wait_for(lambda: all(each["spare_pid"] for each in launch.status()["ranks"]), 120)
        ranks = launch.status()["ranks"]
        assert len({rank["node"] for rank in ranks}) == 2
        os.kill(ranks[3]["pid"], signal.SIGKILL)
        wait_for(lambda: launch.status()["restarts"], 120)
        assert launch.greedy(PROMPT, NEW_TOKENS) == EXPECTED
        assert [(each["pid"], each["mapped"]) for each in launch.status()["ranks"]] == [
            (each["spare_pid"], True) for each in ranks
        ]

        assert muster("sleep", "kept", *at, host=ray_cluster[1]).returncode == 0
        os.kill(launch.status()["controller"]["pid"], signal.SIGKILL)
        new = retrained("llama", tmp_path / "new")
        assert launch.request("POST", "/update_weights_from_disk", json={"model_path": str(new)}).json()["success"]
        assert (launch.status()["state"], launch.status()["restarts"]) == ("sleeping", 1)
        assert muster("wake", "kept", *at, host=ray_cluster[1]).returncode == 0
        assert launch.greedy(PROMPT, NEW_TOKENS) == by_transformers(new, PROMPT)
