"""Runs GPU kernels on the CPU: Triton's in its interpreter, and the CUDA ones as C++ over emulator/ptx.cuh."""

import ctypes
import functools
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from muster.kernels.cuda import compiler, driver

assert os.environ.get("TRITON_INTERPRET") == "1", "Triton must be told before it is first imported"
EMULATOR = Path(__file__).parent / "emulator" / "ptx.cuh"


class EmulatedKernel:
    """In place of `driver.Kernel`. It is compiled at its first launch."""

    def __init__(self, source, name, defines, device):
        self._source, self._name, self._defines = source, name, defines

    @functools.cached_property
    def _library(self):
        with tempfile.TemporaryDirectory() as folder:
            for path in (*compiler.HEADERS.glob("*.cuh"), *self._source.parent.glob("*.cu*"), EMULATOR):
                shutil.copy(path, folder)
            program = f"""#include "{self._source.name}"
                extern "C" [[gnu::visibility("default")]]
                void launch(u32 x, u32 y, int threads, int bytes, const i64* words) {{
                  if (bytes) shared_bytes = bytes;
                  run_grid({self._name}, x, y, threads, words);
                }}"""
            flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
            flags += ["-U_FORTIFY_SOURCE"]  # its longjmp refuses to change stacks
            flags += ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
            if platform.machine() == "x86_64":
                flags.append("-mf16c")
            flags += [f"-D{name}={int(value)}" for name, value in self._defines.items()]
            command = ["g++", *flags, "-I.", "-xc++", "-", "-o", "kernel.so"]
            subprocess.run(command, input=program, text=True, cwd=folder, check=True, timeout=120)
            return ctypes.CDLL(f"{folder}/kernel.so")

    def __call__(self, grid, threads, *arguments, shared_bytes=0):
        driver.pack(arguments, words := (ctypes.c_int64 * len(arguments))())
        self._library.launch(*grid, threads, shared_bytes, words)


def mend_interpreter(patch):
    """Triton 3.6's interpreter multiplies bfloat16 as integers, truncates to it, and predates NumPy 2.4."""
    builder = interpreter.InterpreterBuilder
    dot, cast, patch_tensor = builder.create_dot, builder.cast_impl, interpreter._patch_lang_tensor

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(self, source, target):
        if target.scalar != tl.bfloat16:
            return cast(self, widened(source), target)
        bits = source.data.astype(np.float32).view(np.uint32)
        return interpreter.TensorHandle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    patch.setattr(builder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest))
    patch.setattr(builder, "cast_impl", rounding_cast)
    patch.setattr(interpreter, "_patch_lang_tensor", patch_with_index)
