"""Telling faults apart, and from what only looks like one. Every rank is a real process."""

import functools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from muster.configs.health import HealthSettings
from muster.errors import DeploymentError
from muster.launcher.registry.local import LocalRegistry
from muster.system.processes import ProcessId
from tests.support import sabotage
from tests.support.checkpoints import NEW_TOKENS
from tests.support.deployments import wait_for
from tests.support.llama import EXPECTED, PROMPT, llama
from tests.support.sabotage import CURSE, on_curse, slow_steps, while_loading
from tests.support.streams import Stream, get

# A sound rank keeps these deadlines on a busy machine too.
HEARTBEAT_S, STEP_S, LOAD_S = 2, 5, 8


def fault_of_the_curse(before, **options):
    """The fault that the cursed prompt causes once. The request itself must come through."""
    with llama(before=before, **options) as deployment:
        assert len(Stream(deployment.url, CURSE, 3).result()) == 3
        (fault,) = deployment.status().faults
    return fault


@pytest.mark.parametrize(("number", "kind"), [(signal.SIGKILL, "dead"), (signal.SIGSTOP, "frozen")])
def test_a_rank_that_is_killed_or_frozen_under_load_is_named_and_no_request_hangs(number, kind, tmp_path):
    gate = functools.partial(sabotage.wait_for_file, tmp_path / "go")
    before = sabotage.together(slow_steps(0.2, starts=1), while_loading(gate, rank=0, starts=[1]))
    with llama(tp=2, pp=2, heartbeat_timeout=HEARTBEAT_S, before=before) as deployment:
        old = [ProcessId.of(rank.pid) for rank in deployment.status().ranks]
        assert get(f"{deployment.url}/health").json() == {"state": "serving"}
        stream = Stream(deployment.url, PROMPT, NEW_TOKENS).under_way()
        os.kill(old[2].pid, number)

        wait_for(lambda: deployment.status().restarts)
        health, node = get(f"{deployment.url}/health"), deployment.plan.ranks[2].node
        assert health.status_code == 503
        assert health.json() == {"state": "recovering", "fault": kind, "rank": 2, "node": node, "gpu_id": None}
        assert get(f"{deployment.url}/live").status_code == 200
        assert not any(process.find() for process in old)
        (fault,) = deployment.status().faults
        assert fault.waiting_ranks == (0, 1, 3) and "Ranks that only waited for it: 0-1, 3" in fault.describe()
        assert f"INFO Start 1 of rank 2, as process {old[2].pid}" in fault.log
        assert "hostname of the client socket" not in fault.describe()

        (tmp_path / "go").touch()
        assert stream.result() == EXPECTED
        assert get(f"{deployment.url}/health").status_code == 200


def test_an_exception_is_told_from_the_errors_that_it_causes():
    fault = fault_of_the_curse(on_curse(sabotage.raise_an_error, ranks=[1], starts=1), tp=2)
    assert (fault.kind, fault.rank, fault.waiting_ranks) == ("crashed", 1, (0,))
    assert fault.detail == "RuntimeError: an illegal memory access \\udcff was encountered"
    assert "raise_an_error" in fault.stack and "and a page of advice" in fault.log


def test_a_segfault_leaves_its_last_words_once():
    fault = fault_of_the_curse(on_curse(sabotage.segfault, ranks=[1], starts=1), tp=2)
    assert (fault.kind, fault.rank) == ("dead", 1)
    assert sum(line.startswith("last wordsFatal Python error: Segmentation fault") for line in fault.log) == 1
    assert "in segfault" in fault.stack and "heartbeat" not in fault.stack


