"""Whether this command is one of several that form a cluster, and which one."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from muster.cluster.forming.slurm import slurm_step
from muster.configs.settings import Settings
from muster.errors import ConfigError
from muster.system.network import Address, parse_address


class Roster(NamedTuple):
    nnodes: int
    node_rank: int
    address: Address  # where node 0 takes the roll call
    hosts: Sequence[str] = ()  # by node rank, where Slurm tells them

    def describe(self, node_rank: int) -> str:
        return f"node {node_rank} ({self.hosts[node_rank]})" if self.hosts else f"node {node_rank}"


def find_roster(settings: Settings, environ: Mapping[str, str] = os.environ) -> Roster | None:
    """None where there is no cluster to form: on one machine, or with a Ray cluster that is already there."""
    cluster, nnodes = settings.cluster, settings.layout.nnodes
    node_rank, address = cluster.node_rank, cluster.dist_init_addr
    per_node = node_rank is not None or address is not None
    if cluster.address is not None and per_node:
        raise ConfigError(
            "--address joins a Ray cluster, and --node-rank with --dist-init-addr forms one; keep one or the other"
        )
    if not per_node and (cluster.address or environ.get("RAY_ADDRESS")):
        return None

    hosts: Sequence[str] = ()
    explicit = None not in (nnodes, node_rank, address)
    if nnodes != 1 and not explicit and (step := slurm_step(environ, or_job=per_node or nnodes is not None)):
        if node_rank is None and step.tasks != len(step.hosts):
            raise ConfigError(
                f"srun started {step.tasks} tasks on {len(step.hosts)} nodes, but muster starts a node's ranks itself; "
                "use srun --ntasks-per-node=1"
            )
        if node_rank is None and nnodes not in (None, len(step.hosts)):
            raise ConfigError(f"--nnodes {nnodes} does not match Slurm's {len(step.hosts)} nodes; leave it out")
        hosts = step.hosts if node_rank is None else ()
        nnodes, address = nnodes or len(step.hosts), address or str(Address(step.hosts[0], step.port))
        node_rank = step.node_rank if node_rank is None else node_rank
    elif not per_node or (nnodes == 1 and not node_rank):
        return None

    if nnodes is None or node_rank is None or address is None:
        given = {"--nnodes": nnodes, "--node-rank": node_rank, "--dist-init-addr": address}
        missing = " and ".join(flag for flag, value in given.items() if value is None)
        raise ConfigError(
            f"to form a cluster, every node needs --nnodes, --node-rank and --dist-init-addr; add {missing}"
        )
    if node_rank >= nnodes:
        raise ConfigError(f"--node-rank {node_rank} is past --nnodes {nnodes}, whose nodes are 0 to {nnodes - 1}")
    return Roster(nnodes, node_rank, parse_address(address, "--dist-init-addr"), hosts)


def with_nnodes(settings: Settings) -> Settings:
    """The plan spans all nodes of a cluster that is formed for it, also where Slurm gave their number."""
    roster = find_roster(settings)
    return replace(settings, layout=replace(settings.layout, nnodes=roster.nnodes)) if roster else settings


def shared_token(environ: Mapping[str, str] = os.environ) -> str:
    """The token from where Ray looks for one, in Ray's order."""
    if token := environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    named = environ.get("RAY_AUTH_TOKEN_PATH")
    path = Path(named) if named else Path(environ.get("HOME") or Path.home(), ".ray", "auth_token")
    try:
        token, trouble = path.read_bytes().decode("utf-8-sig").strip(), "it is empty"
    except OSError as error:
        trouble = error.strerror or "it cannot be read"
    except UnicodeError:
        trouble = "it is not text"
    if token:
        return token
    cause = f"RAY_AUTH_TOKEN_PATH names {path}: {trouble}" if named else "this node has none"
    raise ConfigError(
        f"the nodes need one secret token, as anyone who can reach a Ray cluster can run code on it, and {cause}. "
        "Make one with `ray get-auth-token --generate`, which saves it as ~/.ray/auth_token. Give every node that "
        "file, or the same value in RAY_AUTH_TOKEN"
    )
