"""`muster demo`."""

import json
import random
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import click

from muster.configs.options import load_settings
from muster.configs.presets import PRESETS
from muster.errors import DeploymentError
from muster.launcher.cli.terminal import out
from muster.system.network import direct_opener
from muster.system.signals import stop_signals
from muster.topology.probe import local_node

_REQUESTS, _NEW_TOKENS = 8, 32
_REQUEST_TIMEOUT_S = 300


@click.command()
@click.option("--device", type=click.Choice(["auto", "cuda", "cpu"]), default="auto", help="Where the ranks compute.")
def demo(device: str) -> None:
    """Launch a small sparse-attention model and try it. Needs no download and no GPU."""
    from muster.diagnostics.view import summary
    from muster.launcher.api.deployment import start
    from muster.launcher.cli.progress import StartProgress
    from muster.launcher.cli.status_view import render_ranks
    from muster.launcher.plan_view import render_plan
    from muster.protocol.heartbeat import beat_interval_s

    geometry, node = PRESETS["demo"], local_node()
    assert geometry.indexer is not None
    topk = geometry.indexer.topk
    on_gpu = device == "cuda" or (device == "auto" and bool(node.gpus))
    layout = {"device": "cuda"} if on_gpu else {"device": "cpu", "tp": 2, "pp": 2}
    modest = {"max_total_tokens": 8192, "max_running_requests": _REQUESTS, "chunked_prefill_size": 512}
    settings = load_settings({"model": "demo", "address": "local", "port": 0} | layout | modest)
    out.print(
        f"A {geometry.layers}-layer model of the DeepSeek-V3.2 architecture, attending to its top {topk} tokens. "
        "Its weights are seeded random numbers, so what it generates means nothing."
    )
    rng = random.Random(0)
    prompts = [rng.choices(range(geometry.vocab), k=rng.randrange(2 * topk, 4 * topk)) for _ in range(_REQUESTS)]

    with stop_signals():
        with StartProgress() as progress:
            deployment = start(settings, on_progress=progress)
        with deployment:
            _heading("Rank map")
            out.print(render_plan(deployment.plan, started=True))
            began = time.perf_counter()
            with ThreadPoolExecutor(_REQUESTS) as clients:
                generated = sum(clients.map(lambda prompt: _complete(deployment.url, prompt), prompts))
            elapsed_s = time.perf_counter() - began
            _heading("Requests")
            lengths = sorted(map(len, prompts))
            out.print(
                f"{_REQUESTS} at once over HTTP, with prompts of {lengths[0]} to {lengths[-1]} tokens: "
                f"read {sum(lengths):,} tokens and wrote {generated} in {elapsed_s:.2f} s, "
                f"{(sum(lengths) + generated) / elapsed_s:,.0f} tokens a second in all and "
                f"{generated / elapsed_s:,.0f} written"
            )
            _heading("Health")
            time.sleep(beat_interval_s(settings.health) + 0.1)  # for the heartbeats that count those steps
            out.print(render_ranks(deployment.status()))
    _heading("Environment")
    out.print(summary())


def _heading(title: str) -> None:
    out.print(f"\n{title}", style="bold")


def _complete(url: str, prompt: list[int]) -> int:
    """The number of tokens that came back."""
    body = {"model": "demo", "prompt": prompt, "max_tokens": _NEW_TOKENS, "temperature": 0}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    try:
        with direct_opener().open(request, timeout=_REQUEST_TIMEOUT_S) as response:
            return len(json.load(response)["choices"][0]["token_ids"])
    except OSError as error:
        raise DeploymentError(f"a demo request failed: {error}") from error
