"""A deployment that outlives its launcher and its controllers, on a private Ray."""

import json
import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import muster
from muster.launcher.registry import client
from muster.launcher.registry.local import LocalRegistry
from muster.system.processes import ProcessId
from tests.support import commands
from tests.support.commands import Detached, suspended
from tests.support.deployments import wait_for
from tests.support.llama import EXPECTED, MODEL, PROMPT
from tests.support.streams import Stream

KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for Ray
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield Path(folder)


def pids(processes):
    return [each.pid for each in processes]


def serving_under_another(deployment, controller):
    def status():
        now = deployment.status()
        return now.controller.pid != controller.pid and now.state == "serving" and all(pids(now.ranks)) and now

    return wait_for(status, 120, "a new controller")


def test_it_serves_without_a_controller_and_each_new_one_adopts_what_runs(tmp_path, temporary):
    flags = ["--dp", 2, "--device", "cpu", "--port", 0, "--api-key", "sesame", "--orphan-timeout", 2]
    with (
        Detached("kept", MODEL, *flags, env={"HF_TOKEN": "hf_secret"}).serving() as launch,
        muster.connect("kept") as deployment,
    ):
        first = deployment.status()
        (record,) = tmp_path.rglob("record.json")
        assert json.loads(record.read_text())["spec"]["schema"] == 2

        stream = Stream(launch.url, PROMPT, 400, headers=KEY)
        wait_for(lambda: stream.tokens, 120)
        controller = psutil.Process(first.controller.pid)
        with suspended(controller.parent().parent()):  # the watchdog, without which nothing is started
            controller.kill()
            assert len(stream.result()) == 400 and stream.tokens[: len(EXPECTED)] == EXPECTED
            psutil.Process(first.ranks[1].pid).kill()
            health = wait_for(lambda: (now := launch.request("GET", "/health").json())["state"] != "serving" and now)
            assert health["state"] == "degraded" and "the controller has not been heard" in health["detail"]
            streams = [Stream(launch.url, PROMPT, len(EXPECTED), headers=KEY) for _ in range(3)]
            assert [each.result() for each in streams] == [EXPECTED] * 3
        second = serving_under_another(deployment, first.controller)
        assert [(fault.rank, fault.kind) for fault in second.faults] == [(1, "dead")] and second.restarts == 1
        assert (second.ranks[0].pid, second.fronts) == (first.ranks[0].pid, first.fronts)

        psutil.Process(second.controller.pid).send_signal(signal.SIGSTOP)
        third = serving_under_another(deployment, second.controller)
        assert (pids(third.ranks), third.fronts, third.restarts) == (pids(second.ranks), first.fronts, 1)
        assert deployment.generate(PROMPT, max_tokens=len(EXPECTED), temperature=0).token_ids == EXPECTED

        stored = [path for root in (tmp_path, temporary) for path in root.rglob("*") if path.is_file()]
        assert record in stored
        assert not [path for path in stored if any(each in path.read_bytes() for each in (b"sesame", b"hf_secret"))]
        deployment.stop()
        wait_for(lambda: not launch.processes(), what="all of its processes to end")
        log = launch.muster("logs").stdout
        assert log.count("adopts what runs") == 2 and "[rank 0] INFO Serving" in log and log.endswith("Stopped\n")
    assert not list(temporary.iterdir()) and not [path for path in tmp_path.rglob("*") if path.is_socket()]


@pytest.mark.thorough
def test_python_detaches_one_and_stops_it_though_no_controller_can_start(temporary, monkeypatch):
    with muster.launch(MODEL, device="cpu", detach=True, name="kept"):
        pass
    deployment = muster.connect("kept")
    try:
        assert deployment.generate(PROMPT, max_tokens=len(EXPECTED), temperature=0).token_ids == EXPECTED
        status = deployment.status()
        controller = psutil.Process(status.controller.pid)
        reaper, watchdog = controller.parents()[:2]
        everything = [ProcessId.of(each.pid) for each in (watchdog, *watchdog.children(recursive=True))]
        monkeypatch.setattr(client, "_ANSWER_S", 1)
        with ThreadPoolExecutor() as pool, suspended(reaper):  # so that the agent does not learn of its end
            controller.kill()
            assert "has not answered" in deployment.status().detail
            stopping = pool.submit(deployment.stop)
            wait_for(lambda: not psutil.pid_exists(status.ranks[0].pid), 60)
        stopping.result()
    finally:
        deployment.stop()
    wait_for(lambda: not any(each.find() for each in everything), what="all of its processes to end")
    with pytest.raises(muster.DeploymentError, match="kept has ended"):
        muster.connect("kept")
    assert not list(temporary.iterdir())


def test_a_start_that_fails_says_why_and_leaves_nothing(temporary):
    with Detached("doomed", MODEL, "--device", "cpu", "--port", 0, "--fronts", 2, "--front-nodes", "nowhere") as launch:
        assert launch.process.wait(120) == 2
        assert "error: --front-nodes: the cluster has no node 'nowhere'" in launch.output
        wait_for(lambda: not launch.processes(), what="all of its processes to end")
    assert not list(temporary.iterdir())


def test_a_record_that_is_lost_comes_back_also_with_its_controller_and_its_agent():
    with Detached("lost", MODEL, "--device", "cpu", "--port", 0).serving(), muster.connect("lost") as deployment:
        record, first = LocalRegistry().folder("lost").record, deployment.status()
        for lose in (record.unlink, lambda: record.write_bytes(b"")):
            lose()
            wait_for(lambda: LocalRegistry().find("lost"))
        with suspended(psutil.Process(first.agents[0].pid).parent()):  # so that no controller starts in between
            psutil.Process(first.controller.pid).kill()
            psutil.Process(first.agents[0].pid).kill()
            record.unlink()
        wait_for(lambda: LocalRegistry().find("lost"), 120)
        assert pids(serving_under_another(deployment, first.controller).ranks) == pids(first.ranks)


@pytest.mark.thorough
def test_a_new_controller_knows_its_nodes_before_it_has_reached_ray():
    with Detached("known", MODEL, "--device", "cpu", "--port", 0, "--max-total-tokens", 1024).serving() as launch:
        before = launch.status()["controller"]
        os.kill(before["pid"], signal.SIGKILL)
        done = commands.muster("undrain", before["node"])
        assert done.returncode == 0, done.stderr
