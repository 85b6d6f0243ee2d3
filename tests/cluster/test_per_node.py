"""The same command on every node, with no Ray cluster beforehand."""

import contextlib
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.checkpoints import NEW_TOKENS, golden, tiny_checkpoint
from tests.support.commands import Background, Detached, muster
from tests.support.deployments import wait_for
from tests.support.namespaces import Network
from tests.support.streams import Stream, get

MODEL = "glm_moe_dsa"


@pytest.fixture(scope="module")
def network():
    with contextlib.closing(Network(3)) as network:
        (network.folder / "ray_bootstrap_config.yaml").unlink()  # muster must keep Ray quiet without it
        for host in network.hosts[1:]:
            with (network.folder / host.name / "hosts").open("a") as hosts:
                hosts.write(f"{network[0].address} node0\n")
        yield network


def launch_on(host, *flags, env=None):
    return Background("launch", tiny_checkpoint(MODEL), "--port", 0, *flags, host=host, env=env)


def assert_no_trace(network):
    """No process or folder is left, and nothing tried to reach the outside."""
    wait_for(lambda: not [pid for host in network.hosts for pid in host.processes()])
    assert not list(network.folder.glob("node*/muster-*"))
    assert [host.unroutable_attempts() for host in network.hosts] == [0, 0, 0]


def test_ipv6_nodes_serve_the_right_tokens_and_end_when_node_0_is_killed(network):
    flags = ("--tp", 2, "--nnodes", 2, "--dist-init-addr", f"[{network[0].address6}]:5000", "--node-rank")
    with launch_on(network[1], *flags, 1) as follower:
        follower.wait_for_line("calling node 0")
        with launch_on(network[0], *flags, 0).serving() as leader:
            prompt, tokens = golden(MODEL)[1]
            assert leader.greedy(prompt, NEW_TOKENS) == tokens
            assert [rank["node"] for rank in leader.status()["ranks"]] == ["node0", "node1"]
            assert f"Joined as {network[1].address6}" in follower.output
            leader.process.kill()
            assert follower.process.wait(30) == 1
            assert "error: node 0 at [fd77::1]:5000 is gone" in follower.output
            assert_no_trace(network)


@pytest.mark.thorough
def test_under_slurm_nodes_need_no_flags_and_drain_together(network):
    """Node 0's name means 127.0.1.1 on node 0. Ranks 1 and 2 share a host, so they also show that two do not clash."""
    step = {"SLURM_JOB_ID": "9", "SLURM_STEP_NODELIST": "node[0-2]", "SLURM_STEP_NUM_TASKS": "3"}
    step["SLURM_CONF"] = os.devnull  # or `scontrol` asks DNS for its controller
    with contextlib.ExitStack() as closers:
        nodes = [
            closers.enter_context(launch_on(network[min(rank, 1)], "--pp", 3, env=step | {"SLURM_NODEID": str(rank)}))
            for rank in range(3)
        ]
        leader, (prompt, tokens) = nodes[0].serving(), golden(MODEL)[0]
        assert [rank["node"] for rank in leader.status()["ranks"]] == ["node0", "node1@1", "node1@2"]
        reply = closers.enter_context(ThreadPoolExecutor()).submit(leader.greedy, prompt, 100)
        wait_for(lambda: reply.done() or leader.status()["running"])
        for node in reversed(nodes):
            node.process.send_signal(signal.SIGTERM)
        assert reply.result()[:NEW_TOKENS] == tokens and len(reply.result()) == 100
        assert [node.process.wait(30) for node in nodes] == [0, 0, 0]
        assert "Node 0 has finished" in nodes[2].output and "(raylet)" not in leader.output
        assert_no_trace(network)


@contextlib.contextmanager
def detached_on_two_nodes(network, name):
    """Yields node 0's launch, and a function that runs its command again."""
    flags = ("--dp", 2, "--fronts", 2, "--host", "0.0.0.0", "--port", 30000, "--skip-preflight", "--nnodes", 2)
    flags = (tiny_checkpoint(MODEL), *flags, "--dist-init-addr", "node0:5000", "--node-rank")
    with Detached(name, *flags, 1, host=network[1]) as follower, Detached(name, *flags, 0, host=network[0]) as leader:
        assert follower.process.wait(180) == 0 and "This node serves until `muster stop`" in follower.output
        yield leader.serving(), lambda: Detached(name, *flags, 0, host=network[0])


