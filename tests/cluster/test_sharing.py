"""Teams on one cluster: a quota, the queue, and a model that takes a run's GPU for as long as it has load."""

import json
import re

import pytest

from tests.cluster.test_detached import KEY, on_gpus, status_at
from tests.support.commands import Background, muster
from tests.support.deployments import wait_for
from tests.support.llama import EXPECTED, PROMPT
from tests.support.streams import Load

TRAIN = """
step=$(cat checkpoint)
trap 'echo $step > checkpoint; echo saved $step; exit 0' USR1
echo start $MUSTER_RESTART_COUNT from $step
while [ ! -e end ]; do step=$((step + 1)); sleep 0.1; done
"""


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_load_makes_a_model_take_a_runs_gpu_and_the_run_goes_on_from_its_checkpoint(ray_cluster, tmp_path):
    head, at = ray_cluster[0], ["--address", ray_cluster.address]
    on_node2 = [*at, "--exclude", "node1", "--skip-preflight", "--log-dir", tmp_path]
    scaling = ["--min-replicas", 1, "--max-replicas", 2, "--max-running-requests", 1, "--scale-down-delay", 3]
    (tmp_path / "checkpoint").write_text("0")

    def status(name):
        return json.loads(muster("status", name, "--json", *at, host=head).stdout)

    try:
        assert muster("quota", "ml", "--gpus", 1, *at, host=head).returncode == 0
        refused = muster("run", *on_node2, "--team", "ml", "--dp", 2, "--", "true", host=head)
        assert refused.returncode and "the quota of team 'ml' is 1 GPU, and this needs 2" in refused.stderr
        flags = [*on_node2, "--name", "train", "--team", "ml", "--preemptible"]
        with (
            Background("run", *flags, "--", "bash", "-c", TRAIN, host=head, cwd=tmp_path) as train,
            on_gpus(ray_cluster, "chat", "--job-priority", 1, *scaling).serving() as chat,
        ):
            train.wait_for_line("start 0 from 0")
            flags = [*on_node2, "--name", "later", "--job-priority", -1, "--queue", "--detach"]
            assert "Queued later" in muster("run", *flags, "--", "true", host=head).stdout
            (row,) = json.loads(muster("quota", "ml", "--json", *at, host=head).stdout)["teams"]
            assert (row["held"], row["gpus"]) == (1, 1)

            with Load(chat.url, PROMPT, len(EXPECTED), clients=4, around=ray_cluster[1].network, headers=KEY) as load:
                step = int(train.wait_for_line(r"saved (\d+)")[1])
                states = lambda: [each["state"] for each in status_at(ray_cluster[1], chat.url)["replicas"]]  # noqa: E731
                wait_for(lambda: states() == ["serving"] * 2, 240, "the second replica")
                assert status("train")["state"] == status("later")["state"] == "pending"
                load.goes_on()
            assert load.answers() == {tuple(EXPECTED)} and step > 0
            assert re.search("as chat has a higher priority", train.output)

            train.wait_for_line(f"start 1 from {step}", 240)
            assert status("later")["state"] == "pending"
            (tmp_path / "end").touch()
            assert train.process.wait(120) == 0
            wait_for(lambda: status("later")["exit_status"] == 0, 120, "the queued run's end")
    finally:
        muster("stop", "later", *at, host=head)
        muster("quota", "ml", "--remove", *at, host=head)
