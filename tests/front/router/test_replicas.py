"""Routing over four real replicas and two fronts, under the loads of `muster bench serve`."""

import re
from collections import Counter

import pytest
from click.testing import CliRunner

from muster.launcher.cli.main import cli
from tests.bench.test_serve import report_of
from tests.support.deployments import deploy
from tests.support.llama import MODEL

CONVERSATIONS = {"concurrency": 8, "requests": 160, "turns": 10, "prompt": 192, "new_tokens": 4, "seed": 0}
HOT = {"concurrency": 8, "requests": 240, "shared_prefix": 1024, "prompt": 16, "new_tokens": 4, "seed": 1}


def four_replicas(routing):
    return deploy(MODEL, name=routing, routing=routing, dp=4, fronts=2, max_total_tokens=65_536, heartbeat_timeout=60)


def computed(deployment, load):
    (level,) = report_of(deployment.url, **load)["levels"]
    print(f"{deployment.name}: {level['cached_tokens']:,} of {level['prompt_tokens']:,} prompt tokens were cached")
    return level["prompt_tokens"] - level["cached_tokens"]


def replicas_of(requests):
    """Of the last requests in the log."""
    return re.findall(r" replica=(\d+)", CliRunner().invoke(cli, ["logs", "prefix", "--requests"]).output)[-requests:]


@pytest.mark.thorough
def test_conversations_compute_at_most_half_of_what_least_loaded_routing_does_and_a_hot_prefix_spreads():
    with four_replicas("least-loaded") as deployment:
        by_load = computed(deployment, CONVERSATIONS)
    with four_replicas("prefix") as deployment:
        by_prefix = computed(deployment, CONVERSATIONS)
        hot = computed(deployment, HOT)
        deployment.status()  # by then the fronts have handed in their lines
        shares = Counter(replicas_of(HOT["requests"]))
    print(f"computed {by_prefix:,} by prefix and {by_load:,} by load; a hot prefix: {hot:,}, over {shares}")
    assert by_prefix <= by_load / 2
    assert len(shares) == 4 and min(shares.values()) >= HOT["requests"] / 12
    assert hot <= 8 * HOT["shared_prefix"] + HOT["requests"] * HOT["prompt"]
