"""Our GPU kernels on the CPU. test_simulated.py runs this file in a process of its own."""

import pytest
import torch

from muster.kernels.attention.hopper import backend as hopper
from muster.kernels.attention.hopper import flash
from muster.kernels.attention.hopper.grouped import HopperGrouped
from muster.kernels.attention.interface import IndexerShape, LatentShape, Limits, Span
from muster.kernels.attention.pipeline import GpuCompressed, GpuLatent, GpuPooled
from muster.kernels.attention.portable import backend as portable
from muster.kernels.attention.portable.compressed import TritonEntries
from muster.kernels.card import Card
from tests.kernels.attention.compressed_rig import CompressedRig, compressed
from tests.kernels.attention.pooled_rig import PooledRig, pooled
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
    monkeypatch.setattr(flash, "Kernel", EmulatedKernel)
    monkeypatch.setattr(flash, "tensor_map", lambda *fields: fields)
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


@pytest.mark.parametrize("fp8", [False, True])
def test_triton_compressed(fp8):
    shape = compressed(3, fp8, width=64, rope_dim=16, window=24, index=(12, 32, 20))
    rig = CompressedRig(GpuCompressed("simulated", TritonEntries(shape, LIMITS, CPU, A100), score_bytes=3000))
    rig.check([(1, 320), (1, 1), (1, 256)], padding=1)
    rig.check([(1, 200), (5, 5), (27, 131)], ratios=(4,) if fp8 else (128,))
    rig.check_block([3, -1, 200], 2)


@pytest.mark.parametrize("heads", [5, 16])
def test_hopper_compressed(heads):
    shape = compressed(heads, True, window=40, index=(32, 128, 20))
    rig = CompressedRig(GpuCompressed("simulated", hopper.HopperEntries(shape, LIMITS, CPU, H100)))
    rig.check([(1, 320), (1, 1), (1, 256)], padding=1)
    rig.check([(1, 200), (3, 3), (6, 131)], ratios=(4,) if heads == 5 else (128,))
    rig.check_block([3, -1, 200], 2)


def test_triton_pooled():
    shape = pooled(3, picks=20, width=64)
    rig = PooledRig(GpuPooled("simulated", portable.TritonKernels(shape, LIMITS, CPU, A100)), shape, LIMITS)
    rig.check([(1, 320), (1, 2), (1, 83)], padding=1)
    rig.check([(1, 200), (7, 85)])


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


def test_hopper_grouped():
    shape, limits = grouped(2, 2, 128, fp8=True), Limits(140, 2, 320)
    Rig(HopperGrouped(shape, limits, CPU, H100), shape, limits).check([(1, 70), (131, 140)], padding=1)


@pytest.mark.parametrize(("widths", "fp8"), [((128, 128), True), ((192, 256), False)])
def test_hopper_expanded(monkeypatch, widths, fp8):
    monkeypatch.setattr(flash, "_PICK_NS", 10)
    rig = rig_for(hopper.HopperKernels, latent(1, GLM_INDEXER, fp8, 70, widths), Card((9, 0), 1, 232_448))
    rig.check_expanded([(1, 9), (12, 300), (20, 30)], absorbed=1, padding=1)


def test_hopper_flash_takes_the_last_spans_that_gain_and_fit():
    card = Card((9, 0), 132, 232_448)
    llama = flash.GroupedFlash(grouped(32, 8, 128), CPU, card)
    assert llama.first_span([Span(0, 1, 9000), Span(1, 30, 500), Span(2, 900, 900), Span(3, 5, 5)]) == 2
    assert llama.first_span([Span(row, 128, 100_000) for row in range(64)]) == 62  # 4 KiB a token
    sparse = flash.LatentFlash(latent(widths=(128, 128)), CPU, card)
    assert sparse.first_span([Span(0, 1, 90), Span(1, 900, 24_000), Span(2, 3808, 12_000)]) == 2
    assert sparse.first_span([Span(0, 8192, 100_000)]) == 1
    dense = flash.LatentFlash(latent(indexer=None, widths=(128, 128)), CPU, card)
    assert dense.first_span([Span(row, 800, 200_000) for row in range(10)]) == 6


def test_hopper_top_k(monkeypatch):
    monkeypatch.setattr(hopper, "_TOPK_ALONE", 4096)
    kernels = hopper.HopperKernels(latent(), LIMITS, CPU, Card((9, 0), 30, 232_448))
    check_top_k(kernels, hard_scores(5000, CPU), [4096] + [5000] * 9, 2048)  # one block alone, and clusters of two
