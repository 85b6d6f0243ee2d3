"""Addresses that stay put while the memory behind them comes and goes, so that tensors and CUDA graphs stay valid.

Shared memory is known by a file descriptor. It lives for as long as any process maps it or holds that descriptor.
"""

import ctypes
import errno
import math
import mmap
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from muster.configs.wording import in_units
from muster.kernels.cuda.compiler import checked
from muster.topology.probe import available_memory

_ALIGNMENT = 512  # as torch's own allocator has on a GPU
_PIECE_BYTES, _COPIERS = 32 << 20, 8  # one thread copies at a fraction of what a GPU's link carries
_SHARERS, _SPARED_BYTES = 8, 4 << 30  # a node's ranks, and more than all of their copiers have in hand
_MAP_FIXED, _PROT_NONE = 0x10, 0
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS


def check_host_memory(size: int) -> None:
    """Pages are charged as they are written, so a process that lacks them is killed, and no call fails."""
    if (available := available_memory()) < size + min(_SHARERS * size, _SPARED_BYTES):
        raise OSError(errno.ENOMEM, f"{in_units(size)} more is needed, and only {in_units(available)} is available")


class Region:
    """Take all tensors first, then map memory. A tensor must not be touched while none is. Failures are OSErrors."""

    def __init__(self, device: torch.device, most_bytes: int) -> None:
        self._device, self._used = device, 0
        self._driver = _Cuda(device) if device.type == "cuda" else _Host()
        self._reserved = self._rounded(most_bytes)
        self._address = self._driver.reserve(self._reserved)
        self.descriptor: int | None = None
        self.is_mapped = False
        self._freeing: threading.Thread | None = None

    @property
    def size(self) -> int:
        return self._rounded(self._used)

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size, start = math.prod(shape) * dtype.itemsize, self._used
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        if self._used > self._reserved:
            raise OSError(f"its tensors need more than the {self._reserved:,} bytes that were planned at most")
        return self._tensor(start, size).view(dtype).view(shape)

    def as_bytes(self) -> Tensor:
        return self._tensor(0, self._used)

    def create(self, *, shared: bool) -> None:
        """Maps new memory, which is writable."""
        if self._freeing:
            self._freeing.join()
        self.descriptor, self.is_mapped = self._driver.create(self._address, self.size, shared), True

    def attach(self, descriptor: int) -> None:
        """Maps shared memory read-only, and takes the descriptor over."""
        self._driver.attach(self._address, self.size, descriptor)
        self.descriptor, self.is_mapped = descriptor, True
        self.protect(writable=False)

    def protect(self, *, writable: bool) -> None:
        self._driver.protect(self._address, self.size, writable)

    def copy_to(self, target: "Region") -> Iterator[int]:
        """Yields the bytes of each piece that has arrived."""

        def copy(piece: Tensor, place: Tensor, left: int) -> int:
            if not place.is_cuda:
                check_host_memory(left)  # for each piece, since the node's other ranks are copying too
            if piece.is_cuda or place.is_cuda:
                piece = torch.empty_like(piece, device="cpu", pin_memory=True).copy_(piece)
            return len(place.copy_(piece))

        with ThreadPoolExecutor(_COPIERS, "copier") as copiers:
            pieces = (each.as_bytes().split(_PIECE_BYTES) for each in (self, target))
            yield from copiers.map(copy, *pieces, range(self._used, 0, -_PIECE_BYTES))

    def unmap(self, *, wait: bool = True) -> None:
        """The host takes longer to free its pages than a GPU takes to read them."""
        descriptor, was_mapped = self.descriptor, self.is_mapped
        self.descriptor, self.is_mapped = None, False

        def free() -> None:
            if was_mapped:
                self._driver.unmap(self._address, self.size)
            if descriptor is not None:
                os.close(descriptor)

        if wait:
            return free()
        self._freeing = threading.Thread(target=free, name="freeing", daemon=True)
        return self._freeing.start()

    def _tensor(self, start: int, size: int) -> Tensor:
        # The public ways ask the driver whose the address is, which it does not know before the memory is there.
        # pyproject.toml caps torch's version for the sake of this private name.
        storage = torch._C._construct_storage_from_data_pointer(self._address + start, self._device, size)
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)

    def _rounded(self, size: int) -> int:
        return max(1, -(-size // self._driver.granule)) * self._driver.granule


class _Host:
    granule = mmap.PAGESIZE

    def __init__(self) -> None:
        self._libc = libc = ctypes.CDLL(None, use_errno=True)  # Python's mmap cannot be given an address
        span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
        libc.mmap.argtypes, libc.mmap.restype = [*span, *[ctypes.c_int] * 3, ctypes.c_long], ctypes.c_ssize_t
        libc.mprotect.argtypes = [*span, ctypes.c_int]

    def reserve(self, size: int) -> int:
        return self._call("mmap", None, size, _PROT_NONE, _ANONYMOUS, -1, 0)

    def create(self, address: int, size: int, shared: bool) -> int | None:
        if not shared:
            self._call("mmap", address, size, _READ_WRITE, _ANONYMOUS | _MAP_FIXED, -1, 0)
            return None
        with os.fdopen(os.memfd_create("muster-weights"), "rb") as file:  # unlike a file in /dev/shm, it has no quota
            os.ftruncate(file.fileno(), size)
            self.attach(address, size, file.fileno())
            return os.dup(file.fileno())

    def attach(self, address: int, size: int, descriptor: int) -> None:
        self._call("mmap", address, size, _READ_WRITE, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0)

    def protect(self, address: int, size: int, writable: bool) -> None:
        self._call("mprotect", address, size, _READ_WRITE if writable else mmap.PROT_READ)

    def unmap(self, address: int, size: int) -> None:
        for start in range(0, size, _PIECE_BYTES):  # each call stops the process's other threads from mapping
            piece = min(_PIECE_BYTES, size - start)
            self._call("mmap", address + start, piece, _PROT_NONE, _ANONYMOUS | _MAP_FIXED, -1, 0)

    def _call(self, name: str, *arguments: int | None) -> int:
        if (result := getattr(self._libc, name)(*arguments)) == -1:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        return result


class _Cuda:
    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver  # only torch's CUDA builds bring it

        self._driver, self._device = driver, device
        self._as_descriptor = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        self._private, self._shared = driver.CUmemAllocationProp(), driver.CUmemAllocationProp()
        self._shared.requestedHandleTypes = self._as_descriptor
        for kind in (self._private, self._shared):
            kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            kind.location.type, kind.location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device.index
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        self.granule = int(self._call("cuMemGetAllocationGranularity", self._shared, recommended))

    def reserve(self, size: int) -> int:
        return int(self._call("cuMemAddressReserve", size, 0, 0, 0))

    def create(self, address: int, size: int, shared: bool) -> int | None:
        handle = self._call("cuMemCreate", size, self._shared if shared else self._private, 0)
        try:
            self._call("cuMemMap", address, size, 0, handle, 0)
            self.protect(address, size, True)
            return int(self._call("cuMemExportToShareableHandle", handle, self._as_descriptor, 0)) if shared else None
        except OSError:
            self._driver.cuMemUnmap(address, size)
            raise
        finally:
            self._call("cuMemRelease", handle)

    def attach(self, address: int, size: int, descriptor: int) -> None:
        handle = self._call("cuMemImportFromShareableHandle", descriptor, self._as_descriptor)
        try:
            self._call("cuMemMap", address, size, 0, handle, 0)
        finally:
            self._call("cuMemRelease", handle)

    def protect(self, address: int, size: int, writable: bool) -> None:
        access, flags = self._driver.CUmemAccessDesc(), self._driver.CUmemAccess_flags
        access.location = self._shared.location
        access.flags = flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if writable else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
        self._call("cuMemSetAccess", address, size, [access], 1)

    def unmap(self, address: int, size: int) -> None:
        self._call("cuMemUnmap", address, size)

    def _call(self, name: str, *arguments: object) -> Any:
        torch.cuda.synchronize(self._device)  # none of these calls waits for the kernels that use the memory
        try:
            return checked(getattr(self._driver, name)(*arguments))
        except RuntimeError as error:
            raise OSError(f"{name}: {error}") from None
