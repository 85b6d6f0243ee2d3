"""A program that writes far outside its GPU's memory."""

import torch
import triton
import triton.language as tl


@triton.jit
def write(start, offset):
    tl.store(start + offset, 1.0)


if __name__ == "__main__":
    write[(1,)](torch.ones(1, device="cuda"), 1 << 42)
    torch.cuda.synchronize()
