"""Whether the self-checks raise a false alarm under sound, uneven load, and how soon a slowed rank is named.

python benchmarks/health.py MODEL [MINUTES] [DTYPE]

It launches two replicas of two ranks on this machine's CPUs, beside a process that spins for each core. After the load,
one rank is stopped for a third of every 30 ms, so that it takes half as long again.
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import muster

CLIENTS = 4
NAMING_S = 180


@contextlib.contextmanager
def busy_machine() -> Iterator[None]:
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


@contextlib.contextmanager
def uneven_load(deployment: muster.Deployment, *, pauses: bool) -> Iterator[None]:
    over = threading.Event()

    def client(rng: random.Random) -> None:
        while not over.is_set():
            prompt = rng.choices(range(200), k=rng.choice([3, 40, 400]))
            deployment.generate(prompt, max_tokens=rng.choice([1, 20, 200]), ignore_eos=True)
            over.wait(rng.choice([0, 0, 0.5, 8]) if pauses else 0)

    clients = [threading.Thread(target=client, args=[random.Random(seed)]) for seed in range(CLIENTS)]
    for each in clients:
        each.start()
    try:
        yield
    finally:
        over.set()
        for each in clients:
            each.join()


def time_to_name(deployment: muster.Deployment) -> float | None:
    pid, began, is_named = deployment.status().ranks[1].pid, time.monotonic(), threading.Event()
    assert pid is not None

    def stutter() -> None:
        while not is_named.wait(0.02):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.01)
            os.kill(pid, signal.SIGCONT)

    (thread := threading.Thread(target=stutter)).start()
    try:
        while (waited_s := time.monotonic() - began) < NAMING_S:
            if deployment.status().ranks[1].state == "slow":
                return waited_s
            time.sleep(1)
        return None
    finally:
        is_named.set()
        thread.join()


def main(model: str, minutes: str = "10", dtype: Any = "auto") -> int:
    with muster.launch(model, tp=2, dp=2, device="cpu", dtype=dtype, port=0, self_check_interval=10) as deployment:
        known, worst = len(deployment.status().events), 0.0
        with busy_machine(), uneven_load(deployment, pauses=True):
            deadline = time.monotonic() + 60 * float(minutes)
            while time.monotonic() < deadline:
                time.sleep(2)
                status = deployment.status()
                worst = max([worst, *(rank.slowdown or 0 for rank in status.ranks)])
        alarms = [event.message for event in status.events[known:] if event.level != "info"]
        steps = sum(rank.steps for rank in status.ranks)
        print(
            f"{len(alarms)} alarms in {steps:,} steps; the worst slowdown of a window was {worst:.2f}",
            *alarms,
            sep="\n",
        )
        with uneven_load(deployment, pauses=False):
            named_s = time_to_name(deployment)
        print(f"The slowed rank was {'not named' if named_s is None else f'named after {named_s:.0f} s'}")
        print("Slowdowns:", *(rank.slowdown for rank in deployment.status().ranks))
    return 1 if alarms or named_s is None else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
