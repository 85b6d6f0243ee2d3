"""Deployments that outlive their launcher, their controller and its node, on a shared cluster."""

import contextlib
import json
import os
import signal

import psutil
import pytest

from muster.system.processes import ProcessId
from tests.support import logical_gpus
from tests.support.commands import Background, Detached, muster
from tests.support.deployments import wait_for
from tests.support.llama import EXPECTED, MODEL, PROMPT
from tests.support.namespaces import RayCluster
from tests.support.streams import Stream, get

KEY = {"Authorization": "Bearer sesame"}
FLAGS = ["--port", 0, "--host", "0.0.0.0", "--api-key", "sesame", "--skip-preflight"]

HELD = """
groups = ray.util.placement_group_table().items()
print(sorted(id for id, group in groups if group["state"] != "REMOVED" and "GPU" in group["bundles"][0]))
"""


def on_gpus(cluster, name, *flags, env=None):
    """Launched on node 1, with its one rank on node 2."""
    flags = [*FLAGS, "--address", cluster.address, "--device", "cuda", "--dtype", "float32", *flags]
    return Detached(name, MODEL, *flags, "--exclude", "node1", host=cluster[1], env=env, program=logical_gpus.MUSTER)


def status_at(host, url):
    with host.network():
        return get(f"{url}/status", headers=KEY).json()


def answer_at(host, url):
    with host.network():
        return Stream(url, PROMPT, len(EXPECTED), headers=KEY).result()


def own_processes(*hosts):
    """Every process of a deployment has one of these among its ancestors."""
    found = []
    for pid in (pid for host in hosts for pid in host.processes()):
        with contextlib.suppress(psutil.Error):
            if psutil.Process(pid).name() == "muster-watchdog":
                found.append(pid)
    return found


def test_gpus_stay_reserved_through_a_controllers_death_and_a_stop_frees_them(ray_cluster):
    head, at = ray_cluster[0], ["--address", ray_cluster.address]
    with on_gpus(
        ray_cluster, "kept", "--fronts", 3, "--front-nodes", "node0,node2", env={"HF_TOKEN": "hf_secret"}
    ) as launch:
        before = status_at(ray_cluster[1], launch.serving().url)
        urls = {front["node"]: front["url"] for front in before["fronts"]}
        assert [answer_at(head, urls[host.name]) for host in ray_cluster.hosts] == [EXPECTED] * 3
        assert {status_at(head, url)["generated_tokens"] for url in urls.values()} == {3 * len(EXPECTED)}
        held = ray_cluster.python(HELD)
        assert len(json.loads(held.replace("'", '"'))) == 1
        found = json.loads(muster("status", "--all", "--json", *at, host=head).stdout)
        nodes = [tuple(node.values()) for node in found["nodes"]]
        assert nodes == [("node0", 0, 0, False), ("node1", 4, 4, False), ("node2", 2, 1, False)]
        (kept,) = found["deployments"]
        assert [kept[key] for key in ("name", "kind", "state", "gpus")] == ["kept", "launch", "serving", {"node2": 1}]

        os.kill(before["controller"]["pid"], signal.SIGKILL)
        wait_for(lambda: status_at(head, urls["node2"])["controller"] != before["controller"], 120)
        script = f"""
import muster
import msgspec
from muster.launcher.registry.shared import ClusterRegistry

with muster.connect("kept") as deployment:
    print(deployment.generate({PROMPT}, max_tokens={len(EXPECTED)}, temperature=0).token_ids)
    status = deployment.status()
    print([status.state, status.restarts, status.ranks[0].pid, [front.pid for front in status.fronts]])
print(msgspec.json.encode(ClusterRegistry().find("kept").record).decode())
{HELD}"""
        tokens, after, record, still_held = ray_cluster.python(script).splitlines()
        assert (tokens, still_held) == (str(EXPECTED), held)
        assert after == str(["serving", 0, before["ranks"][0]["pid"], [front["pid"] for front in before["fronts"]]])
        assert json.loads(record)["spec"]["schema"] == 2 and "sesame" not in record and "hf_secret" not in record

        assert muster("stop", "kept", *at, host=head).returncode == 0
        assert ray_cluster.python(HELD) == "[]"
        wait_for(lambda: not own_processes(*ray_cluster.hosts))


