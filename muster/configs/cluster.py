"""Which cluster to use, and how to reach it."""

import re
from typing import Annotated

import msgspec

from muster.configs.gpus import GpuName
from muster.configs.section import Count, GpuGib, Index, Seconds, Section, about
from muster.configs.wording import quoted
from muster.errors import ConfigError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")

Priority = Annotated[int, msgspec.Meta(ge=-1_000_000, le=1_000_000)]


class InventorySettings(Section, frozen=True):
    """Hardware that is described instead of probed, for planning alone."""

    cluster: Annotated[str | None, about("A YAML or JSON file that lists the nodes.", cost="relaunch")] = None
    gpu: Annotated[GpuName | None, about("Plan for this kind of GPU, 8 to a node by default.", cost="relaunch")] = None
    gpus_per_node: Annotated[
        Count | None, about("With --nnodes: plan for equal nodes of this many GPUs.", cost="relaunch")
    ] = None
    gpu_memory_gib: Annotated[
        GpuGib | None, about("With --gpus-per-node: each GPU's memory, to check the fit.", cost="relaunch")
    ] = None


class ClusterSettings(Section, frozen=True):
    address: Annotated[
        str | None, about("The Ray cluster to use; RAY_ADDRESS by default, else this machine.", cost="identity")
    ] = None
    name: Annotated[
        str | None, about("The name that status, logs and stop know this deployment by.", cost="identity")
    ] = None
    detach: Annotated[
        bool, about("Return once it serves, and leave it running until `muster stop`.", cost="identity")
    ] = False
    apply_set: Annotated[
        str | None, about("Whose `apply --prune` may stop it; the file's path by default.", cost="nothing")
    ] = None
    node_rank: Annotated[
        Index | None, about("With --dist-init-addr: this node's number, from 0, or Slurm's.", cost="relaunch")
    ] = None
    dist_init_addr: Annotated[
        str | None, about("HOST:PORT of node 0, to form a cluster of --nnodes nodes.", cost="relaunch")
    ] = None
    nic: Annotated[
        str | None, about("The network interface to use; found from each node's address by default.", cost="relaunch")
    ] = None
    cluster_timeout: Annotated[
        Seconds, about("Seconds to wait for nodes to join and for GPUs to be granted.", cost="nothing")
    ] = 120.0
    team: Annotated[
        str | None, about("Whose quota its GPUs count against; your user name by default.", cost="relaunch")
    ] = None
    job_priority: Annotated[
        Priority, about("A higher one gets GPUs first, and takes them from what is --preemptible.", cost="nothing")
    ] = 0
    preemptible: Annotated[bool, about("Give GPUs up to a higher --job-priority, and wait.", cost="nothing")] = False
    queue: Annotated[bool, about("Wait for GPUs for as long as it takes.", cost="nothing")] = False


def check_name(name: str, source: str) -> None:
    """A deployment's name is also that of a folder."""
    if not _NAME.fullmatch(name):
        rule = "use up to 63 letters, digits, '.', '_' and '-', a letter or digit first"
        raise ConfigError(f"{source} {quoted(name)}: {rule}")
