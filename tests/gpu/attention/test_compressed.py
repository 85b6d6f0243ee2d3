"""Compressed attention at DeepSeek-V4's widths, stage by stage against the reference."""

import pytest
import torch

from muster.kernels.attention.interface import Limits
from muster.kernels.attention.registry import backend_support, open_backend
from tests.kernels.attention.compressed_rig import CompressedRig, compressed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def rig_for(name, shape, context):
    if reason := backend_support()[name]:
        pytest.skip(reason)
    return CompressedRig(open_backend(shape, Limits(1024, 40, context), torch.device("cuda", 0), name))


@pytest.mark.parametrize(
    ("name", "heads", "fp8"),
    [("hopper", 16, True), ("hopper", 8, True), ("hopper", 64, True), ("triton", 16, True), ("triton", 64, False)],
)
def test_steps_of_every_kind(name, heads, fp8):
    rig = rig_for(name, compressed(heads, fp8), 20_000)
    rig.check([(1, 20_000)])
    rig.check([(1, 1), (1, 4), (1, 128), (1, 2051), (1, 2052), *((1, 500 * each) for each in range(1, 30))], padding=3)
    rig.check([(1, 300), (3, 4097), (200, 200), (500, 2300), (300, 19_999)], padding=5)
    rig.check_block([0, 3, -1, 130, 19_000], 5)


@pytest.mark.parametrize("name", ["hopper", "triton"])
def test_a_million_tokens(name):
    rig = rig_for(name, compressed(16, True), 1 << 20)
    rig.check([(1, 1 << 20), (1, 70_000)])
    rig.check([(300, 1 << 20)])  # whose scores are more than one piece
