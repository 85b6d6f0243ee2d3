"""GPUs that are known by name, for planning before the hardware is there."""

from typing import Literal, NamedTuple

Capability = tuple[int, int]  # CUDA's compute capability
GpuName = Literal[
    "a10", "a100", "a100-40gb", "a800", "l4", "l40s", "h20", "h100", "h200", "h800", "b200", "b300", "rtx-pro-6000"
]

FP8_CAPABILITY = (8, 9)  # the first with an FP8 matmul


class GpuKind(NamedTuple):
    memory_mib: int  # as nvidia-smi reports it, which for most is less than the name says
    capability: Capability


GPUS: dict[GpuName, GpuKind] = {
    "a10": GpuKind(23_028, (8, 6)),
    "a100": GpuKind(81_920, (8, 0)),
    "a100-40gb": GpuKind(40_960, (8, 0)),
    "a800": GpuKind(81_920, (8, 0)),
    "l4": GpuKind(23_034, (8, 9)),
    "l40s": GpuKind(46_068, (8, 9)),
    "h20": GpuKind(97_871, (9, 0)),
    "h100": GpuKind(81_559, (9, 0)),
    "h200": GpuKind(143_771, (9, 0)),
    "h800": GpuKind(81_559, (9, 0)),
    "b200": GpuKind(183_359, (10, 0)),
    "b300": GpuKind(275_040, (10, 3)),
    "rtx-pro-6000": GpuKind(97_887, (12, 0)),
}
