"""Jobs on a real Slurm, and each way in which it ends them."""

import contextlib
import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.support import fake_engine, llama, relaying, slurm_task
from tests.support.commands import MUSTER
from tests.support.deployments import wait_for
from tests.support.slurm import SlurmCluster
from tests.support.streams import Stream, get

pytestmark = pytest.mark.thorough

EXAMPLE = Path(__file__).parents[2] / "examples/slurm.sbatch"
URL, KEY = "http://127.0.0.1:8000", {"Authorization": "Bearer sesame"}
FLAGS = ["--device", "cpu", "--port", 8000, "--skip-preflight", "--heartbeat-timeout", 120, "--orphan-timeout", 120]


@pytest.fixture
def slurm():
    with contextlib.closing(SlurmCluster(2)) as cluster:
        yield cluster


class Job:
    """Its `muster` takes the arguments of `will_launch` in place of the script's."""

    def __init__(self, slurm, folder):
        self._slurm, self._folder, self._output = slurm, folder, folder / "output"
        (folder / "muster").write_text(f"#!/bin/sh\nexec {sys.executable} -P {slurm_task.__file__} {folder}\n")
        (folder / "muster").chmod(0o755)

    def will_launch(self, *arguments):
        (self._folder / "arguments").write_text(json.dumps(["launch", *map(str, [*FLAGS, *arguments])]))
        for each in self._folder.glob("*.status"):
            each.unlink()
        self._output.write_text("")

    def submit(self, *arguments):
        env = {"PATH": f"{self._folder}:{self._slurm.environment['PATH']}", "MUSTER_API_KEY": "sesame"}
        self.id = self._slurm.run("sbatch", "--parsable", "--output", self._output, *arguments, env=env)

    @property
    def output(self):
        return self._output.read_text()

    def open_streams(self, count, prompt, max_tokens):
        """The ranks are stopped, so these go on only with the SIGCONT that Slurm sends just before its SIGTERM."""
        wait_for(lambda: "Serving " in self.output or self.statuses(), 180, "the job to serve")
        assert not self.statuses(), self.output
        with self._slurm[0].network():
            for rank in get(f"{URL}/status", headers=KEY).json()["ranks"]:
                os.kill(rank["pid"], signal.SIGSTOP)
            streams = [Stream(URL, prompt, max_tokens, headers=KEY) for _ in range(count)]
            wait_for(lambda: get(f"{URL}/status", headers=KEY).json()["running"] == count)
        return streams

    def statuses(self):
        return {each.stem: each.read_text() for each in self._folder.glob("*.status")}

    def ended(self):
        """A task that Slurm had to kill leaves no status."""
        wait_for(lambda: not self._slurm.run("squeue", "--noheader", "--states=running,completing"), 120)
        assert not re.search("Traceback|failed|lost", self.output), self.output
        return self.statuses()


def fake(folder):
    engine = [*relaying.COMMAND, "--host", "{host}", "--port", "{port}", "--folder", folder]
    return ["--engine", "command", "--", *engine]


def test_the_example_finishes_its_requests_at_a_requeue_and_at_its_time_limit(slurm, tmp_path):
    job = Job(slurm, tmp_path)
    job.will_launch(llama.MODEL, "--pp", 2)
    job.submit(EXAMPLE)
    streams = job.open_streams(2, llama.PROMPT, len(llama.EXPECTED))
    slurm.run("scontrol", "requeue", job.id)
    assert [stream.result() for stream in streams] == [llama.EXPECTED] * 2
    assert job.ended() == {"node0": "0", "node1": "0"}

    job.will_launch(relaying.MODEL, "--dp", 2, *fake(tmp_path))
    slurm.run("scontrol", "update", f"JobId={job.id}", "StartTime=now")
    streams = job.open_streams(2, [1, 2], 200)
    slurm.run("scontrol", "update", f"JobId={job.id}", "EndTime=now+3")
    assert [stream.result() for stream in streams] == [fake_engine.following([1, 2], 200)] * 2
    assert job.ended() == {"node0": "0", "node1": "0"} and "DUE TO TIME LIMIT" in job.output


def test_scancel_cuts_an_endless_request_before_slurm_would_kill_the_job(slurm, tmp_path):
    job = Job(slurm, tmp_path)
    job.will_launch(relaying.MODEL, *fake(tmp_path), "--token-s", 0.5)
    job.submit("--wrap", "exec muster")
    (stream,) = job.open_streams(1, [1, 2], 1000)
    slurm.run("scancel", job.id)
    assert "stopped" in stream.ended().error["message"] and len(stream.tokens) > 10
    assert job.ended() == {"node0": "0"}


def test_check_env_under_srun_gives_one_report_with_the_link(slurm):
    report = json.loads(slurm.run("srun", "-N2", *MUSTER, "check-env", "--network", "--json", "--timeout", 100))
    assert [node["name"] for node in report["nodes"]] == ["node0", "node1"]
    assert {"links", "collective"} <= {each["check"] for each in report["findings"] if each["level"] == "ok"}
    assert report["network"]["links"]