@pytest.mark.thorough
def test_a_detached_cluster_is_formed_anew_around_its_ranks_when_the_controller_is_killed(network):
    with detached_on_two_nodes(network, "formed") as (leader, _):
        before = leader.status()
        assert [rank["node"] for rank in before["ranks"]] == ["node0", "node1"]
        os.kill(before["controller"]["pid"], signal.SIGKILL)
        wait_for(lambda: leader.status()["controller"] != before["controller"], 120)
        assert leader.greedy(golden(MODEL)[0][0], NEW_TOKENS) == golden(MODEL)[0][1]
        after = leader.status()
        assert [rank["pid"] for rank in after["ranks"]] == [rank["pid"] for rank in before["ranks"]]
        assert (after["state"], after["restarts"], after["fronts"]) == ("serving", 0, before["fronts"])
        assert muster("stop", "formed", host=network[1]).stderr == "formed is stopped.\n"
        assert_no_trace(network)


@pytest.mark.thorough
def test_node_0_takes_its_replicas_back_and_the_others_can_stop_without_it(network):
    def crash_node_0():
        network[0].crash()
        for folder in network.folder.glob("node0/muster-*"):  # as a reboot would
            shutil.rmtree(folder)

    def status():
        with network[1].network():
            return get(before["fronts"][1]["url"] + "/status").json()

    with detached_on_two_nodes(network, "back") as (leader, again):
        before, (prompt, tokens) = leader.status(), golden(MODEL)[0]
        crash_node_0()
        wait_for(lambda: re.search("Ray's head at .* does not answer", status()["detail"]))
        with network[1].network():
            assert Stream(before["fronts"][1]["url"], prompt, NEW_TOKENS).result() == tokens
        with again().serving() as leader:
            after = wait_for(lambda: (now := leader.status())["restarts"] and now["state"] == "serving" and now, 120)
            assert [replica["restarts"] for replica in after["replicas"]] == [1, 0]
            assert after["ranks"][1]["pid"] == before["ranks"][1]["pid"] and after["fronts"][1] == before["fronts"][1]
            assert leader.greedy(prompt, NEW_TOKENS) == tokens
            wait_for(lambda: "raylet" in {psutil.Process(pid).name() for pid in network[1].processes()}, 120)

            crash_node_0()
            assert muster("stop", "back", host=network[1]).stderr == "back is stopped.\n"
            assert_no_trace(network)


def test_a_node_that_never_joins_is_named_on_every_node(network):
    flags = ("--pp", 3, "--nnodes", 3, "--dist-init-addr", "node0:5000", "--node-rank")
    with launch_on(network[2], *flags, 2) as follower:
        follower.wait_for_line("calling node 0")
        done = muster("launch", "demo", "--port", 0, "--cluster-timeout", 2, *flags, 0, host=network[0])
        assert (done.returncode, follower.process.wait(30)) == (1, 1)
        for output in (done.stderr, follower.output):
            assert "node 1 did not join at node0:5000 within 2 s" in output
    assert_no_trace(network)


@pytest.mark.thorough
def test_a_follower_ends_when_node_0_drops_off_the_network(network):
    flags = ("--pp", 3, "--nnodes", 3, "--dist-init-addr", "node0:5000", "--node-rank")
    with launch_on(network[0], *flags, 0) as leader:
        leader.wait_for_line("waiting for node 1, node 2")
        with launch_on(network[1], "--cluster-timeout", 5, *flags, 1) as follower:
            follower.wait_for_line("Node 0 answered")
            with network.cut(0):
                assert follower.process.wait(30) == 1
            assert "is gone (Connection timed out)" in follower.output or "No route to host" in follower.output


def test_without_a_token_it_says_how_to_make_one(network):
    flags = ("--nnodes", 2, "--dist-init-addr", "node0:5000", "--node-rank", 1)
    done = muster("launch", "demo", *flags, host=network[1], env={"RAY_AUTH_TOKEN": ""})
    assert done.returncode == 2 and "`ray get-auth-token --generate`" in done.stderr
