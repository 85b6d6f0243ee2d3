"""One kernel, run before the weights load, so that a machine that cannot run any says so in seconds."""

import torch

from muster.configs.wording import first_line
from muster.errors import DeploymentError
from muster.kernels.layers.interface import LayerKernels

_WIDTH = 128


def run_first_kernel(kernels: LayerKernels, device: torch.device) -> None:
    """On a GPU this makes Triton build its launcher, for which it needs a C compiler and Python's headers."""
    ones = torch.ones(1, _WIDTH, device=device, dtype=torch.bfloat16)
    try:
        total = kernels.rms_norm(2 * ones, ones[0].float(), 1e-6).sum().item()
    except Exception as error:  # Triton passes on whatever its compilers raise
        cause = first_line(error)
        raise DeploymentError(
            f"its first kernel failed ({type(error).__name__}: {cause}). Triton needs a C compiler and Python.h; "
            "`muster check-env` says what this node lacks"
        ) from error
    if total != _WIDTH:
        raise DeploymentError(f"its first kernel gave {total:g} instead of {_WIDTH}; run `muster check-env --network`")
