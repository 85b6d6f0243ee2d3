"""The reference backend against the definitions, written out for one request at a time, and against transformers."""

import dataclasses

import pytest
import torch
from transformers import AutoConfig, AutoModel

from muster.kernels.attention import reference
from muster.kernels.attention.interface import IndexerInput, IndexerShape, LatentShape, Limits
from muster.kernels.attention.registry import open_backend
from tests.kernels.attention.rig import Rig, attend, check_extreme_tiles, grouped, hard_scores, latent, select

CPU = torch.device("cpu")
LIMITS = Limits(max_tokens=256, max_requests=6, max_context=200)
K = 8


def exact(interleaved=False, topk=K):
    indexer = IndexerShape(16, 24, topk, interleaved) if topk else None
    return LatentShape(3, 20, 8, 0.3, torch.float32, False, indexer)


def rig_for(shape):
    return Rig(open_backend(shape, LIMITS, CPU), shape, LIMITS)


def step(rig, requests, padding=0):
    batch = rig.stage(requests, padding)
    rig.backend.plan(batch)
    indexer, tensors = rig.inputs(len(batch.positions))
    return batch, tensors[0], *rig.run(indexer, tensors)


@pytest.mark.parametrize("work", [reference.WORK_ELEMENTS, 2000])
@pytest.mark.parametrize(
    "shape", [grouped(9, 3, 10, torch.float32), exact(topk=None), exact()], ids=["gqa", "mla", "dsa"]
)
def test_a_mixed_step_equals_the_definition(shape, work, monkeypatch):
    monkeypatch.setattr(reference, "WORK_ELEMENTS", work)
    rig = rig_for(shape)
    batch, query, chosen, out = step(rig, [(1, 200), (70, 70), (1, 1), (9, 130), (1, 64)], padding=2)
    for token, (position, row) in enumerate(zip(batch.positions[:-2].tolist(), batch.rows[:-2].tolist(), strict=True)):
        slots = rig.slots(row, 0, position + 1) if chosen is None else chosen[token][chosen[token] >= 0]
        cached = rig.cache.kv.flatten(0, 1)[slots]
        for head in range(shape.heads):
            keys, values = cached[:, :, head // 3].unbind(1) if cached.dim() == 4 else (cached, cached[:, :20])
            wanted = (keys @ query[token, head] * shape.scale).softmax(0) @ values
            assert (out[token, head] - wanted).abs().max() < 1e-5
    assert not out[-2:].any()


@pytest.mark.parametrize(("family", "interleaved"), [("deepseek_v32", False), ("glm_moe_dsa", True)])
def test_the_selection_is_transformers_and_depends_on_the_rope_layout(family, interleaved):
    config = AutoConfig.for_model(
        family, vocab_size=8, hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1,
        num_key_value_heads=1, q_lora_rank=16, qk_rope_head_dim=8, index_n_heads=16, index_head_dim=24, index_topk=K,
    )  # fmt: skip
    torch.manual_seed(0)
    model = AutoModel.from_config(config).requires_grad_(False)
    oracle, seen = model.layers[0].self_attn.indexer, {}
    oracle.k_norm.bias.normal_()
    for part in (oracle, oracle.wq_b, oracle.wk, oracle.weights_proj, model.rotary_emb):
        part.register_forward_hook(lambda module, _, output: seen.update({module: output}))
    model(inputs_embeds=torch.randn(1, 64, 32))
    wanted = seen[oracle][0, K:].sort().values
    given = IndexerInput(
        seen[oracle.wq_b].view(64, 16, 24), seen[oracle.wk][0], seen[oracle.weights_proj][0],
        oracle.k_norm.weight, oracle.k_norm.bias, torch.cat([half[0, :, :4] for half in seen[model.rotary_emb]], 1),
    )  # fmt: skip

    def picked(layout):
        rig = rig_for(exact(layout))
        rig.backend.plan(rig.stage([(64, 64)]))
        return select(rig.backend, rig.cache, given)[K:] % 64

    assert torch.equal(picked(interleaved), wanted.int())
    assert not torch.equal(picked(not interleaved), wanted.int())


def test_lengths_around_top_k():
    requests = [(1, 1), (1, K - 1), (1, K), (1, K + 1)]
    rig = rig_for(exact())
    batch = rig.stage(requests, padding=1)
    rig.backend.plan(batch)
    indexer, tensors = rig.inputs(5)
    chosen, sparse = rig.run(indexer, tensors)
    dense = attend(rig.backend, rig.cache, *tensors, None)
    assert torch.equal(chosen == -1, torch.arange(K) >= torch.tensor([1, K - 1, K, K, 0])[:, None])
    torch.testing.assert_close(sparse[:3], dense[:3])
    assert not torch.allclose(sparse[3], dense[3])
    assert not sparse[4].any()


def test_top_k_is_a_stable_sort():
    scores = hard_scores(5000, CPU)
    assert len(scores[2].unique()) == 5000 and len(scores[2].half().unique()) == 1
    marked = reference.top_mask(scores, torch.ones_like(scores, dtype=torch.bool), 2048)
    wanted = scores.sort(descending=True, stable=True).indices[:, :2048].sort().values
    assert torch.equal(marked.nonzero()[:, 1].view(-1, 2048), wanted)


def test_chunked_and_whole_selections_agree(monkeypatch):
    whole = step(rig_for(latent(2, topk=K)), [(40, 200)])[2]
    monkeypatch.setattr(reference, "WORK_ELEMENTS", 64 * 200 * 3)
    assert torch.equal(step(rig_for(latent(2, topk=K)), [(40, 200)])[2], whole)


def test_an_fp8_indexer_keeps_most_of_the_exact_picks():
    shape = dataclasses.replace(latent(1, topk=64), dtype=torch.float32, fp8_cache=False)
    exactly, roughly = (
        step(rig_for(dataclasses.replace(shape, fp8_cache=fp8)), [(200, 200)])[2] for fp8 in (False, True)
    )
    kept = torch.stack([torch.isin(*pair) for pair in zip(exactly[100:], roughly[100:], strict=True)]).float().mean()
    assert 0.95 < kept < 1


@pytest.mark.parametrize("size", [1e-4, 1.0, 1e3])
def test_zero_tiles_and_outliers(size):
    check_extreme_tiles(rig_for(latent(2)), size)
