"""Loads and launches a compiled kernel through the CUDA driver, on torch's current stream."""

import ctypes
import functools
import struct
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from muster.kernels.cuda.compiler import checked, cubin

Argument = Tensor | int | float | None
_MOST_WORDS = 64


class Kernel:
    def __init__(self, source: Path, name: str, defines: Mapping[str, int], device: torch.device) -> None:
        from cuda.bindings import driver  # only torch's CUDA builds bring it

        code, shared_bytes = cubin(source, defines), bytearray(4)
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # makes the device's context this thread's
            module = checked(driver.cuModuleLoadData(code))
            self._function = checked(driver.cuModuleGetFunction(module, name.encode()))
            checked(driver.cuMemcpyDtoH(shared_bytes, checked(driver.cuModuleGetGlobal(module, b"shared_bytes")), 4))
            self._config = config = driver.CUlaunchConfig()
            self._shared_bytes = int.from_bytes(shared_bytes, "little")
            most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self._function, most_shared, self._shared_bytes))
            # A multiprocessor that was set up for little shared memory takes no larger block until it has drained.
            carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            checked(driver.cuFuncSetAttribute(self._function, carveout, 100))
        # Lets a kernel's blocks start while the kernel before it ends; see `wait_for_previous_kernel` in ptx.cuh.
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [overlap], 1
        config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        self._device, self._launch = device.index, driver.cuLaunchKernelEx
        self._words = (ctypes.c_int64 * _MOST_WORDS)()
        first = ctypes.addressof(self._words)
        self._pointers = (ctypes.c_void_p * _MOST_WORDS)(*range(first, first + 8 * _MOST_WORDS, 8))

    def __call__(self, grid: tuple[int, int], threads: int, *arguments: Argument, shared_bytes: int = 0) -> None:
        """From one thread at a time. `shared_bytes` is for a kernel that may be given less than its source declares."""
        config = self._config
        config.sharedMemBytes = shared_bytes or self._shared_bytes
        config.gridDimX, config.gridDimY, config.blockDimX = *grid, threads
        config.hStream = torch.cuda.current_stream(self._device).cuda_stream
        pack(arguments, self._words)
        checked(self._launch(config, self._function, ctypes.addressof(self._pointers), 0))


def pack(arguments: tuple[Argument, ...], words: ctypes.Array[ctypes.c_int64]) -> None:
    """A little-endian word for each argument. The driver reads 4 or 8 bytes of it, as the kernel's signature says."""
    values = [value if type(value) is int else _word(value) for value in arguments]
    struct.pack_into(f"<{len(values)}q", words, 0, *values)


def _word(value: Argument) -> int:
    if isinstance(value, Tensor):
        return value.data_ptr()
    if isinstance(value, float):
        return int.from_bytes(struct.pack("<f", value), "little")
    return value or 0


@functools.lru_cache(4096)  # every matrix of weights, and the latest activations
def tensor_map(address: int, height: int, width: int, box_height: int) -> tuple[int, ...]:
    """Describes a matrix of bytes to the copy engine, which then reads swizzled boxes that are 128 bytes wide.

    The result is the words of a `TensorMap`. They fill more than one argument's place, so they must come last.
    """
    from cuda.bindings import driver

    wide, narrow = driver.cuuint64_t, driver.cuuint32_t
    result = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8, narrow(2), address,
        [wide(width), wide(height)], [wide(width)], [narrow(128), narrow(box_height)], [narrow(1), narrow(1)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )  # fmt: skip
    return struct.unpack("<16q", ctypes.string_at(checked(result).getPtr(), 128))
