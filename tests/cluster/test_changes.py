"""Changing a detached deployment on a shared cluster, with the real commands and under load."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.support import logical_gpus
from tests.support.commands import Background, Detached
from tests.support.deployments import wait_for
from tests.support.llama import EXPECTED, MODEL, OTHER, PROMPT, others_answer
from tests.support.namespaces import LateWorkers
from tests.support.streams import Load, get

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(900)]
OLD = tuple(EXPECTED)


class Operator:
    """At the head node, where it has launched `chat`."""

    def __init__(self, cluster, launch):
        self._cluster, self.url = cluster, launch.serving().url

    def __call__(self, *words, status=0):
        address = ["--address", self._cluster.address]
        with Background(*words, *address, host=self._cluster[0], program=logical_gpus.MUSTER) as command:
            assert command.process.wait(280) == status, command.output
            return command.output

    def status(self):
        with self._cluster[0].network():
            return get(f"{self.url}/status").json()

    def replicas(self):
        status = self.status()
        nodes = {rank["dp_rank"]: rank["node"] for rank in status["ranks"]}
        return sorted((nodes[each["dp_rank"]], each["revision"], each["state"]) for each in status["replicas"])

    def load(self):
        return Load(self.url, PROMPT, len(EXPECTED), clients=2, around=self._cluster[0].network)


@contextlib.contextmanager
def operating(cluster, *flags):
    flags = ["--port", 0, "--skip-preflight", "--dtype", "float32", "--address", cluster.address, *flags]
    with Detached("chat", MODEL, *flags, host=cluster[0], program=logical_gpus.MUSTER) as launch:
        yield Operator(cluster, launch)


def test_no_change_loses_a_request_or_alters_a_token(tmp_path):
    shutil.copytree(OTHER, broken := tmp_path / "broken")
    weights = load_file(broken / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"][:3]}, broken / "model.safetensors")

    with contextlib.closing(LateWorkers(gpus=(0, 2, 2))) as cluster:
        cluster.join(1, {})
        with operating(cluster, "--device", "cuda") as muster:
            with muster.load() as load:
                assert re.search("needs 2 GPUs.* has 1", muster("scale", "chat", "--dp", 3, status=1))
                assert "serves on there" in muster("drain", "node1", status=1)
                muster("undrain", "node1")
                cluster.join(2, {})
                assert "chat serves revision 1 with 3 replicas" in muster("scale", "chat", "--dp", 3)
                assert {node for node, _, state in muster.replicas() if state == "serving"} == {"node1", "node2"}
                muster("scale", "chat", "--dp", 1)
                ((node, _, _),) = before = muster.replicas()

                assert "model.norm.weight" in muster("update", "chat", broken, status=1)
                assert muster.replicas() == before
                muster("drain", node)
                assert [each[0] for each in muster.replicas()] == [{"node1": "node2", "node2": "node1"}[node]]
                assert f"drained: {node}" in muster("scale", "chat", "--dp", 3, status=1)
                muster("undrain", node)
            assert load.answers() == {OLD}

            with muster.load() as load:
                muster("update", "chat", OTHER, "--no-wait")
                wait_for(lambda: len(muster.replicas()) == 2, 120)
                os.kill(muster.status()["controller"]["pid"], signal.SIGKILL)
                wait_for(lambda: [each[1:] for each in muster.replicas()] == [(3, "serving")], 240)
                load.goes_on()
                assert "chat serves revision 1 with 1 replica" in muster("rollback", "chat")
            assert load.answers() == {OLD, others_answer()}

            muster("update", "chat", "--min-replicas", 0, "--max-replicas", 2, "--scale-down-delay", 3)
            wait_for(lambda: not muster.replicas(), 120)
            cluster.wait_for_free_gpus(4)
            with muster.load() as load:
                assert [each[1:] for each in muster.replicas()] == [(1, "serving")]
            assert load.answers() == {OLD}


def test_a_node_that_ray_drains_is_left_and_replicas_spread_out_when_it_is_back(ray_cluster):
    flags = ["--device", "cpu", "--dp", 2, "--nnodes", 2, "--exclude", "node0"]
    find = "print(*[row['NodeID'] for row in ray.nodes() if row['Alive'] and row['NodeManagerHostname'] == 'node2'])"
    notice = ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "spot", "--address", ray_cluster.address]
    spread, crowded = [("node1", 1, "serving"), ("node2", 1, "serving")], [("node1", 1, "serving")] * 2
    try:
        with operating(ray_cluster, *flags) as muster, muster.load() as load:
            assert muster.replicas() == spread
            ray_cluster[0].run("ray", "drain-node", "--node-id", ray_cluster.python(find), *notice)
            wait_for(lambda: muster.replicas() == crowded, 240)
            assert muster.status()["restarts"] == 0
            ray_cluster.renew(2)
            wait_for(lambda: muster.replicas() == spread, 240)

            ray_cluster[2].crash()
            wait_for(lambda: muster.replicas() == crowded, 240)
            ray_cluster.renew(2)
            wait_for(lambda: muster.replicas() == spread, 240)
        assert load.answers() == {OLD}
    finally:
        ray_cluster.renew(2)


def test_the_commands_of_the_operating_page_work_in_their_order(ray_cluster, tmp_path):
    page = (Path(__file__).parents[2] / "docs/tasks/operating.md").read_text()
    for name, text in re.findall(r"^```yaml\n# (\S+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        (tmp_path / name).write_text(text)
    blocks = re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    commands = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    assert {"scale", "update", "rollback", "drain", "undrain", "apply", "status", "stop"} <= {
        words[1] for words in commands
    }
    env = {"RAY_ADDRESS": ray_cluster.address, "PYTHONPATH": str(Path(__file__).parents[2])}

    def run(*words):
        with Background(*words, host=ray_cluster[0], env=env, cwd=tmp_path, program=logical_gpus.MUSTER) as command:
            assert command.process.wait(280) == 0, f"{words}:\n{command.output}"
            return command.output

    def running():
        rows = json.loads(run("status", "--all", "--json").splitlines()[-1])["deployments"]
        return [row["name"] for row in rows if row["state"] not in ("stopped", "failed")]

    try:
        for words in commands:
            if words[0] != "export":
                run(*words[1:])
        assert running() == []
    finally:
        for name in running():
            run("stop", name)
        run("undrain", "node1")
