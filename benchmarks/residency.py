"""What resident weights give: the pause after a killed rank, the memory held asleep, and the time to wake.

python benchmarks/residency.py MODEL [KILLS]

It launches MODEL on this machine as one rank. Memory is all that is in use on the rank's GPU, but for what the driver
reserves on an idle one. On a CPU it is the rank's own. A folder's weights are renamed during the kills.
"""

import contextlib
import itertools
import os
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pynvml

import muster

PROMPT = list(range(100, 228))
TOKENS = 60
CALM_S = 10  # for the spare's imports, and the graphs
FRESH_S = 2.5  # for a heartbeat with a new reading


def stream(deployment: muster.Deployment, *, kill: bool = False) -> tuple[list[int], list[float]]:
    """Its tokens, and the seconds between its pieces."""
    tokens, times, pid = [], [], deployment.status().ranks[0].pid
    assert pid is not None
    for piece in deployment.stream(PROMPT, max_tokens=TOKENS, temperature=0, ignore_eos=True):
        tokens += piece.token_ids
        times.append(time.monotonic())
        if kill and len(times) == 5:
            os.kill(pid, signal.SIGKILL)
    return tokens, [later - earlier for earlier, later in itertools.pairwise(times)]


def memory_gib(deployment: muster.Deployment, after_s: float) -> float:
    time.sleep(after_s)
    (rank,) = deployment.status().ranks
    if rank.gpu is None:
        assert rank.memory_bytes is not None
        return rank.memory_bytes / 2**30
    pynvml.nvmlInit()
    reserved = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0), pynvml.nvmlMemory_v2).reserved
    return (rank.gpu.memory_used_bytes - reserved) / 2**30


def step_ms(deployment: muster.Deployment) -> float:
    return 1000 * statistics.median(stream(deployment)[1])


@contextlib.contextmanager
def weights_hidden(model: str) -> Iterator[None]:
    hidden = {path.rename(path.with_suffix(".hidden")): path for path in Path(model).glob("*.safetensors")}
    try:
        yield
    finally:
        for path, name in hidden.items():
            path.rename(name)


def main(model: str, kills: str = "10") -> None:
    began = time.monotonic()
    with muster.launch(model, max_total_tokens=32768, disable_prefix_cache=True, max_restarts=int(kills)) as deployment:
        print(f"first start: {time.monotonic() - began:.1f} s")
        tokens = stream(deployment)[0]
        print(f"awake: {memory_gib(deployment, CALM_S):.2f} GiB, {step_ms(deployment):.2f} ms a token")
        with weights_hidden(model):
            for _ in range(int(kills)):
                pause_s, (rank,) = max(stream(deployment, kill=True)[1]), deployment.status().ranks
                print(f"killed: paused {pause_s:.2f} s, {rank.mapped=}, then {memory_gib(deployment, CALM_S):.2f} GiB")
        print(f"on mapped weights: {step_ms(deployment):.2f} ms a token")
        for drop_weights in (False, True):
            began = time.monotonic()
            deployment.sleep(drop_weights=drop_weights)
            slept_s, held = time.monotonic() - began, memory_gib(deployment, FRESH_S)
            began = time.monotonic()
            deployment.wake()
            woke_s = time.monotonic() - began
            print(
                f"{drop_weights=}: asleep in {slept_s:.2f} s with {held:.2f} GiB, awake in {woke_s:.2f} s, "
                f"with the same tokens: {stream(deployment)[0] == tokens}"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
