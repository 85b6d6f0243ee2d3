"""The layer kernels in Triton. Products of unquantised matrices are left to cuBLAS."""

from muster.kernels.layers.gpu.activation import gated_silu
from muster.kernels.layers.gpu.matmul import linear, scores
from muster.kernels.layers.gpu.mixture import experts, route
from muster.kernels.layers.gpu.norm import add_rms_norm, rms_norm
from muster.kernels.layers.gpu.rotary import rope
from muster.kernels.layers.gpu.sampling import sample
from muster.kernels.layers.gpu.tokens import lay_out, look_up

__all__ = [
    "add_rms_norm",
    "experts",
    "gated_silu",
    "lay_out",
    "linear",
    "look_up",
    "rms_norm",
    "rope",
    "route",
    "sample",
    "scores",
]
