"""Loads and launches a compiled kernel through the CUDA driver, on torch's current stream."""

import ctypes
import struct
from collections.abc import Mapping

import torch
from torch import Tensor

from muster.kernels.attention.hopper.compiler import checked, cubin

Argument = Tensor | int | float


class Kernel:
    def __init__(self, source: str, name: str, defines: Mapping[str, int], device: torch.device) -> None:
        from cuda.bindings import driver  # only torch's CUDA builds bring it

        code, shared_bytes = cubin(source, defines), bytearray(4)
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # makes the device's context this thread's
            module = checked(driver.cuModuleLoadData(code))
            self._function = checked(driver.cuModuleGetFunction(module, name.encode()))
            checked(driver.cuMemcpyDtoH(shared_bytes, checked(driver.cuModuleGetGlobal(module, b"shared_bytes")), 4))
            self._config = config = driver.CUlaunchConfig()
            config.sharedMemBytes = int.from_bytes(shared_bytes, "little")
            most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self._function, most_shared, config.sharedMemBytes))
        # Lets a kernel's blocks start while the kernel before it ends; see `wait_for_previous_kernel` in ptx.cuh.
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [overlap], 1
        config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        self._device, self._launch = device, driver.cuLaunchKernelEx

    def __call__(self, grid: tuple[int, int], threads: int, *arguments: Argument) -> None:
        """From one thread at a time."""
        config = self._config
        config.gridDimX, config.gridDimY, config.blockDimX = *grid, threads
        config.hStream = torch.cuda.current_stream(self._device).cuda_stream
        words = pack(arguments)
        first = ctypes.addressof(words)
        pointers = (ctypes.c_void_p * len(words))(*range(first, first + 8 * len(words), 8))
        checked(self._launch(config, self._function, ctypes.addressof(pointers), 0))


def pack(arguments: tuple[Argument, ...]) -> ctypes.Array[ctypes.c_int64]:
    """A little-endian word for each argument. The driver reads 4 or 8 bytes of it, as the kernel's signature says."""

    def word(value: Argument) -> int:
        if isinstance(value, float):
            return int.from_bytes(struct.pack("<f", value), "little")
        return value if isinstance(value, int) else value.data_ptr()

    return (ctypes.c_int64 * len(arguments))(*map(word, arguments))
