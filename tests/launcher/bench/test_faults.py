import json

from muster.configs.options import load_settings
from muster.launcher.bench.faults_round import Usage, growth, run_round
from tests.support.commands import Background
from tests.support.llama import MODEL, llama
from tests.support.sabotage import wrong_after_a_restart


def test_a_short_round_through_ray_loses_nothing():
    options = ["--faults", 2, "--seed", 1, "--tp", 1, "--heartbeat-timeout", 2, "--json"]
    with Background("bench", "faults", MODEL, *options) as bench:
        assert bench.process.wait(240) == 0
        outcome = json.loads(bench.wait_for_line(r'(?m)^\{"schema".*')[0])
        assert bench.processes() == []
    assert sorted(each["action"] for each in outcome["injections"]) == ["freeze", "kill"]
    assert (outcome["lost"], outcome["wrong_tokens"], outcome["failures"]) == (0, 0, [])
    assert outcome["interrupted"] >= 2 and outcome["tokens"] == 32 * outcome["requests"]


def test_wrong_tokens_are_noticed():
    with llama(before=wrong_after_a_restart()) as deployment:
        outcome = run_round(
            deployment, load_settings({"model": str(MODEL)}), 1, clients=2, seed=0, on_fault=lambda *_: None
        )
    assert outcome.wrong_tokens > 0 and outcome.failures == [f"{outcome.wrong_tokens} tokens wrong"]


def test_growth_is_noticed():
    before = Usage(processes=9, descriptors=400, memory_bytes=2**30)
    assert growth(before, before) == []
    assert [text.split()[0] for text in growth(before, Usage(10, 450, 2**31))] == ["processes", "descriptors", "memory"]
