"""Each node's command for one replica of another engine."""

import functools
from collections.abc import Callable, Mapping

import msgspec
from msgspec.structs import replace

from muster.cluster.environment import device_environment
from muster.cluster.placement import numbered
from muster.configs.settings import Settings
from muster.errors import ConfigError, PlanError
from muster.launcher.workloads.http.flags import check_against_plan, own_flags, refuse_secrets
from muster.launcher.workloads.program.program import Command, Program, Rendezvous, commands_of, engine_misfit
from muster.system.network import LOOPBACK, Address
from muster.topology.plan import Plan, RankPlan

_SGLANG = (
    "-m sglang.launch_server --model-path {model} --tp-size {tp} --pp-size {pp} --nnodes {nnodes} "
    "--node-rank {node_rank} --dist-init-addr {dist_init_addr}"
)
_VLLM_MODULE = "-m vllm.entrypoints.cli.main"
_VLLM = "serve {model} --tensor-parallel-size {tp} --pipeline-parallel-size {pp}"
_VLLM_NODES = "--nnodes {nnodes} --node-rank {node_rank} --master-addr {master_addr} --master-port {master_port}"
_SHOWN = ("CUDA_VISIBLE_DEVICES", "SGLANG_", "VLLM_")
_VARIABLES = {
    # Otherwise /health generates a token, which takes a second, and fails during a long compile.
    "sglang": {"SGLANG_HOST_IP": "{node_addr}", "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"},
    "vllm": {"VLLM_HOST_IP": "{node_addr}"},
}


class Planned(msgspec.Struct, frozen=True):
    dp_rank: int
    node: str
    node_rank: int
    environment: dict[str, str]
    arguments: list[str]


def check_settings(settings: Settings) -> None:
    own = settings.workload
    if own.engine == "command" and not any("{port}" in word for word in own.engine_args):
        raise ConfigError(
            "--engine command needs a command after -- that takes {port}, as in: -- my-server --host {host} "
            "--port {port}"
        )
    if own.engine == "command" and own.python is not None:
        raise ConfigError("--python is for --engine sglang and vllm; write it at the start of the command")
    if settings.model.model is None and (own.engine != "command" or any("{model}" in each for each in own.engine_args)):
        user = "{model}" if own.engine == "command" else f"--engine {own.engine}"
        raise ConfigError(f"name a model for {user}: a hub name or a folder")
    refuse_secrets(own.engine_args)
    own_flags(settings)


def executable(settings: Settings) -> str:
    own = settings.workload
    return (
        own.engine_args[0] if own.engine == "command" else own.python or ("vllm" if own.engine == "vllm" else "python3")
    )


def served_name(settings: Settings) -> str | None:
    return settings.server.served_model_name or settings.model.model


def replica_plans(plan: Plan) -> list[Plan]:
    """Each as if it were alone."""
    parts = ([plan.ranks[rank] for rank in plan.mesh.replica(dp_rank)] for dp_rank in range(plan.dp))
    return [replace(plan, mesh=replace(plan.mesh, dp=1), ranks=numbered([part])) for part in parts]


def check_plan(settings: Settings, plan: Plan) -> None:
    if settings.workload.engine == "command":
        return
    for own in replica_plans(plan):
        gpus = [(place.node, place.gpu_id) for place in own.ranks if place.gpu_id is not None]
        if len(set(gpus)) < len(gpus):
            raise PlanError("--ranks-per-gpu puts two ranks of a replica on one GPU, which SGLang and vLLM cannot do")
        if misfit := engine_misfit(own):
            raise PlanError(f"{misfit}, which SGLang and vLLM cannot follow; set --nnodes to divide a replica evenly")
        check_against_plan(settings.workload.engine_args, own.mesh, len({place.node for place in own.ranks}))


def node_commands(
    settings: Settings,
    plan: Plan,
    meeting: Rendezvous,
    listens_at: Mapping[str, Address],
    site: Callable[[RankPlan, list[str]], Mapping[str, str]],
) -> list[Command]:
    """`plan` is one replica's. Its first node serves."""
    own, is_vllm = settings.workload, settings.workload.engine == "vllm"

    def more(place: RankPlan) -> dict[str, object]:
        names = {"model": settings.model.model, "served_model_name": served_name(settings)}
        return listens_at[place.node]._asdict() | {name: value for name, value in names.items() if value}

    if own.engine == "command":
        return commands_of(Program(own.engine_args, per_node=True), plan, meeting, site, more)
    template = _SGLANG
    if is_vllm:
        template = f"{_VLLM_MODULE} {_VLLM}" if own.python else _VLLM
        if len(listens_at) > 1:
            template += f" {_VLLM_NODES}"
    variables = dict(_VARIABLES[own.engine])
    if is_vllm and settings.engine.enable_memory_saver:
        variables["VLLM_SERVER_DEV_MODE"] = "1"  # it has /sleep and /wake_up only then
    if len(stages := dict.fromkeys(place.layers for place in plan.ranks if place.layers)) > 1:
        variables[f"{own.engine.upper()}_PP_LAYER_PARTITION"] = ",".join(str(end - first) for first, end in stages)
    program = Program((executable(settings), *template.split()), variables, per_node=True)
    commands = commands_of(program, plan, meeting, site, more)
    names = [str(served_name(settings)), *(settings.server.served_model_aliases if is_vllm else ())]
    for command in commands:
        host, port = listens_at[command.node]
        role = ["--headless"] if is_vllm and command.number else ["--host", host, "--port", str(port)]
        command.arguments.extend(["--served-model-name", *names, *role, *own_flags(settings), *own.engine_args])
    return commands


def planned_commands(settings: Settings, plan: Plan) -> list[Planned]:
    """For `muster plan`. Names stand for addresses, and PORT for ports, which only a start knows."""
    listed = []
    for dp_rank, own in enumerate(replica_plans(plan)):
        nodes, first = {place.node: place.node for place in own.ranks}, own.ranks[0].node
        meeting = Rendezvous("", Address(first, "DIST_PORT"), nodes, 0, 0)  # type: ignore[arg-type]
        listens_at = {node: Address(node if node == first else LOOPBACK, "PORT") for node in nodes}  # type: ignore[arg-type]
        for each in node_commands(settings, own, meeting, listens_at, functools.partial(device_environment, own)):
            variables = {name: value for name, value in each.environment.items() if value and name.startswith(_SHOWN)}
            listed.append(Planned(dp_rank, each.node, each.number, variables, each.arguments))
    return listed
