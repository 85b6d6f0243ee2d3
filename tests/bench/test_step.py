import json

import pytest
from click.testing import CliRunner

from muster.bench.step.command import step
from muster.errors import ConfigError
from muster.workers.engine.runner import Runner
from tests.support.checkpoints import tiny_checkpoint


def run(*flags):
    arguments = [str(tiny_checkpoint("llama")), "--device", "cpu", "--max-total-tokens", "256", *flags]
    return CliRunner().invoke(step, arguments, catch_exceptions=False).stdout


def test_it_times_whole_prompts_and_full_batches(monkeypatch):
    seen, launch = [], Runner.launch
    monkeypatch.setattr(Runner, "launch", lambda self, step: seen.extend(step.parts) or launch(self, step))
    report = json.loads(run("--prompt", "50", "--decode", "2x40", "--chunked-prefill-size", "32", "--json"))

    assert list(report["cases"]) == ["first token at 50, ms", "decode step at 2 x 40, ms"]
    assert all(case["ms"] > 0 for case in report["cases"].values())
    assert {(0, 32, 50), (1, 32, 40)} <= {(chunk.row, chunk.start, chunk.end) for part in seen for chunk in part.chunks}
    assert [(0, 41), (1, 41)] in [part.decodes for part in seen]


def test_it_times_a_speculative_step_beside_a_plain_one():
    report = json.loads(run("--decode", "1x40", "--speculative-algorithm", "ngram", "--json"))
    assert list(report["cases"]) == ["decode step at 1 x 40, ms", "with 3 drafts, decode step at 1 x 40, ms"]


def test_it_times_steps_that_follow_a_schema_beside_plain_ones(monkeypatch):
    launched, launch = [], Runner.launch
    monkeypatch.setattr(Runner, "launch", lambda self, step: launched.append(launch(self, step)) or launched[-1])
    report = json.loads(run("--decode", "1x40", "--constrained", "--json"))
    assert list(report["cases"]) == ["decode step at 1 x 40, ms", "constrained, decode step at 1 x 40, ms"]
    assert (
        b"".join(bytes(step.outcome().runs[0].tokens) for step in launched[-33:]).translate(None, b" \t\n")[:1] == b"["
    )


def test_a_profile_names_the_longest_kernels():
    assert "aten::mm" in run("--prompt", "200", "--profile")


@pytest.mark.parametrize(
    ("shape", "said"), [("4x60", "--max-total-tokens"), ("200x1", "--max-running-requests"), ("1x9999999", "context")]
)
def test_a_batch_that_does_not_fit_is_refused(shape, said):
    with pytest.raises(ConfigError, match=said):
        run("--decode", shape)
