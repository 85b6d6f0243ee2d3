"""The start-up of `muster launch` and `muster run` in this source tree and in another, turn by turn.

mkdir /tmp/release && git archive fdaddd5 | tar x -C /tmp/release
python benchmarks/startup.py /tmp/release [TURNS]
"""

import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from muster.launcher.bench.compare import running
from muster.launcher.bench.compare_client import Client
from muster.launcher.bench.launch import PROGRAM, Contender, time_to_all_reduce
from muster.launcher.network import LOOPBACK, Address

RANKS = 2
ADDRESS = Address(LOOPBACK, 30000)


def command(tree: Path, verb: str) -> list[str]:
    python = ["env", f"--chdir={tree}", f"PYTHONPATH={tree}", sys.executable]  # Ray's workers import from the folder
    return [*python, "-m", "muster", verb, "--device=cpu", "--address=local"]


def launch(tree: Path) -> float:
    """Until its first token."""
    words = [*command(tree, "launch"), "demo", f"--tp={RANKS}", f"--port={ADDRESS.port}"]
    with running(str(tree), words, ADDRESS, Client(ADDRESS, vocab=100)) as seconds:
        return seconds


def run(tree: Path) -> float:
    """Until its ranks' first all-reduce."""
    words = [*command(tree, "run"), f"--dp={RANKS}", "--env=BENCH_DEVICE=cpu", "--", sys.executable, "-c", PROGRAM]
    return time_to_all_reduce(Contender(str(tree), words, dict(os.environ)), RANKS)


def main(other: str, turns: str = "7") -> None:
    trees = [Path(__file__).resolve().parent.parent, Path(other).resolve()]
    times = defaultdict(list)
    for turn in range(1 + int(turns)):
        for start in (launch, run):
            for tree in trees[:: (-1) ** turn]:
                seconds = start(tree)
                print(f"{start.__name__} in {tree}: {seconds:.2f} s", file=sys.stderr)
                if turn:  # the first compiles the bytecode
                    times[start.__name__, tree].append(seconds)
    for (name, tree), seconds in times.items():
        print(
            f"{name} in {tree}: median {statistics.median(seconds):.2f} s, {min(seconds):.2f} to {max(seconds):.2f} s"
        )
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
