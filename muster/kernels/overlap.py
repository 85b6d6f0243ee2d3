"""Lets a Triton kernel start while earlier ones still run, on compute capability 9.0 and later.

A decode step is some thirty kernels a layer, and most take little longer than their launch. So a kernel is launched
with `launch_pdl=overlaps()`, and each of its programs calls `wait_for_previous`. Until then it may write nothing, and
read only what no kernel writes, such as weights. cuda/ptx.cuh has the same two calls.

The short kernels before a matmul call `let_next_start` first of all, so that the matmul loads its weights meanwhile.
"""

import functools

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.constexpr_function
def _supported() -> bool:
    return bool(_COMPILED) and cuda_capability_geq(9)


@functools.cache
def overlaps() -> bool:
    return _supported()


@triton.jit
def wait_for_previous() -> None:
    """Until every earlier kernel of the stream has ended."""
    if _supported():
        gdc_wait()


@triton.jit
def let_next_start() -> None:
    """Once every program has called this, or has ended."""
    if _supported():
        gdc_launch_dependents()


@triton.jit
def follow_previous() -> None:
    """In this order, the next kernel may also read, before its own wait, whatever is older than this one."""
    wait_for_previous()
    let_next_start()
