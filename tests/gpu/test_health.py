"""The watch and the self-checks, on a real driver and GPU."""

import subprocess
import sys
import time
from pathlib import Path

import pynvml
import pytest
import torch

from muster.diagnostics.health.retest import retest
from muster.diagnostics.probes import nvml
from muster.launcher.agent.gpu_watch import GpuWatch
from muster.protocol.health import Incident
from tests.support import sabotage, sleeper
from tests.support.commands import Background
from tests.support.deployments import deploy, wait_for
from tests.support.llama import MODEL, PROMPT
from tests.support.streams import Load, Stream

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

SMALL = {"device": "cuda", "max_total_tokens": 8192, "max_running_requests": 4, "chunked_prefill_size": 256}
ON_ONE_GPU = SMALL | {"tp": 2, "ranks_per_gpu": 2}
ILLEGAL_ACCESS = Path(__file__).with_name("illegal_access.py")


def alarms(status):
    return [event.message for event in status.events if "slow" in event.message]


def test_each_query_answers_or_is_absent_and_the_watch_finds_the_gpu_sound():
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(0)
    readings, links = nvml.health(handle), nvml.nvlinks(handle)
    print(readings, links, nvml.nvlink_errors(handle, [link for link, is_up in links.items() if is_up]))
    assert "fault" not in readings and readings["recovery_action"] in (0, None)
    if int(pynvml.nvmlSystemGetDriverVersion().partition(".")[0]) >= 570:
        assert readings["recovery_action"] == 0

    watch = GpuWatch()
    wait_for(lambda: watch.tick(0, has_gpu_work=True) or watch.are_idle(["0"]), 60, "two samples of the idle GPU")
    watch._child.close()
    assert watch.seen.gpus[0].uuid == pynvml.nvmlDeviceGetUUID(handle) and not watch.seen.alarms
    incident = Incident(time=0, node="here", gpu="0", uuid=watch.seen.gpus[0].uuid, signal="slow", detail="")
    assert "multiplies rightly" in retest(incident)


def test_the_xid_of_an_illegal_access_is_noted_and_not_held_against_the_card():
    with deploy(MODEL, **SMALL) as deployment:
        time.sleep(5)  # for the watch to register
        done = subprocess.run([sys.executable, ILLEGAL_ACCESS], capture_output=True, text=True, timeout=120)
        assert "illegal memory access" in done.stderr
        deadline = time.monotonic() + 20
        while not (status := deployment.status()).incidents and time.monotonic() < deadline:
            time.sleep(0.5)
        assert not status.unwell and Stream(deployment.url, PROMPT, 4).result()
    if not status.incidents:
        pytest.skip("this host hides Xid events")
    assert {each.signal for each in status.incidents} == {"xid_program"}


def test_a_rank_at_half_speed_is_named_within_a_minute():
    with (
        deploy(MODEL, before=sabotage.computes_slower(2, rank=1), **ON_ONE_GPU) as deployment,
        Load(deployment.url, PROMPT, 50),
    ):
        wait_for(lambda: [rank.state for rank in deployment.status().ranks] == ["serving", "slow"], 60)


def test_a_flipped_bit_is_caught_and_the_weights_are_loaded_anew(tmp_path):
    with deploy(MODEL, before=sabotage.flips_a_bit_once(tmp_path / "flip", rank=1), **ON_ONE_GPU) as deployment:
        expected = Stream(deployment.url, PROMPT, 8).result()
        (tmp_path / "flip").touch()
        status = wait_for(lambda: (now := deployment.status()).restarts and now.state == "serving" and now, 180)
        assert Stream(deployment.url, PROMPT, 8).result() == expected
    assert status.faults[0].rank == 1 and "weights have changed" in status.faults[0].detail
    assert [rank.mapped for rank in status.ranks] == [True, False]


def test_sound_uneven_load_in_bfloat16_raises_no_alarm():
    options = ON_ONE_GPU | {"dtype": "bfloat16", "self_check_interval": 1}
    with (
        deploy(MODEL, **options) as deployment,
        Load(deployment.url, PROMPT, 200),
        Load(deployment.url, PROMPT * 20, 3, 1),
    ):
        time.sleep(60)
        status, (replica,) = deployment.status(), deployment._attached.controller.replicas
    assert not (status.faults or status.incidents or alarms(status)) and status.ranks[0].slowdown is not None
    assert replica.attempt.answer.round > 10 and min(replica.attempt._checksums._agreements.values(), default=0) >= 3


def test_a_rank_that_sleeps_while_its_peer_waits_in_nccl_is_named():
    flags = "--dp", 2, "--ranks-per-gpu", 2, "--hang-timeout", 15, "--skip-preflight"
    with Background("run", *flags, "--", sys.executable, sleeper.__file__) as run:
        assert run.process.wait(240) != 0
        assert "rank 1 on" in run.output and "the others wait for it" in run.output and "in fall_asleep" in run.output
