"""Signals to a real `muster launch` on its private Ray."""

import json
import os
import re
import signal

import pytest

from tests.support.commands import Background, muster
from tests.support.deployments import wait_for
from tests.support.llama import EXPECTED, MODEL, PROMPT
from tests.support.streams import Stream

LAUNCH = ["launch", MODEL, "--device", "cpu", "--port", 0, "--name", "signalled", "--skip-preflight"]


@pytest.mark.parametrize("when", [r"rank 0 on \S+: starting", "Serving "], ids=["loading", "serving"])
def test_sigkill_takes_the_ranks_and_the_private_ray_along(when):
    with Background(*LAUNCH) as launch:
        launch.wait_for_line(when)
        wait_for(lambda: any("muster.workers.process.rank" in process.cmdline() for process in launch.processes()), 120)
        (raylet,) = (process for process in launch.processes() if process.name() == "raylet")
        folder = re.search(r"(/[\w./-]*/muster-\w+)/session", " ".join(raylet.cmdline()))[1]
        launch.process.kill()
        wait_for(lambda: not launch.processes(), what="all that it started to end")
    assert not os.path.lexists(folder)


def test_sigterm_refuses_new_work_lets_open_requests_finish_and_exits_with_0():
    with Background(*LAUNCH, "--heartbeat-timeout", 120, "--orphan-timeout", 120) as launch:
        pid = launch.serving().status()["ranks"][0]["pid"]
        os.kill(pid, signal.SIGSTOP)  # so that the requests stay open for as long as the test needs
        streams = [Stream(launch.url, PROMPT, len(EXPECTED)) for _ in range(2)]
        wait_for(lambda: launch.status()["running"] == 2)
        launch.process.terminate()
        wait_for(lambda: launch.status()["state"] == "draining")
        assert Stream(launch.url, PROMPT, 1).ended().status == 503
        os.kill(pid, signal.SIGCONT)
        assert [stream.result() for stream in streams] == [EXPECTED] * 2
        assert launch.process.wait(60) == 0 and launch.processes() == []
        assert launch.output.endswith("Stopped.\n") and not re.search("Traceback|SIGTERM|Task was", launch.output)
    assert json.loads(muster("status", "signalled", "--json").stdout)["state"] == "stopped"
