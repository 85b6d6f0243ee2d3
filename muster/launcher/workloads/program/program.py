"""A user's program, and the processes that it becomes on a plan."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from muster.configs.wording import counted, listed
from muster.errors import ConfigError, PlanError
from muster.protocol.spec import StoredProgram
from muster.system.network import Address
from muster.topology.plan import Plan, RankPlan

# A brace after "$" or another brace belongs to a shell or a template.
_PLACEHOLDER = re.compile(r"(?<![${])\{([a-z_]+)\}")
_FOLLOWERS_ONLY = "{headless}"
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_FROM_THE_PLAN = frozenset(
    {"RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES"}
    | {"MASTER_ADDR", "MASTER_PORT"}
)


@dataclass(frozen=True)
class Program:
    command: tuple[str, ...]
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # these win over muster's defaults
    per_node: bool = False
    folder: str | None = None  # to run in, on the nodes that have it
    hang_timeout_s: float | None = None

    def __post_init__(self) -> None:
        if not self.command or not self.command[0]:
            raise ConfigError("name the program after --, as in: muster run --dp 4 -- python train.py")
        if self.hang_timeout_s is not None and not 1 <= self.hang_timeout_s < math.inf:
            raise ConfigError(f"--hang-timeout must be at least 1 second, not {self.hang_timeout_s:g}")

    @classmethod
    def of(cls, stored: StoredProgram, variables: Mapping[str, str]) -> "Program":
        command = tuple(map(os.fsdecode, stored.command))
        return cls(command, variables, stored.per_node, stored.folder, stored.hang_timeout_s)

    def stored(self, log_folder: Path) -> StoredProgram:
        return StoredProgram(
            command=tuple(map(os.fsencode, self.command)),
            variable_names=tuple(self.variables),
            per_node=self.per_node,
            folder=self.folder,
            log_folder=str(log_folder),
            hang_timeout_s=self.hang_timeout_s,
        )

    @property
    def unit(self) -> str:
        """What one of its processes stands for."""
        return "node" if self.per_node else "rank"


class Command(NamedTuple):
    number: int  # its rank, or with --per-node its node's
    node: str
    arguments: list[str]
    environment: dict[str, str]  # on top of its node's


class Rendezvous(NamedTuple):
    """What the processes of one start have in common."""

    name: str
    master: Address
    node_addresses: Mapping[str, str]
    restarts: int
    max_restarts: int


def read_variables(entries: Iterable[str], environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The values of --env: NAME=VALUE, or NAME for its value here. No error quotes an entry, which may be a secret."""
    variables = {}
    for position, entry in enumerate(entries, 1):
        name, equals, value = entry.partition("=")
        if not _VARIABLE_NAME.fullmatch(name) or not (equals or name in environ):
            raise ConfigError(f"--env number {position} must be NAME=VALUE, or the NAME of a variable that is set here")
        if name in _FROM_THE_PLAN:
            raise ConfigError(f"--env {name}: muster sets this for each rank, from the plan")
        variables[name] = value if equals else environ[name]
    return variables


def engine_misfit(plan: Plan) -> str | None:
    """Why an engine that deals ranks to nodes in equal runs, as SGLang and vLLM do, would not arrive at this plan."""
    nodes = _by_node(plan)
    share, tp = len(plan.ranks) // len(nodes), plan.mesh.tp
    if any(len(places) != share for places in nodes.values()):
        counts = listed([f"{len(places)} on {node}" for node, places in nodes.items()])
        return f"the nodes take unequal numbers of ranks ({counts})"
    if share % tp and tp % share:
        return f"{counted(share, 'rank')} to a node are neither whole TP groups of {tp} nor an equal part of one"
    return None


def check_per_node(program: Program, plan: Plan) -> str | None:
    """Refuses a plan that the command is told to follow and cannot. Returns a warning where it may not care."""
    if plan.ranks_per_gpu > 1:
        raise PlanError("--ranks-per-gpu cannot go with --per-node, where the program places its own ranks")
    if (misfit := engine_misfit(plan)) is None:
        return None
    message = f"{misfit}, which SGLang and vLLM cannot follow; set --nnodes, with a layout that it divides evenly"
    if any({"tp", "pp"} & set(_PLACEHOLDER.findall(argument)) for argument in program.command):
        raise PlanError(message)
    return message


