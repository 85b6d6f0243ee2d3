"""Copies between the host and a device that do not wait for the work that is queued there."""

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray, target: Tensor) -> Tensor:
    source = torch.from_numpy(values)
    if target.is_cuda:  # a copy from pageable memory may wait
        source = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
        source.numpy()[...] = values  # `pin_memory()` would wake torch's threads for a large one, which takes ms
    return target.copy_(source, non_blocking=True)


def uploaded(values: np.ndarray, device: torch.device) -> Tensor:
    return upload(values, torch.empty_like(torch.from_numpy(values), device=device))


def download(values: Tensor) -> Tensor:
    """Read the result once the device has finished the step."""
    return values.to("cpu", non_blocking=True, copy=True)
