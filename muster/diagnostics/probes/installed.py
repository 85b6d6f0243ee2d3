"""Packages, read from their metadata without importing them, and the compilers."""

import contextlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

import muster
from muster.diagnostics.report import Package, Software, Toolchain, Toolkit
from muster.diagnostics.requirements import FOUNDATIONS, KERNELS, MUSTER, OPTIONAL, REQUIRED
from muster.system.children import search_path
from muster.version import __version__

_USUAL_CUDA_HOME = Path("/usr/local/cuda")
_NVCC_S = 10


def software() -> Software:
    packages = {MUSTER: Package(version=__version__, path=str(Path(muster.__file__).parent.parent))}
    for name in (*REQUIRED, *OPTIONAL):
        # The first on the path is the one that an import finds. An interrupted install leaves one with no version.
        found = metadata.distributions(name=name, path=search_path())
        if distribution := next((each for each in found if _version(each)), None):
            packages[name] = Package(
                version=_version(distribution),
                path=str(distribution.locate_file("")),
                needs=_needs(distribution) if name == "torch" or name in KERNELS else {},
            )
    return Software(
        python=platform.python_version(),
        executable=sys.executable,
        torch_cuda=_torch_cuda(),
        packages=packages,
    )


def toolchain() -> Toolchain:
    """Looks where Triton does."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    headers = sysconfig.get_path("include", "posix_prefix")  # Debian's default scheme points into /usr/local
    return Toolchain(
        compiler=next(filter(None, map(shutil.which, names)), None),
        python_headers=headers,
        has_python_h=Path(headers, "Python.h").is_file(),
    )


def toolkit() -> Toolkit:
    """Looks where torch's extension builder does: CUDA_HOME, CUDA_PATH, the PATH, then the usual folder."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if not home and (on_path := shutil.which("nvcc")):
        home = str(Path(on_path).parent.parent)
    if not home and _USUAL_CUDA_HOME.is_dir():
        home = str(_USUAL_CUDA_HOME)
    if not home or not (nvcc := shutil.which(f"{home}/bin/nvcc")):
        return Toolkit(cuda_home=home or None, nvcc=None, nvcc_path=None)
    done = subprocess.run([nvcc, "--version"], capture_output=True, text=True, errors="replace", timeout=_NVCC_S)
    if not (version := re.search(r"release [\d.]+, V([\d.]+)", done.stdout)):
        raise RuntimeError(f"{nvcc} --version names no version: {done.stderr or done.stdout}")
    return Toolkit(cuda_home=home, nvcc=version[1], nvcc_path=nvcc)


def _version(distribution: metadata.Distribution) -> str:
    """Read from the header alone: parsing all of the metadata takes many times as long."""
    text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
    version = re.search(r"^Version: *(\S+)", text, re.MULTILINE)
    return version[1] if version else ""


def _needs(distribution: metadata.Distribution) -> dict[str, str]:
    needs = {}
    for line in distribution.requires or ():
        with contextlib.suppress(InvalidRequirement):
            need = Requirement(line)
            name = str(canonicalize_name(need.name))
            if name in FOUNDATIONS and need.specifier and (not need.marker or need.marker.evaluate({"extra": ""})):
                needs[name] = str(need.specifier)
    # SGLang's older kernel wheels say it in their description only.
    if told := re.search(r"^Requires torch == (\d+\.\d+)", distribution.read_text("METADATA") or "", re.MULTILINE):
        needs.setdefault("torch", f"=={told[1]}.*")
    return needs


def _torch_cuda() -> str | None:
    """An editable install's files are not beside its metadata, so this asks the import system."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    try:
        text = Path(spec.origin).with_name("version.py").read_text()
    except OSError:
        return None
    version = re.search(r"""^cuda\b.*= *['"]([\d.]+)""", text, re.MULTILINE)
    return version[1] if version else None