@pytest.mark.parametrize(
    ("layout", "act", "where"),
    [
        ({"tp": 2}, sabotage.hang_forever, {}),
        pytest.param({"pp": 2}, sabotage.hang_forever, {"outside_step": True}, marks=pytest.mark.thorough),
        pytest.param({"tp": 2}, sabotage.spin_holding_the_interpreter_lock, {}, marks=pytest.mark.thorough),
    ],
)
def test_a_stuck_rank_is_named_with_its_stack(layout, act, where):
    fault = fault_of_the_curse(on_curse(act, ranks=[1], starts=1, **where), step_timeout=STEP_S, **layout)
    assert (fault.kind, fault.rank, fault.waiting_ranks) == ("stuck", 1, (0,))
    assert "--step-timeout" in fault.detail
    assert f"in {act.__name__}" in fault.describe().partition("Its Python stack:")[2]


def test_a_lead_that_hangs_between_steps_is_stuck():
    fault = fault_of_the_curse(on_curse(sabotage.hang_forever, starts=1, outside_step=True), step_timeout=STEP_S)
    assert (fault.kind, fault.rank) == ("stuck", 0) and "has begun no step" in fault.detail
    assert "in hang_forever" in fault.stack


@pytest.mark.thorough
def test_ranks_that_all_hang_in_one_collective_are_stuck():
    fault = fault_of_the_curse(sabotage.every_rank_waits_for_another(), tp=2, step_timeout=STEP_S)
    assert fault.kind == "stuck" and fault.detail.endswith("every rank waits in all-reduce")
    assert "dist.recv" in fault.stack


def test_a_deadlock_that_silences_the_heartbeat_does_not_wait_for_the_step_timeout():
    before = on_curse(sabotage.deadlock_holding_the_interpreter_lock, ranks=[1], starts=1)
    fault = fault_of_the_curse(before, tp=2, heartbeat_timeout=HEARTBEAT_S)
    assert (fault.kind, fault.rank) == ("frozen", 1)


@pytest.mark.thorough
def test_a_short_step_timeout_does_not_make_a_frozen_rank_stuck():
    with llama(tp=2, step_timeout=STEP_S, heartbeat_timeout=60) as deployment:
        os.kill(deployment.status().ranks[1].pid, signal.SIGSTOP)
        assert Stream(deployment.url, PROMPT, NEW_TOKENS).result() == EXPECTED
        assert [(fault.kind, fault.rank) for fault in deployment.status().faults] == [("frozen", 1)]


def test_a_long_prefill_in_chunks_and_an_idle_server_are_healthy():
    """Both last longer than every deadline."""
    deadlines = {"step_timeout": STEP_S, "heartbeat_timeout": HEARTBEAT_S, "orphan_timeout": STEP_S}
    with llama(tp=2, chunked_prefill_size=16, before=slow_steps(STEP_S / 20), **deadlines) as deployment:
        assert len(Stream(deployment.url, [5] * 25 * 16, 1).result()) == 1
        uptime_s = deployment.status().uptime_s
        wait_for(lambda: deployment.status().uptime_s > uptime_s + STEP_S + 1)
        status = deployment.status()
    assert (status.state, status.faults, status.ranks[0].steps) == ("serving", (), 25)


def test_a_slow_step_is_shown_and_spared(tmp_path):
    before = on_curse(functools.partial(sabotage.wait_for_file, tmp_path / "go"))
    with llama(step_timeout=2 * STEP_S, heartbeat_timeout=HEARTBEAT_S, before=before) as deployment:
        stream = Stream(deployment.url, CURSE, 2)
        wait_for(lambda: deployment.status().ranks[0].state == "slow")
        (tmp_path / "go").touch()
        assert len(stream.result()) == 2 and not deployment.status().faults


def test_a_slow_start_names_its_rank_and_is_spared(tmp_path):
    seen = []
    before = while_loading(functools.partial(sabotage.wait_for_file, tmp_path / "go"), rank=1)
    with ThreadPoolExecutor(1) as starter:
        starting = starter.submit(
            llama, tp=2, heartbeat_timeout=HEARTBEAT_S, before=before, on_progress=seen.append, name="slow"
        )
        try:
            wait_for(lambda: seen and "rank 1" in seen[-1].detail and "loading, 2 s since" in seen[-1].detail)
            assert seen[-1].ranks[0].collective == "wait for resident shards"
            url = LocalRegistry().find("slow").record.url
            health = get(f"{url}/health")
            assert (health.status_code, health.json()["state"], health.json()["rank"]) == (503, "starting", 1)
            assert Stream(url, PROMPT, 1).ended().status == 503
        finally:
            (tmp_path / "go").touch()
        with starting.result() as deployment:
            assert (deployment.status().state, deployment.status().faults) == ("serving", ())


