"""Judging one node by its report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from muster.configs.wording import GIB, counted, in_units, listed
from muster.diagnostics.health.signals import SIGNALS, at_a_look, fix_for
from muster.diagnostics.rdma import check_locked_memory, check_ports
from muster.diagnostics.report import Finding, Gap, Gpu, NodeReport, error, passed, warning
from muster.diagnostics.requirements import check_packages, satisfies

_SHM_BYTES_A_RANK = 64 << 20  # NCCL takes about 9 MiB for each channel to each peer that it reaches that way
_AMPLE_SHM_BYTES = GIB  # what NVIDIA's guide gives a container
_FEW_FILES = 8192
_LITTLE_DISK_BYTES = 10 * GIB
_DRIVERS_OWN_BYTES = 2 * GIB  # an idle GPU has less than this in use
_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}  # for each major version of CUDA

_GAP_FIXES = {
    "nvidia": "see whether nvidia-smi works; if not, reload the driver or reboot the node",
    "torch": "run python -X faulthandler -c 'import torch' there, and reinstall torch if that fails too",
    "backends": "run python -X faulthandler -c 'import torch; torch.cuda.init()' there",
    "toolkit": "point CUDA_HOME at a working CUDA toolkit, or unset it",
}
_OTHER_GAP_FIX = "look for a file system that does not answer, and for a damaged Python environment"


def judge(node: NodeReport) -> Iterator[Finding]:
    """Every check that the node's report allows gives at least one finding."""
    name = node.name
    yield from check_gaps(node)
    if node.software:
        yield from or_passed(check_packages(node), name, "packages", "all are there, recent, and fit each other")
    if node.gpus:
        well = f"{counted(len(node.gpus), 'GPU')} in good order and free"
        yield from or_passed([*check_gpus(node, node.gpus), *check_nvlinks(node, node.gpus)], name, "gpus", well)
        if node.software and node.torch:
            found = [*check_driver(node), *_check_torch_on_gpus(node), *_check_nvcc(node)]
            yield from or_passed(found, name, "cuda", "the driver, torch and the GPUs fit each other")
        if node.toolchain:
            yield from or_passed(check_toolchain(node), name, "compiler", "Triton has a C compiler and Python.h")
    yield from _check_visibility(node)
    if node.limits:
        shm = check_shm(node, gpu_ranks=max(len(node.visible_gpus), node.ray_gpus or 0))
        yield from or_passed(shm, name, "shm", f"/dev/shm has {in_units(node.limits.shm_free_bytes)} free")
        yield from or_passed(_check_limits(node), name, "limits", "open files and locked memory suffice")
    if node.disks:
        yield from or_passed(_check_disks(node), name, "disk", "there is room for models and temporary files")
    if node.infiniband:
        ports = f"{counted(len(node.active_ports), 'port')} active"
        yield from or_passed(check_ports(node), name, "infiniband", ports)


def or_passed(findings: Iterable[Finding], node: str | None, check: str, message: str) -> list[Finding]:
    return list(findings) or [passed(node, check, message)]


def check_gaps(node: NodeReport) -> Iterator[Finding]:
    parts_by_gap: dict[Gap, list[str]] = defaultdict(list)
    for part, gap in node.gaps.items():
        parts_by_gap[gap].append(part)
    for gap, parts in parts_by_gap.items():
        if parts == ["node"]:
            yield _silent_node(node, gap)
        elif node.software and "torch" not in node.packages and "ModuleNotFoundError" in gap.reason:
            continue  # the check of packages says so
        elif gap.kind == "slow" and "nvidia" not in parts:  # a wedged driver keeps its callers busy for ever
            fix = "the node is loaded or its disk is slow; try again with a longer --timeout"
            yield warning(node.name, "probe", f"no reading of {', '.join(parts)}: {gap.reason}", fix)
        else:
            needless = set(parts) <= {"toolkit", "toolchain", "limits", "disks", "nics", "infiniband", "verbs"}
            fix = _GAP_FIXES.get(parts[0], _OTHER_GAP_FIX)
            message = f"no reading of {', '.join(parts)}: {gap.reason}"
            yield (warning if needless else error)(node.name, "probe", message, fix)


def _silent_node(node: NodeReport, gap: Gap) -> Finding:
    if "cannot load muster" in gap.reason:
        fix = "install the same muster in the Python that runs Ray on that node"
    else:
        fix = "see whether the machine is frozen, swapping or cut off, and start Ray on it again"
    return error(node.name, "node", gap.reason, fix)


