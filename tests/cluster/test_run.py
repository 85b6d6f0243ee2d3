"""`muster run` on a real cluster of three nodes."""

import json
import os
import re
import signal
import sys
from pathlib import Path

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


@pytest.mark.thorough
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


EXAMPLE = Path(__file__).parents[2] / "examples" / "train_ddp.py"
# Runs the example, slowly until there is a file `hurry`.
PACED = """
import builtins, os, runpy, sys, time
def paced(line):
    os.write(1, f"{line}\\n".encode())
    time.sleep(0 if os.path.exists("hurry") else 1)
builtins.print, sys.argv = paced, sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.thorough
def test_a_ddp_job_loses_a_node_gains_it_again_and_finishes_every_step(ray_cluster, tmp_path):
    steps, home = 400, ray_cluster[0]
    flags = ["--address", ray_cluster.address, "--exclude", "node0", "--device", "cpu", "--nnodes", 2, "--dp", 2]
    flags += ["--min-dp", 1, "--orphan-timeout", 10, "--drain-timeout", 5, "--skip-preflight"]
    job = ["python", "-c", PACED, EXAMPLE, "--steps", steps, "--checkpoint", "ddp.pt", "--save-every", 3]
    with Background("run", *flags, "--", *job, host=home, cwd=tmp_path) as run:
        run.wait_for_line(r"(?s)saved after 3 steps.*step 3: .* over 2 ranks")
        try:
            ray_cluster[1].crash()  # with rank 0
            run.wait_for_line("over 1 ranks")
        finally:
            ray_cluster.renew(1)
        run.wait_for_line(r"(?s)warned to save.*over 2 ranks")
        (tmp_path / "hurry").touch()
        assert run.process.wait(180) == 0
        starts = run.output.split("Starting again, which costs no restart.")
    saved = reached = 0
    for start, ranks in zip(starts, "212", strict=True):
        made = re.findall(r"step (\d+): loss (\S+) over (\d) ranks", start)
        first = int(made[0][0])
        assert saved <= first <= reached  # a kill may come between a save and its line
        saved, reached = int(re.findall(r"saved after (\d+) steps", start)[-1]), first + len(made)
        assert [(int(step), over) for step, _, over in made] == [(step, ranks) for step in range(first, reached)]
    assert saved == reached == steps and float(made[-1][1]) < 0.1


@pytest.mark.thorough
def test_a_detached_run_outlives_its_controller_leaves_a_drained_node_and_keeps_its_exit_status(ray_cluster, tmp_path):
    def ask(*arguments):
        return muster(*arguments, "--address", ray_cluster.address, host=ray_cluster[0])

    def status():
        return json.loads(ask("status", "left", "--json").stdout)

    script = """
    trap 'echo saved; exit 0' USR1
    echo start $MUSTER_RESTART_COUNT on $(hostname) with $WORD
    while [ ! -e end ]; do echo $((count += 1)); sleep 0.1; done
    exit 7
    """
    flags = ["--address", ray_cluster.address, "--name", "left", "--detach", "--skip-preflight", "--log-dir", tmp_path]
    flags += ["--dp", 1, "--env", "WORD=given"]
    log, node = tmp_path / "rank-0.log", None
    try:
        done = muster("run", *flags, "--", "sh", "-c", script, host=ray_cluster[0], cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        first = status()
        node, before = first["ranks"][0]["node"], first["controller"]["pid"]
        os.kill(before, signal.SIGKILL)
        wait_for(lambda: status()["controller"]["pid"] != before, 120, "the next controller")
        assert ask("drain", node).returncode == 0
        wait_for(lambda: "start 1" in log.read_text(), 60, "its next start")
        (tmp_path / "end").touch()
        final = wait_for(lambda: (now := status())["exit_status"] is not None and now, 60, "its end")
        assert (final["state"], final["exit_status"], final["restarts"]) == ("failed", 7, 0)
        other = "node2" if node == "node1" else "node1"
        started, *counts = log.read_text().partition(f"\nsaved\nstart 1 on {other} with given\n")[0].splitlines()
        assert started == f"start 0 on {node} with given"
        assert set(counts) == {str(count) for count in range(1, int(counts[-1]) + 1)}
        assert "[rank 0] saved" in ask("logs", "left").stdout
    finally:
        ask("stop", "left")
        if node is not None:
            ask("undrain", node)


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
