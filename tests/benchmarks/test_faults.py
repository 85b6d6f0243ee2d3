import json
import random
from collections import Counter

import psutil
import pytest

from benchmarks.faults.changes import CHANGES
from benchmarks.faults.events import Blow, plan_bursts
from benchmarks.faults.round import run_round
from benchmarks.faults.traffic import Traffic
from benchmarks.faults.usage import Usage, growth
from muster.configs.options import load_settings
from tests.support import paced
from tests.support.commands import Background
from tests.support.deployments import wait_for
from tests.support.llama import MODEL, llama
from tests.support.sabotage import slow_steps, wrong_after_a_restart

TARGETS = ("rank", "controller", "agent", "front")


@pytest.mark.timeout(900)
@pytest.mark.thorough
def test_a_short_round_of_every_fault_and_change_loses_nothing():
    options = ["--faults", 7, "--changes", len(CHANGES), "--seed", 1, "--tp", 1, "--calm", 1.1, "--json"]
    with Background(MODEL, *options, program=[*paced.PYTHON_M, "benchmarks.faults"]) as bench:
        assert bench.process.wait(840) == 0
        outcome = json.loads(bench.wait_for_line(r'(?m)^\{"schema".*')[0])
        wait_for(lambda: not bench.processes())
    assert len({(each["action"], each["target"]) for each in outcome["injections"]}) == 7
    assert any(each["overlapped"] for each in outcome["injections"])
    assert [(each["kind"], each["problem"]) for each in outcome["changes"]] == [(kind, None) for kind in CHANGES]
    assert (outcome["lost"], outcome["wrong_tokens"], outcome["failures"]) == (0, 0, [])
    assert outcome["interrupted"] >= 2 and outcome["tokens"] >= 32 * (outcome["requests"] - outcome["cut"])


def test_wrong_tokens_are_noticed(monkeypatch):
    monkeypatch.setattr("muster.launcher.controller.replica._SPARE_AFTER_S", 0)
    with llama(before=wrong_after_a_restart()) as deployment:
        settings = load_settings({"model": str(MODEL)})
        outcome = run_round(deployment, settings, faults=1, changes=0, targets=["rank"], clients=2, seed=0)
    assert outcome.wrong_tokens > 0 and outcome.failures == [f"{outcome.wrong_tokens} tokens wrong"]


def test_a_cut_request_is_lost_unless_its_own_front_was_the_victim():
    with llama(before=slow_steps(0.02)) as deployment:
        traffic = Traffic(deployment.url, 50, 2, 120, random.Random(0))
        with traffic.flowing():
            wait_for(lambda: deployment.status().running)
            traffic.excuse([1])  # no client's port
            psutil.Process(deployment.status().fronts[0].pid).kill()
    assert traffic.losses and (traffic.cut, traffic.wrong) == (0, 0)


def test_growth_is_noticed():
    before = Usage(processes=9, descriptors=400, memory_bytes=2**30)
    assert growth(before, before) == []
    assert [text.split()[0] for text in growth(before, Usage(10, 450, 2**31))] == ["processes", "descriptors", "memory"]


@pytest.mark.parametrize("seed", range(5))
def test_a_plan_has_every_event_in_equal_parts_and_its_changes_in_order(seed):
    bursts = plan_bursts(140, 60, TARGETS, random.Random(seed))
    events = [event for burst in bursts for event in burst]
    assert list(Counter(event for event in events if isinstance(event, Blow)).values()) == [20] * 7
    assert [event for event in events if isinstance(event, str)] == [*CHANGES] * 10
    assert bursts[0] == [Blow("kill", "rank")] and set(map(len, bursts)) == {1, 2, 3}
    assert all(sum(isinstance(event, str) for event in burst) <= 1 for burst in bursts)
