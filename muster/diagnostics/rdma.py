"""Whether NCCL can use a node's InfiniBand or RoCE ports. Where it cannot, it takes TCP sockets and says nothing."""

from collections.abc import Collection, Iterator, Mapping

from muster.configs.wording import in_units, listed
from muster.diagnostics.report import Finding, NodeReport, warning

_SOCKETS = "NET/Socket"


def check_ports(node: NodeReport) -> Iterator[Finding]:
    if waiting := [port.name for port in node.infiniband or () if port.state == "INIT"]:
        message = f"{listed(waiting)}: the cable is up, but no subnet manager has set the port up"
        yield warning(node.name, "infiniband", message, "start a subnet manager, on the switch or with opensm")
    if not node.active_ports:
        return
    if (node.variables or {}).get("NCCL_IB_DISABLE") == "1":
        yield warning(node.name, "infiniband", "InfiniBand is up, but NCCL_IB_DISABLE=1 turns it off", "unset it")
    if node.verbs and not node.verbs.devices:
        message = "InfiniBand is up, but no /dev/infiniband/uverbs* can be opened, so NCCL will use sockets"
        fix = "start the container with --device /dev/infiniband; in Kubernetes, request the cluster's RDMA resource"
        yield warning(node.name, "infiniband", message, fix)
    if node.verbs and not node.verbs.library:
        message = "InfiniBand is up, but libibverbs is not installed, so NCCL will use sockets"
        yield warning(node.name, "infiniband", message, "install libibverbs1 and ibverbs-providers (rdma-core)")


def check_locked_memory(node: NodeReport) -> Iterator[Finding]:
    if node.limits and (locked := node.limits.locked_bytes) is not None and node.active_ports:
        fix = (
            "lift the limit before Ray starts: ulimit -l unlimited, --ulimit memlock=-1 for a container, "
            "or srun --propagate=NONE"
        )
        yield warning(node.name, "limits", f"InfiniBand locks memory, and the limit is {in_units(locked)}", fix)


def socket_fallback(transports: Mapping[str, Collection[str]]) -> str | None:
    """A warning, if ranks on several nodes talk over TCP. `transports` has those of one replica's ranks, by node."""
    slow = [node for node, names in transports.items() if _SOCKETS in names]
    if not slow or len(transports) < 2:
        return None
    return (
        f"NCCL uses TCP sockets on {listed(slow)}, which is far slower than InfiniBand or RoCE. "
        "If the nodes have either, `muster check-env --network` shows why it is not used"
    )
