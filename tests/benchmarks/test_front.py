import json
import sys

import pytest

from tests.front.harness import smollm_folder
from tests.support.commands import muster

RIG = [sys.executable, "-m", "benchmarks.front"]


@pytest.mark.parametrize(("only", "count"), [("huge integers", 1), pytest.param("", 18, marks=pytest.mark.thorough)])
def test_the_hardest_requests_get_their_status_and_restart_nothing(only, count):
    done = muster(smollm_folder(), "--streams", 4, "--tokens", 200, "--only", only, "--json", timeout=600, program=RIG)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert len(results["holds"]) == count and results["streaming"][0]["tokens_per_event"] >= 1
    assert results["turns"]["prompt_tokens"] > 50_000


@pytest.mark.thorough
def test_a_relay_is_measured_beside_its_engine():
    done = muster("--relay", "--streams", 4, "--tokens", 200, "--json", program=RIG)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert [each["tokens_per_event"] for each in results["streaming"]] == [1, 1]
    assert [set(each) for each in results["first_tokens"]] == [{"pause_ms", "direct_ms", "relayed_ms"}] * 2
