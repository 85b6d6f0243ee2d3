"""Our GPU kernels on the CPU. test_simulated.py runs this file in a process of its own."""

import pytest
import torch

from muster.kernels.attention.hopper import backend as hopper
from muster.kernels.attention.interface import IndexerShape, LatentShape, Limits
from muster.kernels.attention.pipeline import GpuLatent
from muster.kernels.attention.portable import backend as portable
from muster.kernels.card import Card
from tests.kernels.attention.rig import (
    GLM_INDEXER,
    Rig,
    check_extreme_tiles,
    check_top_k,
    grouped,
    hard_scores,
    latent,
)
from tests.kernels.simulation import EmulatedKernel, mend_interpreter

CPU = torch.device("cpu")
LIMITS = Limits(max_tokens=40, max_requests=4, max_context=320)
A100, H100 = Card((8, 0), 6, 166_912), Card((9, 0), 6, 232_448)
DECODE, MIXED = [(1, 320), (1, 1), (1, 129)], [(1, 200), (5, 5), (6, 131)]


@pytest.fixture(autouse=True)
def simulate(monkeypatch):
    mend_interpreter(monkeypatch)
    monkeypatch.setattr(hopper, "Kernel", EmulatedKernel)
    monkeypatch.setattr(portable, "RAGGED_MIN_TOKENS", 6)


def rig_for(kernels, shape, card, **options):
    return Rig(GpuLatent("simulated", kernels(shape, LIMITS, CPU, card), **options), shape, LIMITS)


@pytest.mark.parametrize("fp8", [False, True])
def test_triton_grouped(fp8):
    shape = grouped(9, 3, 48, fp8=fp8)
    rig = Rig(portable.TritonGrouped(shape, LIMITS, CPU, A100), shape, LIMITS)
    rig.check(DECODE, padding=1)
    rig.check([(1, 70), (19, 140)], padding=1)
    rig.check_idle()


@pytest.mark.parametrize(
    ("fp8", "indexer"), [(True, IndexerShape(12, 64, 70, False)), (False, IndexerShape(16, 32, 8, True)), (True, None)]
)
def test_triton_latent(fp8, indexer):
    shape = LatentShape(3, 256, 16, 0.1, torch.bfloat16, fp8, indexer)
    rig = rig_for(portable.TritonKernels, shape, A100, score_bytes=3000)
    rig.check(DECODE, padding=1)
    rig.check(MIXED)
    rig.check_idle()


def test_triton_top_k():
    kernels = portable.TritonKernels(latent(), LIMITS, CPU, A100)
    check_top_k(kernels, hard_scores(5000, CPU), [5000] * 10, 2048)


def test_hopper_sparse():
    rig = rig_for(hopper.HopperKernels, latent(12, GLM_INDEXER, topk=70), H100)
    rig.check(DECODE, padding=1)
    rig.check(MIXED)
    rig.check_idle()
    rig.check_shares(MIXED, [0, 3, 3, 9, 13])
    check_extreme_tiles(rig, 1e-3)


@pytest.mark.parametrize(("fp8", "indexer"), [(True, GLM_INDEXER), (False, None)])
def test_hopper_with_many_heads(monkeypatch, fp8, indexer):
    monkeypatch.setattr(hopper, "_WIDE_FROM", 1)
    rig = rig_for(hopper.HopperKernels, latent(72, indexer, fp8, topk=indexer and 300), H100)
    rig.check([(1, 320), (1, 1)], padding=1)
    rig.check([(1, 70)])  # in parts, of which one is empty
    rig.check([(6, 20)])  # from a bfloat16 copy of an FP8 cache


def test_hopper_top_k(monkeypatch):
    monkeypatch.setattr(hopper, "_TOPK_ALONE", 4096)
    kernels = hopper.HopperKernels(latent(), LIMITS, CPU, Card((9, 0), 30, 232_448))
    check_top_k(kernels, hard_scores(5000, CPU), [4096] + [5000] * 9, 2048)  # one block alone, and clusters of two
