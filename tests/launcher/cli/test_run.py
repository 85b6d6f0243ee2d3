"""`muster run` on a private Ray."""

import contextlib
import json
import os
import re
import signal
import sys

import psutil
import pytest

from muster.system.processes import ProcessId, end_processes
from tests.support.commands import Background, muster
from tests.support.deployments import wait_for

# Rank 1 fails in the first start. In the second, each rank leaves a daemon and waits.
SCRIPT = """
echo "start $TORCHELASTIC_RESTART_COUNT port $MASTER_PORT in $(pwd) home $HOME has $MINE,$GIVEN,$RAY_AUTH_TOKEN."
echo "nice $(nice)"
if [ $TORCHELASTIC_RESTART_COUNT = 0 ]; then
    touch began$RANK; while [ ! -e began0 ]; do sleep 0.02; done
    [ $RANK = 1 ] && echo broken && exit 5
else
    (trap '' TERM; setsid sleep 600 &); echo waiting $RANK
fi
sleep 600
"""


def test_a_run_keeps_the_users_setting_restarts_and_leaves_nothing_when_killed(tmp_path):
    flags = ["--dp", 2, "--device", "cpu", "--max-restarts", 1, "--env", "GIVEN=x y", "--log-dir", tmp_path / "logs"]
    variables = {"HOME": str(tmp_path), "MINE": "kept", "RAY_AUTH_TOKEN": "theirs"}
    variables |= (state := {"XDG_STATE_HOME": str(tmp_path)})
    with Background(
        "run", *flags, "--", "sh", "-c", SCRIPT, cwd=tmp_path, env=variables, wrapper=["nice", "-1"]
    ) as run:
        run.wait_for_line(r"(?s)waiting \d.*waiting \d")
        assert re.search(r"rank 1 on \S+ exited with status 5\. Its last lines:\n.*\n.*\n  \| broken\n", run.output)
        setting = re.escape(f"in {tmp_path} home {tmp_path} has kept,x y,theirs.\nnice {min(19, os.nice(0) + 1)}\n")
        starts = re.findall(rf"start (\d) port (\d+) {setting}", (tmp_path / "logs" / "rank-0.log").read_text())
        assert [start for start, _ in starts] == ["0", "1"] and starts[0][1] != starts[1][1]
        assert "[rank 1] waiting 1" in muster("logs", "--rank", 1, env=state).stdout
        run.process.kill()
        wait_for(lambda: not run.processes(), 30, "all of its processes to end")


@pytest.mark.parametrize(
    "end", ["SIGTERM", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("muster stop", "closed pipe"))]
)
def test_a_run_ends_though_nobody_reads_its_output(end, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    state, wrapper = {"XDG_STATE_HOME": str(tmp_path)}, ["sh", "-c", 'exec "$@" > "$0" 2>&1', pipe]
    with (
        Background("run", "--device", "cpu", "--name", "loud", "--", "yes", env=state, wrapper=wrapper) as run,
        pipe.open("rb") as reader,
    ):
        assert b"[rank 0] y\n" in reader
        status = json.loads(muster("status", "--json", env=state).stdout)
        assert (status["name"], status["kind"], status["state"]) == ("loud", "run", "serving")
        if end == "muster stop":
            assert muster("stop", env=state).stderr == "loud is stopped.\n"
        elif end == "SIGTERM":
            run.process.terminate()
        else:
            reader.close()
        assert run.process.wait(60) == 128 + signal.SIGTERM
        wait_for(lambda: not run.processes(), 30, "all of its processes to end")


def test_a_warning_to_every_process_as_slurm_sends_it_reaches_the_rank_once_and_ends_none(tmp_path):
    handler = "lambda number, _: os.write(1, b'got %d' % number + os.linesep.encode())"
    code = f"import os, signal, time; [signal.signal(n, {handler}) for n in (10, 12)]; print('ready'); time.sleep(600)"
    with Background("run", "--device", "cpu", "--skip-preflight", "--", sys.executable, "-S", "-c", code) as run:
        run.wait_for_line(r"\[rank 0\] ready")
        everyone = sorted(run.processes(), key=lambda each: each.pid == run.process.pid)
        lasting = [each for each in everyone if each.name() in ("gcs_server", "raylet") or "muster-" in each.name()]
        for process in everyone:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGUSR1)
        run.wait_for_line("Passing on SIGUSR1")
        run.process.send_signal(signal.SIGUSR2)
        run.wait_for_line("got 12")
        assert run.output.count("got 10") == 1
        assert len(lasting) >= 5 and all(each.status() != psutil.STATUS_ZOMBIE for each in lasting)


@pytest.mark.thorough
def test_a_detached_run_is_restored_with_its_size_and_its_variables_and_then_stopped(tmp_path):
    state, log = {"XDG_STATE_HOME": str(tmp_path)}, tmp_path / "muster" / "runs" / "kept" / "rank-1.log"
    flags = ["--detach", "--name", "kept", "--dp", 2, "--device", "cpu", "--skip-preflight", "--env", "WORD=first"]
    script = "echo start $MUSTER_RESTART_COUNT of $WORLD_SIZE with $WORD; exec sleep 600"
    with Background("run", *flags, "--", "sh", "-c", script, env=state) as run:
        try:
            assert run.process.wait(180) == 0
            wait_for(log.read_text)
            end_processes([ProcessId.of(each.pid) for each in run.processes()], 30)
            refused = muster("restore", env=state)
            assert refused.returncode == 1 and "Set WORD for this command" in refused.stderr
            restored = muster("restore", env=state | {"WORD": "second"})
            assert restored.returncode == 0 and restored.stderr.endswith("kept is serving\n"), restored.stderr
            wait_for(lambda: log.read_text() == "start 0 of 2 with first\nstart 1 of 2 with second\n", 60, "both lines")
        finally:
            muster("stop", "kept", env=state)
    assert "it ended with exit status 143" in muster("status", "kept", env=state).stdout


@pytest.mark.thorough
def test_a_run_outlives_its_ray_and_keeps_its_exit_status(tmp_path):
    script = "echo ready; while [ ! -e go ]; do sleep 0.02; done; exit 7"
    with Background("run", "--device", "cpu", "--", "sh", "-c", script, cwd=tmp_path) as run:
        run.wait_for_line(r"\[rank 0\] ready")
        next(each for each in run.processes() if each.name() == "gcs_server").kill()
        (tmp_path / "go").touch()
        assert run.process.wait(60) == 7 and run.processes() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dp", "2"], "name the program after --"),
        (["--", "no-such-program", "--dp", "x"], "no-such-program is not on the PATH"),
        (["--dp", "2", "--min-dp", "3", "--", "true"], "--min-dp 3 is more than --dp 2"),
        (["--log-dir", "/dev/null/logs", "--", "true"], "cannot keep the logs in /dev/null/logs"),
    ],
)
def test_mistakes_are_refused_before_ray_starts(arguments, message, tmp_path):
    done = muster("run", *arguments, env={"XDG_STATE_HOME": str(tmp_path)})
    assert done.returncode == 2
    assert done.stderr.startswith("error: ") and message in done.stderr
