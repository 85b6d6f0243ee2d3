"""What the host tier and a prefill pool give. MODEL is launched on this machine, with random weights.

python benchmarks/cache.py pauses MODEL          a kill, an evicted prompt, and a load with no reuse
python benchmarks/cache.py trace FILE URL...     a trace's conversations on servers that are running
python benchmarks/cache.py pool MODEL            the gaps between tokens, with a prefill pool and without
"""

import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import msgspec
import numpy as np

import muster
from muster.bench.serve.trace import Entry, read_entries

CALM_S = 10  # for the spare's imports, and the graphs
GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}

gib_option = click.option("--gib", default=80.0, help="Of the host tier.")


@click.group(help=__doc__)
def main() -> None:
    pass


def prompt(length: int) -> list[int]:
    return random.choices(range(10, 200), k=length)


@contextlib.contextmanager
def launch(model: str, **options: Any) -> Iterator[muster.Deployment]:
    """Detached, so that each has a Ray of its own, and two can share a GPU."""
    with muster.launch(model, load_format="dummy", port=0, max_restarts=100, detach=True, **options) as deployment:
        try:
            yield deployment
        finally:
            deployment.stop()


def arrivals(deployment: muster.Deployment, tokens: list[int], count: int) -> Iterator[float]:
    """The time of the request, and then that of each piece of its reply."""
    yield time.monotonic()
    for _ in deployment.stream(tokens, max_tokens=count, **GREEDY):
        yield time.monotonic()


def first_token_s(deployment: muster.Deployment, tokens: list[int]) -> float:
    sent, first, *_ = arrivals(deployment, tokens, 1)
    return first - sent


def pause_s(deployment: muster.Deployment, tokens: list[int]) -> float:
    times, pid = [], deployment.status().ranks[0].pid
    assert pid is not None
    for moment in arrivals(deployment, tokens, 400):
        times.append(moment)
        if len(times) == 100:
            os.kill(pid, signal.SIGKILL)
    return max(later - earlier for earlier, later in itertools.pairwise(times[1:]))


def report(name: str, figures: list[float]) -> None:
    print(f"{name}: {statistics.median(figures):.4g} ({min(figures):.4g} to {max(figures):.4g})", flush=True)


def bench_serve(url: str, *flags: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "muster", "bench", "serve", url, "--json", "--timeout", "3600", *map(str, flags)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["levels"][0]


@main.command()
@click.argument("model")
@click.option("--tokens", default=100_000, help="Of the long prompt.")
@click.option("--load", default="64x1500+200", help="Clients x prompt + reply, with no reuse.")
@click.option("--repeats", default=3, help="The median is reported.")
@gib_option
def pauses(model: str, tokens: int, load: str, repeats: int, gib: float) -> None:
    """Both deployments must fit on the GPU at once. They take turns, so that its clocks favour neither."""
    clients, length, reply = map(int, load.replace("+", "x").split("x"))
    room = max(tokens * 3 // 2, clients * (length + reply + 128))
    with (
        launch(model, host_cache_gib=gib, max_total_tokens=room) as tiered,
        launch(model, host_cache_gib=0, max_total_tokens=room) as plain,
    ):
        time.sleep(CALM_S)
        prompts = [prompt(tokens) for _ in range(2 + room // tokens)]  # the others push all of each one out
        for name, turns in (("new", prompts), ("evicted", prompts * repeats)):
            report(f"first token when {name}, s", [first_token_s(tiered, each) for each in turns])

        shape = "--concurrency", clients, "--requests", 2 * clients, "--prompt", length, "--new-tokens", reply
        rates = [bench_serve(each.url, *shape)["output_tokens_per_s"] for each in [tiered, plain] * (1 + repeats)]
        report("tokens/s with no reuse, with the tier", rates[2::2])
        report("tokens/s with no reuse, without", rates[3::2])

        paused = []
        for _ in range(repeats):
            paused.append(pause_s(tiered, prompts[0]))
            time.sleep(CALM_S)
        report("pause after a kill, with the tier, s", paused)
        report("pause after a kill, without, s", [pause_s(plain, prompts[0])])
        print(tiered.status().cache)


@main.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("urls", nargs=-1, required=True)
@click.option("--sessions", default=32, help="The first so many conversations, which all go on at once.")
@click.option("--turns", type=(int, int), default=(15, 16), help="The first and the last that are timed.")
@click.option("--seed", default=0)
def trace(file: Path, urls: tuple[str, ...], sessions: int, turns: tuple[int, int], seed: int) -> None:
    """Each server first gets the turn before those, as one that has been serving would have."""
    talks: dict[object, list[Entry]] = defaultdict(list)
    for entry in read_entries(file, sys.maxsize):
        talks[entry.session].append(entry)

    def replay(url: str, first: int, last: int) -> dict[str, Any]:
        entries = [entry for talk in list(talks.values())[:sessions] for entry in talk[first - 1 : last]]
        with tempfile.NamedTemporaryFile(buffering=0) as part:
            part.write(msgspec.json.Encoder().encode_lines(entries))
            return bench_serve(url, "--trace", part.name, "--token-ids", "--seed", seed, "--concurrency", sessions)

    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda url: replay(url, turns[0] - 1, turns[0] - 1), urls))
    for url in urls:
        level = replay(url, *turns)
        print(
            f"{url}: {level['output_tokens_per_s']:,.1f} output tokens/s, "
            f"{(level['cached_tokens'] or 0) / level['prompt_tokens']:.1%} cached, "
            f"first token {level['first_token_ms']['p50']:,.0f} ms in the median",
            flush=True,
        )


@main.command()
@click.argument("model")
@click.option("--tokens", default=32_000, help="Of each long prompt.")
@click.option("--streams", default=8)
@click.option("--new-tokens", default=4000, help="Of each stream.")
@click.option("--pause", default=1.0, help="Seconds between two long prompts.")
@gib_option
def pool(model: str, tokens: int, streams: int, new_tokens: int, pause: float, gib: float) -> None:
    """Two replicas serve streams while long prompts arrive. It needs two GPUs, or none."""
    for sizes in ({"dp": 2}, {"dp": 1, "prefill_replicas": 1}):
        with launch(model, host_cache_gib=gib, **sizes) as deployment:
            first_token_s(deployment, prompt(tokens))
            with ThreadPoolExecutor(streams) as threads:
                running_streams = [
                    threads.submit(list, arrivals(deployment, prompt(32), new_tokens)) for _ in range(streams)
                ]
                time.sleep(1)  # until then a long prompt would drive all streams to the other replica
                replies = []
                while not all(stream.done() for stream in running_streams):
                    replies.append(list(arrivals(deployment, prompt(tokens), 4)))
                    time.sleep(pause)
            gaps = 1000 * np.concatenate([np.diff(stream.result()[1:]) for stream in running_streams])
            first, second = 1000 * np.median(np.diff([reply[:3] for reply in replies if len(reply) > 2]), axis=0)
            print(
                f"{sizes}: the streams' gaps at the 50th and 99th percentile and at most: "
                f"{np.percentile(gaps, (50, 99, 100)).round(1).tolist()} ms; "
                f"{len(replies)} long prompts: first token {first:.0f} ms, second {second:.0f} ms later"
            )


if __name__ == "__main__":
    main()
