"""Trouble around the ranks: it is named for what it is, and costs no more than it must."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from muster.errors import ConfigError
from muster.launcher.controller import replica
from muster.launcher.registry.local import LocalRegistry
from tests.support.commands import Background, Detached, muster, suspended
from tests.support.deployments import wait_for
from tests.support.llama import EXPECTED, MODEL, OTHER, PROMPT, llama, others_answer
from tests.support.namespaces import Network
from tests.support.streams import Stream


def recovered(deployment):
    status = wait_for(lambda: (now := deployment.status()).restarts and now.state == "serving" and now, 120)
    assert Stream(deployment.url, PROMPT, len(EXPECTED)).result() == EXPECTED
    return status


def test_a_rank_that_is_ended_as_an_orphan_is_not_said_to_have_crashed():
    with llama(orphan_timeout=1) as deployment:
        rank, over = psutil.Process(deployment.status().ranks[0].pid), threading.Event()
        deployment._attached._loop.call_soon_threadsafe(over.wait, 120)
        try:
            wait_for(lambda: not rank.is_running())
        finally:
            over.set()
        assert recovered(deployment).faults[0].detail.endswith("as its node heard nothing from muster for 1 s")


def test_a_rank_killed_beside_a_stopped_agent_is_dead_and_its_node_is_not_lost():
    with llama() as deployment:
        before = deployment.status()
        os.kill(before.agents[0].pid, signal.SIGSTOP)
        os.kill(before.ranks[0].pid, signal.SIGKILL)
        after = recovered(deployment)
        assert [(fault.kind, fault.detail.split()[-1]) for fault in after.faults] == [("dead", "SIGKILL")]
        assert after.agents != before.agents and after.fronts == before.fronts


def test_a_restart_waits_for_a_rank_that_is_slow_to_go_and_says_so(monkeypatch):
    monkeypatch.setattr(replica, "_SLOW_TO_GO_S", 0.5)
    with llama(tp=2) as deployment:
        first, second = (psutil.Process(rank.pid) for rank in deployment.status().ranks)
        with suspended(second.parent()):  # which is to kill it
            first.kill()
            wait_for(lambda: any(f"waits for process {second.pid}" in e.message for e in deployment.status().events))
            assert deployment.status().restarts == 0
        assert recovered(deployment).restarts == 1 and not second.is_running()


def test_of_launches_that_take_one_ended_name_one_wins():
    def claim(_):
        together.wait()
        with contextlib.suppress(ConfigError):
            return held.enter_context(LocalRegistry().claim("again"))

    with llama(name="again"):
        together = threading.Barrier(6)
    with contextlib.ExitStack() as held, ThreadPoolExecutor(6) as pool:
        assert sum(lock is not None for lock in pool.map(claim, range(6))) == 1


@pytest.fixture
def small_disk():
    """A host, and a folder that there alone is a disk of its own."""
    with contextlib.closing(Network(1)) as network:
        (folder := network.folder / "disk").mkdir()
        network[0].run("mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder)
        yield network[0], folder


@pytest.mark.thorough
def test_a_full_disk_is_named_at_a_start_and_does_not_end_what_serves(small_disk):
    host, folder = small_disk
    env = dict.fromkeys(("TMPDIR", "RAY_TMPDIR", "XDG_STATE_HOME"), str(folder))
    command = ["launch", MODEL, "--device", "cpu", "--port", 0]
    with Background(*command, "--name", "full", host=host, env=env).serving() as launch:
        assert "No space left" in host.run("sh", "-c", f"cat /dev/zero > {folder}/filler", check=False).stderr
        os.kill(launch.status()["ranks"][0]["pid"], signal.SIGKILL)
        wait_for(lambda: launch.status()["restarts"], 60)
        assert launch.greedy(PROMPT, len(EXPECTED)) == EXPECTED
        assert [fault["detail"].split()[-1] for fault in launch.status()["faults"]] == ["SIGKILL"]

        second = muster(*command, host=host, env=env)
        assert second.returncode == 1 and f"cannot keep its files in {folder}: its disk is full" in second.stderr
        assert muster("stop", "full", host=host, env=env).returncode == 0 == launch.process.wait(60)
    left = host.run("find", folder, "-type", "f", "-printf", "%f\n").stdout.split()
    assert "record.json" in left and set(left) <= {"filler", "lock", "record.json", "log.jsonl", "requests.jsonl"}


@pytest.mark.thorough
def test_an_update_on_a_full_disk_is_refused_and_one_that_is_taken_outlives_its_controller(small_disk):
    host, folder = small_disk
    flags = ["--device", "cpu", "--port", 0]
    with Detached("full", MODEL, *flags, host=host, env={"XDG_STATE_HOME": str(folder)}).serving() as launch:
        host.run("sh", "-c", f"cat /dev/zero > {folder}/filler", check=False)
        refused = launch.muster("update", OTHER)
        assert refused.returncode == 1 and "the record cannot be written: No space left on device" in refused.stderr
        assert launch.greedy(PROMPT, len(EXPECTED)) == EXPECTED
        host.run("rm", folder / "filler")
        assert launch.muster("update", OTHER, "--no-wait").returncode == 0
        os.kill(launch.status()["controller"]["pid"], signal.SIGKILL)
        wait_for(lambda: launch.status()["revision"] == 2, 180)
        assert tuple(launch.greedy(PROMPT, len(EXPECTED))) == others_answer()


def test_a_record_is_read_from_a_folder_that_cannot_be_written(small_disk, tmp_path, monkeypatch):
    host, _ = small_disk
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with llama(name="past"):
        root = LocalRegistry().root
    root = root.rename(root.with_name(host.name))
    (root / "deep").mkdir()
    (root / "deep" / "record.json").write_text('{"schema": 1, "name": "deep", "spec": ' + "[" * 200_000)
    host.run("mount", "--bind", "-o", "ro", tmp_path, tmp_path)
    done = muster("status", "past", "--json", host=host, env={"XDG_STATE_HOME": str(tmp_path)})
    assert json.loads(done.stdout)["state"] == "stopped"
    assert done.stderr == f"warning: The record {root}/deep/record.json is damaged, and is skipped\n"


@pytest.mark.thorough
def test_a_launch_outlives_its_private_ray_and_still_drains():
    with Background("launch", MODEL, "--device", "cpu", "--port", 0).serving() as launch:
        stream = Stream(launch.url, PROMPT, 400)
        next(each for each in launch.processes() if each.name() == "gcs_server").kill()
        launch.wait_for_line("error: Ray's head does not answer")
        assert launch.request("GET", "/health").json() == {"state": "degraded", "detail": "Ray's head does not answer"}
        assert len(stream.result()) == 400
        os.kill(launch.status()["ranks"][0]["pid"], signal.SIGKILL)
        stream = Stream(launch.url, PROMPT, 400)
        wait_for(lambda: stream.tokens, 120)
        launch.process.terminate()
        assert len(stream.result()) == 400 and launch.process.wait(60) == 0
        assert launch.processes() == [] and not re.search("Traceback|SIGTERM", launch.output)


TWO_LOST_RAYS = """
import muster, psutil

for _ in range(2):
    with muster.launch("demo", device="cpu") as deployment:
        next(each for each in psutil.Process().children(recursive=True) if each.name() == "gcs_server").kill()
        print(len(deployment.generate([1], max_tokens=3, ignore_eos=True).token_ids))
"""


@pytest.mark.thorough
def test_a_program_that_has_lost_its_ray_can_launch_again_and_exits_in_good_order():
    done = subprocess.run([sys.executable, "-c", TWO_LOST_RAYS], capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stdout) == (0, "3\n3\n"), done.stderr


def test_a_status_that_is_asked_for_as_the_controller_ends_leaves_no_task_pending():
    with llama() as deployment:
        attached = deployment._attached
        unanswered = attached.controller._answering
        attached.controller._informed_at = time.monotonic() + 600  # so that the question is still open at the end
        with ThreadPoolExecutor() as pool, contextlib.closing(attached.client()) as client:
            asking = pool.submit(client.status)
            tasks = wait_for(lambda: list(unanswered))
            attached.stop(drain=False)
            assert asking.result().state == "stopped"
    assert all(task.done() for task in tasks)
