"""`--network`: the links, then a collective over all that the links allow."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from muster.configs.wording import GIB, counted, listed
from muster.diagnostics.fabric.collectives import AllReduce
from muster.diagnostics.fabric.links import check_links, check_lost, check_speeds, connected, survey_links
from muster.diagnostics.fabric.session import Devices, Session
from muster.diagnostics.report import Finding, Gpu, Matmul, Network, NodeReport, warning
from muster.diagnostics.rules import or_passed
from muster.errors import MusterError

_ROOM_BYTES = 3 * GIB  # for a CUDA context, NCCL's buffers and the test's own, with some left for the GPU's tenant
_SLOW_GPU = 0.6  # of the median of its like


def survey_network(
    session: Session, nodes: Sequence[NodeReport], timeout_s: float, *, all_pairs: bool
) -> tuple[Network, list[Finding]]:
    reports = {node.name: node for node in nodes}
    ready = session.await_testers([name for name in session.nodes if reports[name].torch], timeout_s)
    links, rounds = survey_links(session, all_pairs=all_pairs)  # after the wait, as torch's import would slow them
    findings = [*check_lost(session), *check_links(links), *check_speeds(links)]
    if links:
        findings = or_passed(findings, None, "links", f"{len(session.nodes)} nodes reach each other, both ways")

    devices, left_out = _choose_ranks([reports[name] for name in session.nodes if name in ready])
    left_out |= {name: "torch does not load there" for name in session.nodes if name not in ready}
    left_out |= {name: f"torch's import: {answer}" for name, answer in ready.items() if isinstance(answer, MusterError)}
    able = [name for name, ranks in devices.items() if ranks and isinstance(ready[name], tuple)]
    taking_part = connected(able, links)
    left_out |= {name: "a link of its is broken" for name in able if name not in taking_part}
    findings += [
        warning(name, "collective", f"left out of the all-reduce: {reason}", "mend that, and test again")
        for name, reason in left_out.items()
    ]

    all_reduce = AllReduce(session, {name: devices[name] for name in taking_part}, timeout_s)
    if taking_part:
        findings += all_reduce.run(measure=True, all_pairs=all_pairs)
    if len(taking_part) > 1:
        findings += check_transports(reports, all_reduce.transports)
    findings += check_matmul_speeds(reports, all_reduce.matmuls)
    network = Network(
        links=tuple(link for link in links if link.error or link.gbit_per_s is not None),
        link_rounds=rounds,
        collectives=tuple(all_reduce.collectives),
        matmuls=tuple(all_reduce.matmuls),
        all_reduce_times=tuple(all_reduce.times),
    )
    return network, findings


def _choose_ranks(nodes: Sequence[NodeReport]) -> tuple[Devices, dict[str, str]]:
    """A rank for each GPU that can take one or, failing any, gloo ranks. Also what each node has to leave out."""
    devices: dict[str, tuple[str | None, ...]] = {}
    left_out = {}
    for node in nodes:
        usable = node.torch and node.torch.nccl and not node.torch.cuda_error
        reasons = {gpu.device: _why_not(gpu) if usable else "torch cannot use it" for gpu in node.visible_gpus}
        devices[node.name] = tuple(device for device, reason in reasons.items() if reason is None)
        if unfit := [f"GPU {device} ({reason})" for device, reason in reasons.items() if reason]:
            left_out[node.name] = listed(unfit)
    if not any(devices.values()):
        devices = {node.name: (None,) * (1 if len(nodes) > 1 else 2) for node in nodes}
    return devices, left_out


def _why_not(gpu: Gpu) -> str | None:
    if gpu.mig is not None:
        return "in MIG mode"
    if (gpu.free_bytes is not None and gpu.free_bytes < _ROOM_BYTES) or (gpu.compute_mode == "exclusive" and gpu.users):
        return "taken by others"
    return None


def check_transports(nodes: Mapping[str, NodeReport], transports: Mapping[str, set[str]]) -> Iterator[Finding]:
    for name, used in transports.items():
        if "NET/Socket" in used and (ports := nodes[name].active_ports):
            message = f"InfiniBand is up ({listed([port.name for port in ports])}), but NCCL uses TCP sockets"
            fix = "install libibverbs, pass /dev/infiniband to the container, and check NCCL_IB_DISABLE and NCCL_IB_HCA"
            yield warning(name, "infiniband", message, fix)


def check_matmul_speeds(nodes: Mapping[str, NodeReport], matmuls: Sequence[Matmul]) -> Iterator[Finding]:
    models = {(node.name, gpu.device): gpu.name for node in nodes.values() for gpu in node.gpus}
    timed = [(matmul, matmul.tflops, models[matmul.node, matmul.device]) for matmul in matmuls if matmul.tflops]
    for model in {model for _, _, model in timed}:
        alike = [(matmul, tflops) for matmul, tflops, its_model in timed if its_model == model]
        usual = statistics.median_high(tflops for _, tflops in alike)
        for matmul, tflops in alike:
            if tflops < _SLOW_GPU * usual:
                among = counted(len(alike), "such GPU")
                message = f"GPU {matmul.device} reaches {tflops:.0f} TFLOP/s, and the median of {among} is {usual:.0f}"
                fix = "look for throttling in nvidia-smi -q -d PERFORMANCE, and for other processes on it"
                yield warning(matmul.node, "matmul", message, fix)