@pytest.mark.thorough
def test_another_node_takes_over_from_one_that_is_cut_off_and_the_old_controller_yields(ray_cluster):
    head, home, _ = ray_cluster.hosts
    try:
        with on_gpus(ray_cluster, "moved", "--fronts", 2).serving() as launch:
            before, held = status_at(home, launch.url), ray_cluster.python(HELD)
            url, old = before["fronts"][1]["url"], ProcessId.of(before["controller"]["pid"])
            with ray_cluster.cut(1):
                wait_for(lambda: status_at(head, url)["state"] == "degraded")
                assert answer_at(head, url) == EXPECTED
                new = wait_for(lambda: (now := status_at(head, url)["controller"])["node"] != "node1" and now, 120)
            wait_for(lambda: not old.find(), 60, "the old controller to yield")
            wait_for(lambda: json.loads(launch.muster("status", "--json").stdout)["controller"] == new, 120)
            after = wait_for(lambda: (now := status_at(head, url))["state"] == "serving" and now, 60)
            assert (after["controller"], after["restarts"], ray_cluster.python(HELD)) == (new, 0, held)
            assert after["ranks"][0]["pid"] == before["ranks"][0]["pid"]
            assert answer_at(home, launch.url) == EXPECTED

            with ray_cluster.cut(1):
                wait_for(lambda: any("its node is lost" in e["message"] for e in status_at(head, url)["events"]), 120)
                assert muster("stop", "moved", "--address", ray_cluster.address, host=head).returncode == 0
                assert ray_cluster.python(HELD) == "[]" and own_processes(home)
            wait_for(lambda: not own_processes(*ray_cluster.hosts), 120, "the node to learn of the stop")
            assert json.loads(launch.muster("status", "--json").stdout)["state"] == "stopped"
    finally:
        ray_cluster.renew(1)


@pytest.mark.thorough
def test_a_replica_moves_off_the_controllers_node_when_that_is_lost(ray_cluster):
    head = ray_cluster[0]
    flags = [*FLAGS, "--address", ray_cluster.address, "--device", "cpu", "--fronts", 2, "--front-nodes", "node2"]
    try:
        with Detached("heir", MODEL, *flags, host=ray_cluster[1], stop_from=head).serving() as launch:
            before = status_at(ray_cluster[1], launch.url)
            assert before["ranks"][0]["node"] == before["controller"]["node"] == "node1"
            ray_cluster[1].crash()
            assert answer_at(head, before["fronts"][1]["url"]) == EXPECTED  # it waits for the move
            after = json.loads(muster("status", "heir", "--json", "--address", ray_cluster.address, host=head).stdout)
            assert "node1" not in {each["node"] for each in (after["controller"], *after["ranks"], *after["fronts"])}
            assert [(fault["node"], fault["kind"]) for fault in after["faults"]] == [("node1", "unreachable")]
    finally:
        ray_cluster.renew(1)


@pytest.mark.thorough
def test_deployments_outlive_the_head_say_so_and_can_be_stopped():
    with contextlib.closing(RayCluster(gpus=(0, 0))) as cluster, contextlib.ExitStack() as launches:
        head, node = cluster.hosts
        flags = [MODEL, *FLAGS, "--address", cluster.address, "--device", "cpu", "--exclude", "node0"]
        attached = launches.enter_context(Background("launch", *flags, host=node))
        beside = launches.enter_context(Detached("beside", *flags, host=node))
        headless = launches.enter_context(Detached("headless", *flags, "--fronts", 2, host=head))
        urls = [attached.serving().url, beside.serving().url]
        urls.append(status_at(head, headless.serving().url)["fronts"][1]["url"])
        with node.network():
            streams = [Stream(url, PROMPT, 200, headers=KEY) for url in urls]
        head.crash()
        named = f"Ray's head at {cluster.address} does not answer"
        wait_for(lambda: all(named in status_at(node, url)["detail"] for url in urls), 60, "the head to be named")
        assert [len(stream.result()) for stream in streams] == [200] * 3

        for pid in node.processes():  # as Ray does by itself, after a minute
            with contextlib.suppress(psutil.Error):
                if (process := psutil.Process(pid)).name() == "raylet":
                    process.kill()
        assert [answer_at(node, url) for url in urls] == [EXPECTED] * 3
        attached.process.terminate()
        assert attached.process.wait(60) == 0 and "Traceback" not in attached.output
        for name in ("beside", "headless"):
            done = muster("stop", name, host=node)
            assert (done.returncode, done.stderr) == (0, f"{name} is stopped.\n")
        wait_for(lambda: not own_processes(node))