def commands_of(
    program: Program,
    plan: Plan,
    meeting: Rendezvous,
    site: Callable[[RankPlan, list[str]], Mapping[str, str]],
    more: Callable[[RankPlan], Mapping[str, object]] = lambda place: {},
) -> list[Command]:
    """`site` gives the network and GPU variables of a rank that sees the given GPUs, and `more` its placeholders."""
    nodes, mesh, commands = _by_node(plan), plan.mesh, []
    for node, places in nodes.items():
        devices = list(dict.fromkeys(place.gpu_device for place in places if place.gpu_device is not None))
        shared = {
            "MASTER_ADDR": meeting.master.host,
            "MASTER_PORT": meeting.master.port,
            "GROUP_RANK": places[0].node_rank,
            "GROUP_WORLD_SIZE": len(nodes),
            "LOCAL_WORLD_SIZE": len(places),
            "MUSTER_DP_SIZE": mesh.dp,
            "MUSTER_PP_SIZE": mesh.pp,
            "MUSTER_TP_SIZE": mesh.tp,
            "MUSTER_NODE_ADDR": meeting.node_addresses[node],
            "MUSTER_RESTART_COUNT": meeting.restarts,
        }
        for place in places[:1] if program.per_node else places:
            number, arguments, own = place.rank, list(program.command), dict(program.variables)
            identity = shared
            if program.per_node:
                number, fill = place.node_rank, _filler(plan, place, meeting, more(place))
                headless = ["--headless"] if number else []
                arguments = [new for old in arguments for new in (headless if old == _FOLLOWERS_ONLY else [fill(old)])]
                own = {name: fill(value) for name, value in own.items()}
            else:
                identity = shared | _rank_variables(plan, place, devices, meeting)
            environment = {**site(place, devices), **own, **{name: str(value) for name, value in identity.items()}}
            commands.append(Command(number, node, arguments, environment))
    return sorted(commands, key=lambda command: command.number)


def _by_node(plan: Plan) -> dict[str, list[RankPlan]]:
    nodes = defaultdict(list)
    for place in plan.ranks:
        nodes[place.node].append(place)
    return dict(nodes)


def _rank_variables(plan: Plan, place: RankPlan, devices: list[str], meeting: Rendezvous) -> dict[str, object]:
    return {
        "RANK": place.rank,
        "WORLD_SIZE": len(plan.ranks),
        # CUDA refuses a list that repeats a GPU, so ranks that share one share their LOCAL_RANK too.
        "LOCAL_RANK": place.local_rank if place.gpu_device is None else devices.index(place.gpu_device),
        "ROLE_NAME": "default",
        "ROLE_RANK": place.rank,
        "ROLE_WORLD_SIZE": len(plan.ranks),
        "TORCHELASTIC_RUN_ID": meeting.name,
        "TORCHELASTIC_RESTART_COUNT": meeting.restarts,
        "TORCHELASTIC_MAX_RESTARTS": meeting.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,  # rank 0 serves the store, on the port that its node holds for it
        "MUSTER_DP_RANK": place.dp_rank,
        "MUSTER_PP_RANK": place.pp_rank,
        "MUSTER_TP_RANK": place.tp_rank,
    }


def _filler(plan: Plan, place: RankPlan, meeting: Rendezvous, more: Mapping[str, object]) -> Callable[[str], str]:
    values = {
        **more,
        "nnodes": len(meeting.node_addresses),
        "node_rank": place.node_rank,
        "node_addr": meeting.node_addresses[place.node],
        "dist_init_addr": meeting.master,
        "master_addr": meeting.master.host,
        "master_port": meeting.master.port,
        "tp": plan.mesh.tp,
        "pp": plan.mesh.pp,
        "dp": plan.mesh.dp,
    }
    return lambda text: _PLACEHOLDER.sub(lambda match: str(values.get(match[1], match[0])), text)
