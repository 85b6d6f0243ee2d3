"""What shows only once torch is imported."""

import contextlib
import ctypes
import re
import warnings
from pathlib import Path

import torch as pytorch

from muster.diagnostics.report import Torch
from muster.system.children import brief

_LIBRARY = re.compile(r" (/.*/lib(nccl|cudnn|cudart|cuda)\.so[\d.]*)$", re.MULTILINE)


def torch() -> Torch:
    version, path = str(pytorch.__version__), str(Path(pytorch.__file__).parent)
    if pytorch.version.cuda is None:
        return Torch(version=version, path=path)
    cuda_error, cudnn, built_for = _cuda_error(), _cudnn(), None
    if pytorch.distributed.is_available() and pytorch.distributed.is_nccl_available():
        built_for = ".".join(map(str, pytorch.cuda.nccl.version()[:3]))
    libraries = loaded_libraries(Path("/proc/self/maps").read_text(errors="replace"))
    return Torch(
        version=version,
        path=path,
        cudnn=cudnn,
        nccl=_nccl_version(libraries["nccl"]) if "nccl" in libraries else built_for,  # else it is linked into torch
        nccl_built_for=built_for,
        libraries=libraries,
        architectures=tuple(pytorch.cuda.get_arch_list()),
        cuda_error=cuda_error,
    )


def backends() -> dict[str, str | None]:
    from muster.kernels.attention.registry import backend_support

    return backend_support()


def loaded_libraries(maps: str) -> dict[str, str]:
    return {name: path for path, name in _LIBRARY.findall(maps)}


def _cuda_error() -> str | None:
    with warnings.catch_warnings(record=True) as told:  # torch gives the reason as a warning
        warnings.simplefilter("always")
        if pytorch.cuda.is_available():
            return None
    return brief(str(told[-1].message)) if told else "CUDA finds no device"


def _cudnn() -> str | None:
    with contextlib.suppress(RuntimeError):  # raised for a cuDNN other than torch's own, which muster never calls
        if number := pytorch.backends.cudnn.version():
            return _dotted(number, 10_000 if number >= 90_000 else 1000)
    return None


def _nccl_version(path: str) -> str:
    """torch reports the NCCL that it was compiled with, which need not be the one that was loaded."""
    number = ctypes.c_int()
    ctypes.CDLL(path).ncclGetVersion(ctypes.byref(number))
    return _dotted(number.value, 10_000)


def _dotted(number: int, major_unit: int) -> str:
    major, rest = divmod(number, major_unit)
    return f"{major}.{rest // 100}.{rest % 100}"
