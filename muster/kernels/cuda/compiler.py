"""Compiles .cu files with NVRTC, which torch's CUDA builds bring along, and keeps the results."""

import contextlib
import functools
import hashlib
import importlib
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from muster.errors import ConfigError

HEADERS = Path(__file__).parent


@functools.cache
def nvrtc() -> ModuleType:
    try:
        library = importlib.import_module("cuda.bindings.nvrtc")
        library.nvrtcVersion()  # loads libnvrtc
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"NVRTC does not load ({cause}); install a CUDA build of torch, which brings it") from None
    return library


def checked(result: tuple[Any, ...]) -> Any:
    """A call of cuda-bindings returns its status, and then its results. This gives the first of those, if any."""
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA failed with {status.name}")
    return values[0] if values else None


def cubin(source: Path, defines: Mapping[str, int], architecture: str = "sm_90a") -> bytes:
    """`source` may include the headers beside it, and those beside this file."""
    headers = sorted({*HEADERS.glob("*.cuh"), *source.parent.glob("*.cuh")})
    texts = {path.name: path.read_bytes() for path in (source, *headers)}
    options = [f"-arch={architecture}", "-std=c++17", *(f"-D{name}={int(value)}" for name, value in defines.items())]
    digest = hashlib.sha256(repr((texts, options, torch.version.cuda)).encode()).hexdigest()
    path = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "muster" / "kernels" / digest
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():  # the driver would read past the end of a torn file
            return stored[32:]
    code = _compile(source.name, texts, options)
    with contextlib.suppress(OSError):  # without a writable home, every start compiles
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        Path(file.name).replace(path)
    return code


def _compile(source: str, texts: dict[str, bytes], options: list[str]) -> bytes:
    library, names = nvrtc(), [name.encode() for name in texts]
    program = checked(library.nvrtcCreateProgram(texts[source], b"kernel.cu", len(texts), list(texts.values()), names))

    def fetch(size: Callable[..., Any], content: Callable[..., Any]) -> bytes:
        checked(content(program, buffer := bytearray(checked(size(program)))))
        return bytes(buffer)

    try:
        (status,) = library.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = fetch(library.nvrtcGetProgramLogSize, library.nvrtcGetProgramLog)
            raise ConfigError(f"NVRTC could not compile {source}: {log[:-1].decode().strip()}")
        return fetch(library.nvrtcGetCUBINSize, library.nvrtcGetCUBIN)
    finally:
        library.nvrtcDestroyProgram(program)
