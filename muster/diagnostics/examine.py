"""Gathering the report of the machine that this runs on."""

import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from muster.diagnostics.probes import main as probes
from muster.diagnostics.reach import InThreads, ask
from muster.diagnostics.report import Gap, NodeReport
from muster.diagnostics.requirements import KERNELS, conflicts
from muster.errors import MusterError
from muster.system.children import Child, NoAnswer
from muster.system.masking import Masker
from muster.system.nccl import with_files

_PREFIXES = (
    *("CUDA_", "NVIDIA_VISIBLE", "NVIDIA_DRIVER", "NCCL_", "GLOO_", "UCX_", "FI_", "TORCH_", "PYTORCH_", "TRITON_"),
    *("FLASHINFER_", "HF_", "HUGGING_FACE_", "MUSTER_", "RAY_AUTH_", "RAY_EXPERIMENTAL_"),
)
_NAMES = {"LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH", "OMP_NUM_THREADS", "RAY_TMPDIR", "HTTP_PROXY", "HTTPS_PROXY"}
_NAMES |= {"CC"}
_GRACE_S = 5


def examine(name: str, timeout_s: float, parts: Sequence[str] | None = None) -> NodeReport:
    """Runs the probes side by side, each in a child process, and returns within a second of `timeout_s`."""
    groups = {key: [part for part in group if not parts or part in parts] for key, group in probes.PROBES.items()}
    readers = {key: partial(_read_in_child, group, timeout_s) for key, group in groups.items() if group}
    found: dict[str, Any] = {}
    for key, answer in ask(InThreads(), readers, timeout_s + _GRACE_S).items():
        if isinstance(answer, MusterError):  # no process could be started
            answer = dict.fromkeys(groups[key], Gap(kind="failed", reason=str(answer)))
        found |= answer
    return _assemble(name, found)


def glance(name: str, parts: Sequence[str]) -> NodeReport:
    """Reads the parts in this very process, which is quick. The caller must keep the deadline."""
    return _assemble(name, {part: probes.read(part) for part in parts})


def variables(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    return {name: environ[name] for name in sorted(environ) if name.startswith(_PREFIXES) or name.upper() in _NAMES}


def _read_in_child(parts: Sequence[str], timeout_s: float) -> dict[str, Any]:
    deadline, found = time.monotonic() + timeout_s, {}
    child = Child(probes.__name__, *parts, lifetime_s=timeout_s + _GRACE_S)
    try:
        for part in parts:
            answer = child.receive(deadline)
            found[part] = msgspec.convert(answer["gap"], Gap) if "gap" in answer else answer["value"]
    except NoAnswer as silence:
        found |= {part: Gap(kind=silence.kind, reason=str(silence)) for part in parts if part not in found}
    finally:
        child.close()
    return found


def _assemble(name: str, found: dict[str, Any]) -> NodeReport:
    gaps = {part: value for part, value in found.items() if isinstance(value, Gap)}
    parts = {part: value for part, value in found.items() if part not in gaps}
    document = msgspec.to_builtins(
        {"name": name, "variables": variables(with_files(os.environ)), "gaps": gaps, **parts}
    )
    node = msgspec.convert(document, NodeReport)
    if backends := node.backends:
        for package, needed, specifier in conflicts(node.packages):
            if package in KERNELS and backends.get(KERNELS[package]) is None:
                backends[KERNELS[package]] = f"{package} is built for {needed}{specifier}"
    return Masker().record(node)  # here, since only this machine knows its secrets