def check_shm(node: NodeReport, gpu_ranks: int) -> Iterator[Finding]:
    if node.limits is None or (free := node.limits.shm_free_bytes) >= _AMPLE_SHM_BYTES:
        return
    message = f"/dev/shm has {in_units(free)} free of {in_units(node.limits.shm_bytes)}"
    fix = (
        "start the container with --shm-size=16g or --ipc=host; "
        "in Kubernetes, mount an emptyDir with medium: Memory at /dev/shm"
    )
    if node.limits.shm_bytes >= _AMPLE_SHM_BYTES:
        fix = "remove what fills it, such as the /dev/shm/nccl-* files of jobs that crashed"
    needed = gpu_ranks * _SHM_BYTES_A_RANK
    if gpu_ranks > 1 and free < needed and (node.variables or {}).get("NCCL_SHM_DISABLE") != "1":
        yield error(node.name, "shm", f"{message}, and NCCL may need {in_units(needed)} for {gpu_ranks} GPUs", fix)
    else:
        yield warning(node.name, "shm", message, fix)


def check_gpus(node: NodeReport, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    for gpu in gpus:
        it = f"GPU {gpu.index}"
        # One that CUDA_VISIBLE_DEVICES hides has been taken out of use already.
        serious = error if gpu.device or gpu.mig or gpu.fault else warning
        for signal, detail in at_a_look(gpu):
            finding = serious if SIGNALS[signal].level == "error" else warning
            yield finding(node.name, "gpus", f"{it} {detail}", fix_for(signal, gpu.index))
        if gpu.slowed_by:
            message = f"{it} is held back now: {listed(gpu.slowed_by)}"
            yield warning(node.name, "gpus", message, fix_for("slowdown", gpu.index))
        if gpu.compute_mode == "prohibited":
            fix = f"nvidia-smi -i {gpu.index} -c DEFAULT"
            yield serious(node.name, "gpus", f"{it} is set to refuse all compute work", fix)
    if busy := [gpu for gpu in gpus if gpu.device and (gpu.users or used_bytes(gpu) > _DRIVERS_OWN_BYTES)]:
        uses = [f"GPU {gpu.index} ({in_units(used_bytes(gpu))}{_pids(gpu)})" for gpu in busy]
        fix = "stop those processes, or keep the GPU out of a plan with --exclude NODE:GPU"
        yield warning(node.name, "gpus", f"in use by others: {listed(uses, 8)}", fix)


def used_bytes(gpu: Gpu) -> int:
    return (gpu.memory_bytes or 0) - (gpu.free_bytes or 0)


def _pids(gpu: Gpu) -> str:
    return f", pid {listed([user.pid for user in gpu.users], 2)}" if gpu.users else ""


def check_nvlinks(node: NodeReport, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    whole = [gpu for gpu in node.gpus if gpu.mig is None and not gpu.fault]  # MIG turns NVLink off
    for gpu in gpus:
        if gpu in whole and 0 < gpu.nvlinks < (most := max(other.nvlinks for other in whole if other.name == gpu.name)):
            message = f"GPU {gpu.index} has {counted(gpu.nvlinks, 'active NVLink')}, where its like have {most}"
            yield warning(node.name, "gpus", message, fix_for("nvlink_down", gpu.index))


def _check_visibility(node: NodeReport) -> Iterator[Finding]:
    if node.nvidia is None:
        return
    visible = len(node.visible_gpus) + sum(bool(part.device) for gpu in node.gpus for part in gpu.mig or ())
    if (node.ray_gpus or 0) > visible:
        message = f"Ray counts {counted(node.ray_gpus or 0, 'GPU')}, and the driver shows {visible}"
        yield warning(node.name, "gpus", message, "unless this is a test cluster, start Ray there without --num-gpus")
    elif node.gpus and not visible and (setting := (node.variables or {}).get("CUDA_VISIBLE_DEVICES")) is not None:
        yield warning(node.name, "gpus", f"CUDA_VISIBLE_DEVICES={setting!r} hides every GPU", "unset or correct it")


def check_driver(node: NodeReport) -> Iterator[Finding]:
    """Needs no import of torch. Within one major version of CUDA, any driver will do."""
    if not (node.software and node.nvidia and "torch" in node.packages) or (node.torch and _cuda_works(node)):
        return
    wanted, version = node.software.torch_cuda, node.packages["torch"].version
    if wanted is None:
        fix = "install a CUDA build of torch, or launch with --device cpu"
        yield error(node.name, "cuda", f"there are GPUs, but torch {version} is built without CUDA", fix)
    elif node.nvidia.cuda and int(_major(node.nvidia.cuda)) < int(_major(wanted)):
        driver = _OLDEST_DRIVER.get(_major(wanted))
        yield error(
            node.name,
            "cuda",
            f"driver {node.nvidia.driver} supports CUDA up to {node.nvidia.cuda}, and torch is built for {wanted}",
            f"upgrade the driver{f' to {driver} or later' if driver else ''}, "
            f"or install a torch built for CUDA {_major(node.nvidia.cuda)}",
        )
    elif node.torch and node.torch.cuda_error and node.visible_gpus:
        fix = "on an NVSwitch machine, start nvidia-fabricmanager; else check /dev/nvidia* and LD_LIBRARY_PATH"
        yield error(node.name, "cuda", f"torch cannot use the GPUs: {node.torch.cuda_error}", fix)


def check_toolchain(node: NodeReport) -> Iterator[Finding]:
    if node.toolchain is None:
        return
    if node.toolchain.compiler is None:
        named = (node.variables or {}).get("CC")
        lack = f"CC={named} is no program" if named else "neither gcc nor clang is on the PATH"
        fix = "install gcc (apt install gcc libc6-dev), or point CC at a compiler where Ray is started"
        yield error(node.name, "compiler", f"Triton needs a C compiler, and {lack}", fix)
    if not node.toolchain.has_python_h:
        message = f"Triton needs Python.h, which is not in {node.toolchain.python_headers}"
        yield error(node.name, "compiler", message, "install this Python's headers (apt install python3-dev)")


def _cuda_works(node: NodeReport) -> bool:
    return bool(node.torch and node.torch.architectures and not node.torch.cuda_error)


def _check_torch_on_gpus(node: NodeReport) -> Iterator[Finding]:
    assert node.torch is not None
    torch = node.torch
    for capability in sorted({gpu.capability for gpu in node.visible_gpus if gpu.capability}):
        if torch.architectures and not any(_runs_on(each, capability) for each in torch.architectures):
            message = "torch has no code for capability {}.{}, only for ".format(*capability)
            fix = "install a torch built for this GPU"
            yield error(node.name, "cuda", message + ", ".join(torch.architectures), fix)
    if torch.nccl and torch.nccl_built_for and not satisfies(torch.nccl, f">={torch.nccl_built_for}"):
        message = f"torch is built for NCCL {torch.nccl_built_for}, but loads {torch.nccl} from "
        fix = "take that library out of LD_PRELOAD and LD_LIBRARY_PATH, or upgrade it"
        yield warning(node.name, "cuda", message + torch.libraries.get("nccl", "elsewhere"), fix)


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Machine code (sm_80) runs on later GPUs of its generation, and PTX (compute_80) on all later ones."""
    kind, _, number = architecture.partition("_")
    built = divmod(int("".join(filter(str.isdigit, number)) or 0), 10)
    return built <= capability and (kind == "compute" or built[0] == capability[0])


def _check_nvcc(node: NodeReport) -> Iterator[Finding]:
    nvcc, wanted = node.toolkit and node.toolkit.nvcc, node.software and node.software.torch_cuda
    if isinstance(nvcc, str) and isinstance(wanted, str) and _major(nvcc) != _major(wanted):
        message = f"nvcc is {nvcc} and torch's CUDA is {wanted}, so kernels that compile at first use may not load"
        yield warning(node.name, "cuda", message, f"point CUDA_HOME at a CUDA {_major(wanted)} toolkit")


def _major(version: str) -> str:
    return version.partition(".")[0]


def _check_limits(node: NodeReport) -> Iterator[Finding]:
    assert node.limits is not None
    files = node.limits.open_files
    if files is not None and files < _FEW_FILES:
        fix = "raise it before Ray starts: ulimit -n 65536, or --ulimit nofile=65536 for a container"
        yield warning(node.name, "limits", f"a process may open only {files:,} files", fix)
    yield from check_locked_memory(node)


def _check_disks(node: NodeReport) -> Iterator[Finding]:
    for disk in node.disks or ():
        if disk.free_bytes < _LITTLE_DISK_BYTES:
            fix = f"free some, or point {'HF_HOME' if disk.use == 'models' else 'RAY_TMPDIR'} at a larger disk"
            yield warning(node.name, "disk", f"{disk.path} has {in_units(disk.free_bytes)} free for {disk.use}", fix)
