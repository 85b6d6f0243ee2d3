"""Which backends can run on a machine, and why the others cannot. Nothing here imports a kernel."""

import importlib.metadata
import shutil
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from muster.configs.backends import Demand, IndexerSizes, device_refusal
from muster.errors import ConfigError
from muster.kernels.attention.interface import CompressedShape, GroupedShape, Limits, Shape
from muster.kernels.card import Card
from muster.kernels.cuda.compiler import nvrtc


class _Package(NamedTuple):
    name: str
    oldest: str


PACKAGES = {
    "triton": (_Package("triton", "3.6"),),
    "sgl-kernel": (_Package("sglang-kernel", "0.4.2"), _Package("sgl-deep-gemm", "0.1.0")),
    "flashinfer": (_Package("flashinfer-python", "0.6.11"),),
}


def machine_refusal(name: str, card: Card | None) -> str | None:
    if (reason := device_refusal(name, card.capability if card else None)) or name == "torch":
        return reason
    for package in (*PACKAGES["triton"], *PACKAGES.get(name, ())):
        remedy = f"run: pip install '{package.name}>={package.oldest}'"
        try:
            version = importlib.metadata.version(package.name)
        except importlib.metadata.PackageNotFoundError:
            return f"{package.name} is not installed; {remedy}"
        if Version(version) < Version(package.oldest):
            return f"{package.name} {version} is too old; {remedy}"
    if name == "hopper":
        try:
            nvrtc()
        except ConfigError as error:
            return str(error)
    if name in ("sgl-kernel", "flashinfer") and not (shutil.which("nvcc") or Path("/usr/local/cuda/bin/nvcc").exists()):
        return "it compiles at first use, and nvcc is not on the PATH; install the CUDA toolkit"
    return None


def demand_of(shape: Shape, limits: Limits) -> Demand:
    dtype, sizes = str(shape.dtype).removeprefix("torch."), (limits.max_tokens, limits.max_context)
    if isinstance(shape, GroupedShape):
        return Demand(dtype, shape.heads, shape.head_dim, *sizes)
    given = shape.indexer
    indexer = None if given is None else IndexerSizes(given.heads, given.head_dim, given.topk, given.ratio)
    if isinstance(shape, CompressedShape):
        return Demand(dtype, shape.heads, shape.width, *sizes, shape.rope_dim, shape.fp8_cache, indexer, True)
    return Demand(dtype, shape.heads, shape.latent_dim, *sizes, shape.rope_dim, shape.fp8_cache, indexer)
