"""Every GPU backend against the float32 reference, eagerly and from replayed graphs."""

import dataclasses

import pytest
import torch

from muster.errors import ConfigError
from muster.kernels.attention import formats
from muster.kernels.attention.interface import Batch, IndexerShape, LatentShape, Limits
from muster.kernels.attention.reference import attend_chosen
from muster.kernels.attention.registry import backend_support, open_backend
from muster.kernels.card import Card
from tests.kernels.attention.rig import (
    GLM_INDEXER,
    Rig,
    check_extreme_tiles,
    check_top_k,
    grouped,
    hard_scores,
    latent,
    relative_error,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

GPU = torch.device("cuda", 0)
LIMITS = Limits(max_tokens=1024, max_requests=8, max_context=8192)
OURS = ["triton", "hopper"]
EVERY_KERNEL = [("triton", 16), ("hopper", 16), ("hopper", 64)]  # of attention, by heads
CASES = {
    "triton-16": ("triton", latent(16)),
    "triton-128": ("triton", latent(128)),
    "triton-glm-bf16": ("triton", latent(8, GLM_INDEXER, fp8=False)),
    "triton-narrow": ("triton", LatentShape(1, 64, 16, 0.1, torch.bfloat16, True, IndexerShape(16, 32, 100, False))),
    "triton-demo": ("triton", latent(8, IndexerShape(16, 128, 64, False))),
    "triton-dense": ("triton", latent(16, None)),
    "triton-dense-bf16": ("triton", latent(43, None, fp8=False)),
    "triton-smollm": ("triton", grouped(9, 3, 64)),
    "triton-llama": ("triton", grouped(32, 8, 128)),
    "triton-head-80": ("triton", grouped(7, 1, 80)),
    "triton-fp8-qwen": ("triton", grouped(16, 1, 128, fp8=True)),
    "triton-fp8-head-80": ("triton", grouped(9, 3, 80, fp8=True)),
    "hopper-16": ("hopper", latent(16)),
    "hopper-glm": ("hopper", latent(8, GLM_INDEXER)),
    "hopper-1": ("hopper", latent(1, topk=100)),
    "hopper-43-bf16": ("hopper", latent(43, fp8=False)),
    "hopper-128": ("hopper", latent(128)),
    "hopper-64-dense": ("hopper", latent(64, None)),
    "hopper-dense": ("hopper", latent(16, None)),
    "hopper-llama": ("hopper", grouped(32, 8, 128)),
    "hopper-fp8-qwen": ("hopper", grouped(16, 1, 128, fp8=True)),
    "hopper-head-256": ("hopper", grouped(6, 2, 256)),
    "auto-128": ("auto", latent(128)),
    "sgl-kernel-16": ("sgl-kernel", latent(16)),
    "sgl-kernel-glm-bf16": ("sgl-kernel", latent(8, GLM_INDEXER, fp8=False)),
    "flashinfer-sparse": ("flashinfer", latent(16, fp8=False)),
    "flashinfer-dense": ("flashinfer", latent(16, None, fp8=False)),
}


def opened(name, shape, limits=LIMITS, **overrides):
    for part in (name, *overrides.values()):
        if reason := backend_support().get(part):
            pytest.skip(f"{part}: {reason}")
    return open_backend(shape, limits, GPU, name, **overrides)


def rig_for(name, shape, limits=LIMITS, **overrides):
    return Rig(opened(name, shape, limits, **overrides), shape, limits)


def check_eager(rig):
    rig.check([(1, length) for length in (1, 64, 65, 2047, 2048, 2049, 8192)], padding=2)
    rig.check([(1, 5000)])
    rig.check([(300, 2200)])
    rig.check([(1, 7000), (1, 3), (17, 17), (30, 100), (131, 4100), (150, 2500), (3, 8192)], padding=1)


def check_graphs(rig):
    """Captured at length 1, then replayed at the edges, for batch sizes in mixed order."""
    graphs = {}
    for size in (8, 1, 3):
        rig.backend.plan(rig.stage([(1, 1)] * size))
        inputs = rig.inputs(size)
        rig.run(*inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = rig.run(*inputs)
        graphs[size] = graph, inputs, outputs
    for size, lengths in [(3, [2047, 2049, 4096]), (8, [8192, 1, 4097, 300, 2048]), (1, [8192]), (3, [64]), (1, [2])]:
        graph, inputs, (_, replayed) = graphs[size]
        batch = rig.stage([(1, length) for length in lengths], size - len(lengths))
        batch = dataclasses.replace(batch, lengths=tuple((batch.positions + 1).tolist()))
        rig.backend.plan(batch)
        graph.replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            rig.backend.plan(batch)
            eager = rig.run(*inputs)[1]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        # The peer's top-k lists its picks in no fixed order, so its sums round differently from run to run.
        assert relative_error(replayed, eager) <= (1e-2 if rig.backend.name == "sgl-kernel" else 0)


@pytest.mark.parametrize("case", CASES)
def test_agrees_with_the_reference_and_replays(case):
    rig = rig_for(*CASES[case])
    check_eager(rig)
    check_graphs(rig)


@pytest.mark.parametrize(
    "shape",
    [
        latent(16, widths=(128, 128)),
        latent(8, GLM_INDEXER, fp8=False, widths=(192, 256)),
        latent(43, widths=(128, 128)),
        latent(16, None, widths=(128, 128)),
    ],
)
def test_the_expanded_form_equals_the_absorbed(shape):
    rig = rig_for("hopper", shape, Limits(4096, 8, 8192))
    rig.check_expanded([(900, 900)], absorbed=0, padding=130)
    rig.check_expanded([(3001, 5000)], absorbed=0)
    rig.check_expanded([(1, 7000), (3, 8192), (1100, 2500), (17, 17), (1025, 1025)], absorbed=4, padding=1)


def test_prefill_and_decode_overrides_share_a_cache():
    rig = rig_for("triton", latent(16), prefill="torch", decode="hopper")
    assert rig.backend.name == "torch for prefill, hopper for decode"
    check_eager(rig)
    check_graphs(rig)


def test_the_path_for_cards_without_fp8_agrees_too(monkeypatch):
    card = dataclasses.replace(Card.of(GPU), capability=(8, 0), shared_bytes=101_376)
    monkeypatch.setattr(Card, "of", lambda _: card)
    rig = rig_for("auto", latent(16))
    assert rig.backend.name == "triton"
    check_eager(rig)


def test_auto_falls_back_and_a_named_backend_refuses(caplog):
    shape = grouped(4, 2, 20)
    assert opened("auto", shape).name == "torch"
    assert "not triton, since it needs a head width" in caplog.text
    with pytest.raises(ConfigError, match="multiple of 16"):
        opened("triton", shape)


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("k", [8, 2048])
def test_top_k_is_exact(name, k):
    kernels = opened(name, latent(16), Limits(8, 2, 163_840)).kernels
    edges = [(10_240, 2), (10_241, 2)]  # where a cluster takes over from one block
    for length, copies in [
        (5000, 1),
        (163_840, 1),
        *edges,
        (40_001, 3),
        (9000, 6),
        (20_000, 13),
        (100_003, 14),
        (8191, 40),
        (30_000, 27),
    ]:
        check_top_k(kernels, hard_scores(length, GPU).repeat(copies, 1), [length] * 10 * copies, k)
    check_top_k(kernels, hard_scores(4200, GPU), [0, 1, k - 1, k, k + 1, k + 64, 4095, 4096, 4097, 4200], k)


@pytest.mark.parametrize("name", OURS)
def test_a_large_ragged_batch(name):
    lengths = torch.randint(1, 8193, (150,), generator=torch.Generator().manual_seed(0)).tolist()
    rig_for(name, latent(16), Limits(256, 150, 8192)).check([(1, length) for length in lengths], padding=10)


@pytest.mark.parametrize(("name", "heads"), EVERY_KERNEL)
def test_log_sum_exp_and_holes(name, heads):
    rig = rig_for(name, latent(heads))
    for tokens in (8, 600):  # with and without splitting the keys
        rig.stage([(1, 4001)])
        chosen = rig.slots(7, 0, 4000)[torch.randint(4000, (tokens, 2048), device=GPU)].int()
        chosen[:, 100:170], chosen[1] = -1, -1
        query, positions = 3 * rig.random(tokens, heads, 576), chosen.new_full((tokens,), 4000)
        batch = Batch(positions, positions, torch.zeros_like(positions), rig.pages)
        out, lse = rig.backend.kernels.attend_with_lse(rig.cache.kv, query, chosen, batch)
        wanted, wanted_lse = attend_chosen(rig.cache.kv, query, chosen, rig.shape)
        assert relative_error(out, wanted) < 1e-2
        torch.testing.assert_close(lse, wanted_lse, atol=1e-2, rtol=0)


@pytest.mark.parametrize(("name", "heads"), EVERY_KERNEL)
@pytest.mark.parametrize("size", [1e-4, 1.0, 1e3])
def test_zero_tiles_and_outliers(name, heads, size):
    check_extreme_tiles(rig_for(name, latent(heads)), size)


@pytest.mark.parametrize("name", OURS)
def test_long_prefill_keeps_its_scores_under_the_cap(name):
    from muster.kernels.attention.pipeline import SCORE_BYTES, GpuLatent

    rig = rig_for(name, latent(16), Limits(8192, 1, 131_072))
    batch, (indexer, _) = rig.stage([(8192, 131_072)]), rig.inputs(8192)
    rig.backend.plan(batch)
    prepared = rig.backend.prepare(rig.cache, indexer)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    chosen = rig.backend.select(rig.cache, *prepared)
    assert torch.cuda.max_memory_allocated() - before <= SCORE_BYTES + chosen.nbytes
    whole = GpuLatent(name, rig.backend.kernels, score_bytes=8 << 30)
    whole.plan(batch)
    assert torch.equal(chosen, whole.select(rig.cache, *prepared))


@pytest.mark.parametrize("name", OURS)
def test_slots_past_2_gib(name):
    rig = rig_for(name, latent(16))
    page, offset = divmod(3_300_000, 64)
    rig.cache = rig.backend.new_cache(page + 1, indexed=True)
    table = torch.full_like(rig.pages, page)
    positions, slots, rows = torch.tensor([[offset, -1, -1], [3_300_000, -1, -1], [0, 0, 0]], device=GPU).int()
    rig.backend.plan(Batch(positions, slots, rows, table))
    indexer, tensors = rig.inputs(3)
    chosen, out = rig.run(indexer, tensors)
    assert rig.cache.kv.flatten(0, 1).any(1).nonzero().flatten().tolist() == [3_300_000]
    assert rig.cache.index.any(1).nonzero().flatten().tolist() == [page]
    assert (
        relative_error(formats.read_latents(rig.cache.kv, slots[:1], rig.shape), torch.cat(tensors[1:], 1)[:1]) < 0.04
    )
    assert relative_error(out, attend_chosen(rig.cache.kv, tensors[0], chosen, rig.shape)[0]) < 1e-2
