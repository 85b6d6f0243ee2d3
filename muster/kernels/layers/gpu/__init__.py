"""The layer kernels for a GPU. They are in Triton, but for the products that matmul.py sends elsewhere."""

from muster.kernels.layers.gpu.blocks import block_mover
from muster.kernels.layers.gpu.delta import delta_rule
from muster.kernels.layers.gpu.dense import linear, mlp, normed_linear, per_head_linear, scores
from muster.kernels.layers.gpu.matmul import arranger, per_head
from muster.kernels.layers.gpu.mixture import experts
from muster.kernels.layers.gpu.norm import add_rms_norm, rms_norm
from muster.kernels.layers.gpu.rotary import rope
from muster.kernels.layers.gpu.routing import route
from muster.kernels.layers.gpu.sampling import sample
from muster.kernels.layers.gpu.streams import merge_streams, read_streams
from muster.kernels.layers.gpu.tokens import lay_out, look_up

__all__ = [
    "add_rms_norm",
    "arranger",
    "block_mover",
    "delta_rule",
    "experts",
    "lay_out",
    "linear",
    "look_up",
    "merge_streams",
    "mlp",
    "normed_linear",
    "per_head",
    "per_head_linear",
    "read_streams",
    "rms_norm",
    "rope",
    "route",
    "sample",
    "scores",
]
