"""What Slurm's variables say about the nodes that run this command."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from muster.configs.wording import quoted
from muster.errors import ConfigError

_MAX_NODES = 131_072
_PORTS = range(20_000, 30_000)  # below those that Linux hands out by itself
_ENTRY = re.compile(r"(?:[^\[\],\s]|\[\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*\])+", re.ASCII)


class Step(NamedTuple):
    """The tasks that one `srun` started."""

    hosts: list[str]
    node_rank: int
    tasks: int
    port: int  # the same on every node, and another for each of a job's steps


def slurm_step(environ: Mapping[str, str], *, or_job: bool) -> Step | None:
    """This process's step, if it has several nodes.

    A batch script runs once, though its job has many nodes, so the job stands in for a step only with `or_job`.
    """
    names = ["SLURM_STEP_NODELIST"]
    if or_job:
        names += ["SLURM_JOB_NODELIST", "SLURM_NODELIST"]
    name = next((name for name in names if environ.get(name)), None)
    if name is None or len(hosts := expand_hosts(environ[name], name)) < 2:
        return None
    job, step = _number(environ, "SLURM_JOB_ID", 0), _number(environ, "SLURM_STEP_ID", 0)
    tasks = _number(environ, "SLURM_STEP_NUM_TASKS", len(hosts))
    return Step(hosts, _number(environ, "SLURM_NODEID", 0), tasks, _PORTS[(job * 17 + step) % len(_PORTS)])


def expand_hosts(text: str, source: str) -> list[str]:
    """The names in a list such as `gpu[08-10,12],rack[1-2]-n[1-4]`, in Slurm's order."""
    entries = _ENTRY.findall(text)
    if ",".join(entries) != text.strip():
        raise ConfigError(f"{source} {quoted(text)} is not a Slurm node list; set --dist-init-addr and --node-rank")
    hosts: list[str] = []
    for entry in entries:
        parts = re.split(r"[\[\]]", entry)  # text, ranges, text, ...
        spans = [[(span.split("-")[0], span.split("-")[-1]) for span in part.split(",")] for part in parts[1::2]]
        sizes = [sum(max(0, int(last) - int(first) + 1) for first, last in each) for each in spans]
        if 0 in sizes or len(hosts) + math.prod(sizes) > _MAX_NODES:
            raise ConfigError(f"{source} {quoted(text)} must name from 1 to {_MAX_NODES:,} nodes")
        numbers = [
            [str(number).zfill(len(first)) for first, last in each for number in range(int(first), int(last) + 1)]
            for each in spans
        ]
        for chosen in itertools.product(*numbers):
            hosts.append("".join(a + b for a, b in zip(parts[::2], (*chosen, ""), strict=True)))
    return hosts


def _number(environ: Mapping[str, str], name: str, default: int) -> int:
    text = environ.get(name, "")
    return int(text) if re.fullmatch(r"\d{1,18}", text, re.ASCII) else default
