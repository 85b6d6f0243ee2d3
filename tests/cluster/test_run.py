"""`muster run` on a real cluster of three nodes."""

import json
import re
import signal
import sys

import pytest

from tests.support.commands import Background, muster
from tests.support.deployments import wait_for


def test_a_command_that_one_node_lacks_starts_on_none(ray_cluster, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    (tools / "train").write_text(f"#!/bin/sh\ntouch {tmp_path}/started\n")
    (tools / "train").chmod(0o755)
    ray_cluster[2].run("mount", "-t", "tmpfs", "tmpfs", tools)
    try:
        flags = ["--address", ray_cluster.address, "--device", "cpu", "--nnodes", 3, "--dp", 3]
        done = muster("run", *flags, "--", tools / "train", host=ray_cluster[0])
    finally:
        ray_cluster[2].run("umount", tools)
    assert done.returncode == 2
    assert done.stderr.endswith(f"error: {tools}/train does not exist on node2\n")
    assert not (tmp_path / "started").exists()


def test_a_ray_of_another_version(ray_cluster):
    pretend = "import ray; ray.__version__ = '2.99.0'; from muster.launcher.cli.main import main; main()"
    command = [sys.executable, "-c", pretend, "run", "--address", ray_cluster.address, "--", "true"]
    done = ray_cluster[0].run(*command, check=False)
    assert done.returncode == 1
    assert re.search(r"error: .*2\.99\.0", done.stderr) and "Traceback" not in done.stderr


def test_a_wrong_token(ray_cluster):
    flags, wrong = ["--address", ray_cluster.address], {"RAY_AUTH_TOKEN": "wrong"}
    done = muster("run", *flags, "--", "true", host=ray_cluster[0], env=wrong)
    assert done.returncode == 1
    assert "wants a token, and ours is missing or wrong" in done.stderr and "Traceback" not in done.stderr


# Stands in for an engine: node 0 listens at the address that it was given, and the other connects to it.
ENGINE = """
import json, os, socket, sys, time
host, port = sys.argv[1].split(":")
if "--headless" not in sys.argv:
    socket.create_server(("", int(port))).accept()
else:
    while socket.socket().connect_ex((host, int(port))):
        time.sleep(0.05)
print(json.dumps([*sys.argv[2:], os.environ["CUDA_VISIBLE_DEVICES"], os.environ["GLOO_SOCKET_IFNAME"]]))
time.sleep(600)
"""


def test_per_node_processes_meet_and_end_with_a_killed_launcher(ray_cluster):
    flags = ["--address", ray_cluster.address, "--tp", 2, "--pp", 2, "--nnodes", 2, "--per-node", "--skip-preflight"]
    wrapper = ["sh", "-c", '(setsid sleep 600 & echo pid $!); echo pid $$; exec "$@"', "-"]
    command = ["python", "-c", ENGINE, "{dist_init_addr}", "{node_rank}/{nnodes}", "{tp}x{pp}", "{headless}"]
    with Background("run", *flags, "--", *wrapper, *command, host=ray_cluster[0]) as run:
        lines = [json.loads(run.wait_for_line(rf"\[node {node}\] (\[.*)\n")[1]) for node in (0, 1)]
        assert lines == [["0/2", "2x2", "0,1", "eno1"], ["1/2", "2x2", "--headless", "0,1", "eth0"]]
        pids = {int(pid) for pid in re.findall(r"pid (\d+)", run.output)}
        assert len(pids) == 4 and pids <= {*ray_cluster[1].processes(), *ray_cluster[2].processes()}
        run.process.kill()
        wait_for(lambda: not pids & {*ray_cluster[1].processes(), *ray_cluster[2].processes()}, 60, "their end")


def test_a_lost_node_is_named_and_the_run_moves_off_it(ray_cluster):
    flags = ["--address", ray_cluster.address, "--device", "cpu", "--nnodes", 2, "--dp", 2, "--skip-preflight"]
    script = "trap 'exit 0' INT; echo start $TORCHELASTIC_RESTART_COUNT on $(hostname); sleep 600 & wait"
    with Background("run", *flags, "--max-restarts", 1, "--", "sh", "-c", script, host=ray_cluster[0]) as run:
        run.wait_for_line(r"\[rank 1\] start 0 on node1")
        ray_cluster[1].crash()
        try:
            run.wait_for_line(r"\[rank 1\] start 1 on node2")
            run.wait_for_line(r"\[rank 0\] start 1 on node0")
            assert "node1 was lost, with rank 1" in run.output
            run.process.send_signal(signal.SIGINT)
            assert run.process.wait(60) == 0
        finally:
            ray_cluster.renew(1)


@pytest.mark.thorough
@pytest.mark.parametrize("through", ["address", "jobs_url"])
def test_a_submitted_run_is_found_at_either_address(ray_cluster, through):
    at, name = ["--address", getattr(ray_cluster, through)], f"by-{through}"
    flags = ["--name", name, "--device", "cpu", "--dp", 2, "--nnodes", 2, "--skip-preflight"]
    submit = ["submit", "--address", ray_cluster.jobs_url, "run", *flags]
    with Background(*submit, "--", "sh", "-c", "echo I am $RANK; sleep 600", host=ray_cluster[2]) as run:
        try:
            run.wait_for_line(r"(?s)I am \d.*I am \d")
            status = json.loads(muster("status", name, "--json", *at, host=ray_cluster[2]).stdout)
            assert (status["name"], status["state"]) == (name, "serving" if through == "address" else "running")
            if through == "address":
                (row,) = json.loads(muster("status", "--all", "--json", *at, host=ray_cluster[0]).stdout)["deployments"]
                assert (row["name"], row["kind"], row["state"], len(row["gpus"])) == (name, "run", "serving", 2)
            assert muster("logs", name, "--rank", 1, *at, host=ray_cluster[2]).stdout.endswith("[rank 1] I am 1\n")
        finally:
            stop = muster("stop", name, *at, host=ray_cluster[2])
        assert (stop.returncode, run.process.wait(60)) == (0, 128 + signal.SIGTERM)
