"""Attention over pools at GLM-5.3-Flash's widths, stage by stage against the reference."""

import pytest
import torch

from muster.kernels.attention.interface import Limits
from tests.gpu.attention.test_backends import opened
from tests.kernels.attention.pooled_rig import PooledRig, pooled

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

LIMITS = Limits(max_tokens=1024, max_requests=12, max_context=20_000)


@pytest.mark.parametrize(
    ("name", "heads", "fp8"),
    [("hopper", 16, True), ("hopper", 8, False), ("hopper", 64, True), ("triton", 16, True), ("triton", 8, False)],
)
def test_steps_of_every_kind(name, heads, fp8):
    shape = pooled(heads, fp8)
    rig = PooledRig(opened(name, shape, LIMITS), shape, LIMITS)
    rig.check([(1, 20_000)])
    rig.check([(1, context) for context in (1, 3, 4, 128, *range(2048, 2054), 19_999)], padding=3)
    rig.check([(1, 300), (3, 4097), (200, 200), (500, 2300), (300, 19_999)], padding=5)
    rig.check_idle()
