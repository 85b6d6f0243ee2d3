"""Faults of another engine are named, and only its replica is started again."""

import os
import signal
import threading
import time

import pytest

from muster.errors import DeploymentError
from tests.support.deployments import deploy, wait_for
from tests.support.fake_engine import following
from tests.support.relaying import Fakes, client, recovered
from tests.support.streams import Stream

# A sound engine keeps these deadlines on a busy machine too.
QUICK, LOAD_S = {"heartbeat_timeout": 3, "step_timeout": 6}, 8


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    fakes = Fakes(tmp_path_factory.mktemp("pair"))
    with fakes.deploy("sglang", dp=2, max_restarts=50, **QUICK) as deployment:
        yield fakes, deployment


@pytest.mark.parametrize(
    ("harm", "kind", "detail"),
    [
        (signal.SIGKILL, "dead", "was killed by SIGKILL"),
        (signal.SIGSTOP, "frozen", "has been stopped for"),
        ("hang", "stuck", "no request has advanced for over 6 s (--step-timeout), though it answers at /health"),
    ],
)
def test_a_fault_under_a_stream_is_named_and_the_other_replica_finishes_it(pair, harm, kind, detail):
    fakes, deployment = pair
    before, stream = deployment.status(), Stream(deployment.url, "Hi", 100).under_way()
    pid = fakes.notes("request")[-1]["pid"]
    if isinstance(harm, str):
        fakes.tell(pid, harm)
    else:
        os.kill(pid, harm)
    assert stream.result() == following("Hi", 100)
    after = recovered(deployment, before.restarts + 1)
    fault, (victim,) = after.faults[-1], (rank for rank in before.ranks if rank.pid == pid)
    assert (fault.kind, fault.rank, fault.log) == (kind, victim.rank, (f"fake engine {pid} is loading",))
    assert detail in fault.detail and fakes.is_gone(pid)
    assert (
        after.restarts == before.restarts + 1 and after.ranks[1 - victim.rank].pid == before.ranks[1 - victim.rank].pid
    )


@pytest.mark.parametrize(
    ("harm", "kind", "detail"),
    [("sick", "crashed", "last with status 503"), ("deaf", "frozen", "no answer at /health")],
)
def test_an_idle_engine_that_fails_its_health_route_is_named(pair, harm, kind, detail):
    fakes, deployment = pair
    before = deployment.status()
    fakes.tell(before.ranks[1].pid, harm)
    fault = recovered(deployment, before.restarts + 1).faults[-1]
    assert (fault.kind, fault.rank) == (kind, 1) and detail in fault.detail


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["sglang", "vllm", "command"])
def test_a_long_unstreamed_request_is_not_taken_for_a_hang(tmp_path, engine):
    with Fakes(tmp_path).deploy(engine, "--token-s", 0.1, **QUICK) as deployment, client(deployment) as http:
        assert http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 100}).status_code == 200
        assert deployment.status().faults == ()


@pytest.mark.thorough
def test_a_slow_start_is_waited_for_while_it_shows_progress(tmp_path):
    for name in ("hold", "chatter"):
        (tmp_path / name).touch()
    fakes = Fakes(tmp_path)

    def release():
        wait_for(lambda: fakes.notes("start"), 120)
        time.sleep(1.5 * LOAD_S)
        (tmp_path / "hold").unlink()

    threading.Thread(target=release, daemon=True).start()
    with fakes.deploy("vllm", load_timeout=LOAD_S) as deployment:
        assert deployment.status().restarts == 0


def test_a_start_without_progress_fails_with_its_last_lines_and_leaves_nothing(tmp_path):
    (tmp_path / "hold").touch()
    fakes = Fakes(tmp_path)
    with pytest.raises(
        DeploymentError, match=rf"(?s)no progress for {LOAD_S} s .*Connection refused.*fake engine \d+ is loading"
    ):
        fakes.deploy("vllm", load_timeout=LOAD_S)
    (start,) = fakes.notes("start")
    wait_for(lambda: fakes.is_gone(start["pid"]))


def test_a_command_that_ends_at_once_fails_the_launch_with_its_words():
    words = ["sh", "-c", "echo no such flag: $1 >&2; exit 2", "{port}", "--fast"]
    with pytest.raises(DeploymentError, match=r"(?s)exited with status 2.*no such flag: --fast"):
        deploy(None, engine="command", engine_args=words)
