"""The health checks on a GPU. MODEL is launched with random weights.

python -m benchmarks.health_on_gpu decode MODEL    what the watch and the self-checks cost decode
python -m benchmarks.health_on_gpu drift MODEL     how far load moves a sound answer to the fixed prompt
"""

import itertools
import random
import statistics
import time

import click
import psutil

import muster
from muster.launcher.controller.answers import distance
from tests.support import sabotage
from tests.support.commands import suspended
from tests.support.deployments import deploy, wait_for
from tests.support.streams import Load, Stream

OPTIONS = {"device": "cuda", "load_format": "dummy", "max_total_tokens": 65536, "host_cache_gib": 0}
PROMPT = random.Random(0).choices(range(10, 200), k=8000)
TURNS, NEW_TOKENS, LOAD_S = 5, 1500, 15


@click.group(help=__doc__)
def main() -> None:
    pass


def decode_s(deployment: muster.Deployment) -> float:
    began = time.perf_counter()
    Stream(deployment.url, PROMPT, NEW_TOKENS).result()
    return time.perf_counter() - began


@main.command()
@click.argument("model")
def decode(model: str) -> None:
    """Two deployments take turns, so that the GPU's clocks favour neither. One has no checks.

    Take a whole rank. The steps of a few layers wait for the host, whose noise hides what is measured.
    """
    with deploy(model, **OPTIONS) as checked, deploy(model, before=sabotage.unchecked(), **OPTIONS) as bare:
        agents = [psutil.Process(each.status().agents[0].pid) for each in (checked, bare)]
        own_watch, other_watch = (wait_for(agent.children)[0] for agent in agents)
        ratios = []
        with suspended(other_watch):
            for _ in range(1 + TURNS):
                with_checks_s = decode_s(checked)
                with suspended(own_watch):
                    ratios.append(with_checks_s / decode_s(bare) - 1)
    del ratios[0]
    print(f"The checks add {statistics.median(ratios):.2%} ({min(ratios):.2%} to {max(ratios):.2%})", flush=True)


@main.command()
@click.argument("model")
def drift(model: str) -> None:
    with deploy(model, self_check_interval=0.2, wrong_answers="warn", disable_prefix_cache=True, **OPTIONS) as launch:
        (replica,) = launch._attached.controller.replicas
        answers = [wait_for(lambda: replica.attempt.answer)]
        with Load(launch.url, PROMPT[:10], 300, 24), Load(launch.url, PROMPT[:3000], 20, 2):
            deadline = time.monotonic() + LOAD_S
            while time.monotonic() < deadline:
                answers.append(wait_for(lambda: replica.attempt.answer != answers[-1] and replica.attempt.answer))
    worst = max(itertools.starmap(distance, itertools.combinations(answers, 2)))
    print(f"{len(answers)} answers to the fixed prompt differ by at most {worst:.3f}")


if __name__ == "__main__":
    main()