def test_a_start_without_progress_ends_with_the_rank_and_its_stack():
    with pytest.raises(DeploymentError, match=r"(?s)rank 1 .* stuck while loading.*--load-timeout.*in hang_forever"):
        llama(tp=2, load_timeout=LOAD_S, before=while_loading(sabotage.hang_forever, rank=1))


@pytest.mark.thorough
def test_a_machine_with_every_core_busy_raises_no_alarm():
    """With the default deadlines, and for longer than a heartbeat may be missing."""
    spin = [sys.executable, "-I", "-c", "import time\nend = time.monotonic() + 60\nwhile time.monotonic() < end: pass"]
    with llama(tp=2, pp=2) as deployment:
        hogs = [subprocess.Popen(spin) for _ in range(2 * len(os.sched_getaffinity(0)))]
        try:
            until_s = deployment.status().uptime_s + HealthSettings().heartbeat_timeout + 1
            while deployment.status().uptime_s < until_s:
                assert Stream(deployment.url, PROMPT, 2).result() == EXPECTED[:2]
        finally:
            for hog in hogs:
                hog.kill()
                hog.wait()
        assert not deployment.status().faults


def test_status_and_metrics_tell_what_ranks_and_requests_do(tmp_path):
    before = sabotage.together(sabotage.gpus_with_ecc_errors(tmp_path), slow_steps(0.2, until=tmp_path / "go"))
    options = {"max_running_requests": 1, "heartbeat_timeout": HEARTBEAT_S, "api_key": "sesame"}
    key = {"Authorization": "Bearer sesame"}
    with llama(logical_gpus=1, before=before, **options) as deployment:

        def metrics():
            families = text_string_to_metric_families(get(f"{deployment.url}/metrics", headers=key).text)
            return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

        paths = ("/health", "/live", "/", "/status", "/metrics", "/v1/models")
        assert [get(deployment.url + path).status_code for path in paths] == [200, 200, 401, 401, 401, 401]
        streams = [Stream(deployment.url, PROMPT, NEW_TOKENS, headers=key) for _ in range(3)]
        wait_for(lambda: (now := deployment.status()).waiting == 2 and now.replicas[0].kv_tokens_used)
        status, during = get(f"{deployment.url}/status", headers=key).json(), metrics()
        (tmp_path / "go").touch()
        assert [stream.result() for stream in streams] == [EXPECTED] * 3
        after = metrics()

    counts = {name: status[name] for name in ("schema", "state", "restarts", "running", "waiting")}
    assert counts == {"schema": 1, "state": "serving", "restarts": 0, "running": 1, "waiting": 2}
    (rank,) = status["ranks"]
    assert (rank["gpu_id"], rank["layers"], rank["state"]) == (0, [0, 4], "serving") and rank["memory_bytes"] > 1 << 20
    assert rank["gpu"] == {
        "memory_used_bytes": 3 << 30,
        "memory_total_bytes": 80 << 30,
        "utilization_percent": None,
        "temperature_c": 91,
        "uncorrected_ecc_errors": 0,
        "throttled": ["thermal"],
    }
    assert (during["muster_requests_waiting",], during["muster_kv_tokens_used", "0"]) == (2, 64)
    assert during["muster_rank_state", rank["node"], "0", "serving"] == 1
    assert after["muster_time_to_first_token_seconds_count",] == after["muster_requests_total", "finished"] == 3
    assert during["muster_requests_total", "failed"] == 0
    assert after["muster_time_between_tokens_seconds_count",] == 3 * (NEW_TOKENS - 1)
    assert (after["muster_generated_tokens_total",], after["muster_restarts_total",]) == (3 * NEW_TOKENS, 0)
