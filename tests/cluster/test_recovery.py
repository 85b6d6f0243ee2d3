"""Faults, and the commands that manage a deployment, on a shared cluster of real nodes."""

import json
import os
import signal
import sys

import pytest

from muster.system.processes import ProcessId
from tests.support.commands import MUSTER, Background, muster
from tests.support.deployments import wait_for
from tests.support.llama import EXPECTED, MODEL, PROMPT
from tests.support.streams import Stream

KEY = {"Authorization": "Bearer sesame"}


def launch_on(cluster, *flags):
    return ["launch", MODEL, "--address", cluster.address, "--device", "cpu", "--port", 0, "--skip-preflight", *flags]


def test_a_launch_outlives_a_cut_link_and_a_killed_node_and_is_managed_from_another_node(ray_cluster, tmp_path):
    at = ["--address", ray_cluster.address]
    flags = launch_on(ray_cluster, "--pp", 2, "--nnodes", 2, "--name", "tough", "--api-key", "sesame")
    with Background(*flags, host=ray_cluster[0]) as launch:

        def status():
            return launch.request("GET", "/status", headers=KEY).json()

        def stream(tokens):
            with ray_cluster[0].network():
                return Stream(launch.url, PROMPT, tokens, headers=KEY)

        def places_after(restarts):
            now = wait_for(lambda: (now := status())["restarts"] == restarts and now["state"] == "serving" and now, 120)
            return [rank["node"] for rank in now["ranks"]]

        launch.serving()
        assert places_after(0) == ["node0", "node1"]
        cut_off = ProcessId.of(status()["ranks"][1]["pid"])
        first = stream(64)
        wait_for(lambda: first.tokens, 120)
        with ray_cluster.cut(1):  # briefly: after half a minute, Ray may write the node off even once it is mended
            wait_for(lambda: not cut_off.find(), what="the cut-off rank to exit by itself")
            wait_for(lambda: status()["restarts"], 60, "the replica to move")
        assert places_after(1) == ["node0", "node2"]
        assert first.result() == stream(64).result() and first.tokens[: len(EXPECTED)] == EXPECTED
        ray_cluster[2].crash()
        try:
            assert stream(len(EXPECTED)).result() == EXPECTED
            assert "node2" not in places_after(2)

            seen = json.loads(muster("status", *at, "--json", host=ray_cluster[1]).stdout)
            faults = [(fault["rank"], fault["node"], fault["waiting_ranks"]) for fault in seen["faults"]]
            assert faults == [(1, "node1", [0]), (1, "node2", [0])]
            assert {fault["kind"] for fault in seen["faults"]} == {"unreachable"}
            twin = muster(*flags, host=ray_cluster[0], env={"XDG_STATE_HOME": str(tmp_path)})  # as another user
            assert twin.returncode == 2 and "--name tough is taken by a deployment on the cluster" in twin.stderr
            assert muster("stop", "tough", *at, host=ray_cluster[1]).returncode == 0
            assert launch.process.wait(60) == 0
            log = muster("logs", "tough", *at, host=ray_cluster[1]).stdout
            assert "planned again without node node1" in log and "[rank 1] INFO Start 3 of rank 1" in log
        finally:
            ray_cluster.renew(2)


@pytest.mark.thorough
def test_a_launcher_killed_while_loading_frees_its_name_and_a_lost_cause_fails_its_ray_job(ray_cluster):
    flags = launch_on(ray_cluster, "--name", "frail", "--max-restarts", 0)
    with Background(*flags, host=ray_cluster[0]) as launch:
        launch.wait_for_line(r"rank 0 on \S+: starting")
        log = wait_for(
            lambda: "as process" in (text := muster("logs", "frail", host=ray_cluster[0]).stdout) and text, 120
        )
        rank = ProcessId.of(int(log.partition("as process")[2].split()[0]))
        launch.process.kill()
        wait_for(lambda: not rank.find(), what="the rank to end with its launcher")

    entrypoint = " ".join(map(str, [*MUSTER, *flags]))
    script = f"""
import os, signal, time
from ray.job_submission import JobSubmissionClient
from muster.launcher.registry.client import Client
from muster.launcher.registry.shared import ClusterRegistry

directory, jobs = ClusterRegistry(), JobSubmissionClient({ray_cluster.jobs_url!r})
stale = directory.find("frail")
job = jobs.submit_job(entrypoint={entrypoint!r})
while "Serving" not in jobs.get_job_logs(job) and not jobs.get_job_status(job).is_terminal():
    time.sleep(0.2)
os.kill(Client(directory, directory.find("frail")).status().ranks[0].pid, signal.SIGTERM)
while not (info := jobs.get_job_info(job)).status.is_terminal():
    time.sleep(0.2)
print(stale.running, info.status, info.driver_exit_code, directory.find("frail").record.final.state)
print(jobs.get_job_logs(job))
"""
    verdict, _, log = ray_cluster.python(script).partition("\n")
    assert verdict == "False FAILED 1 failed", log
    assert "is dead: its process" in log, "Ray's own handler of SIGTERM would make it a crash"
    assert "no restart left" in log and "The full report is in" in log and "Traceback" not in log


@pytest.mark.thorough
def test_gpus_come_back_after_each_start_a_move_and_a_killed_driver(ray_cluster):
    done = ray_cluster[0].run(
        sys.executable, "-m", "tests.cluster.three_starts", ray_cluster.address, check=False, timeout=280
    )
    assert done.returncode == -signal.SIGKILL, done.stdout + done.stderr
    pids = json.loads(done.stdout.splitlines()[-1])
    wait_for(lambda: not any(os.path.lexists(f"/proc/{pid}/fd/1") for pid in pids), what="the ranks to end")
    ray_cluster.wait_for_free_gpus(6)


@pytest.mark.thorough
def test_a_lost_node_that_nothing_can_replace_is_waited_for_and_then_given_up(ray_cluster):
    flags = launch_on(ray_cluster, "--exclude", "node0,node2", "--heartbeat-timeout", 3)
    with Background(*flags, host=ray_cluster[0]).serving() as launch:
        try:
            with ray_cluster.cut(1):
                launch.wait_for_line("Waiting up to 18 s for node node1 to answer")
            assert launch.greedy(PROMPT, len(EXPECTED)) == EXPECTED
            assert launch.status()["restarts"] == 1

            ray_cluster[1].crash()
            with ray_cluster[0].network():
                waiting = Stream(launch.url, PROMPT, 1)
            assert launch.process.wait(120) == 1
            assert "The deployment has failed" in waiting.ended().error["message"]
            last = launch.output.rpartition("error: ")[2]
            assert last.startswith("rank 0 on node1 is unreachable") and "does not suffice without node node1" in last
        finally:
            ray_cluster.renew(1)


def test_of_launches_that_take_one_ended_name_on_the_cluster_one_wins(ray_cluster):
    script = """
from concurrent.futures import ThreadPoolExecutor
from muster.protocol.records import Record
from muster.launcher.registry.shared import ClusterRegistry
from muster.protocol.wire import Endpoint

def claim(started, job):
    fields = {"name": "again", "model": "", "url": "", "host": "", "pid": 1, "control": Endpoint("", b"")}
    registry.claim(Record(started=started, job=job, **fields))

registry = ClusterRegistry()
claim(0, "ended")
with ThreadPoolExecutor(8) as pool:
    claims = [pool.submit(claim, started, registry.own_job) for started in range(1, 9)]
winners = [started for started, each in enumerate(claims, 1) if not each.exception()]
print(winners == [registry.find("again").record.started])
"""
    assert ray_cluster.python(script) == "True"
