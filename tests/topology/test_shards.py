import pytest

from muster.configs.geometry import LatentAttention
from muster.configs.hf_config import parse_geometry
from muster.configs.presets import PRESETS
from muster.errors import PlanError
from muster.topology.mesh import Mesh
from muster.topology.shards import shard

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def llama(heads, kv_heads, head_dim=64, **more):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return parse_geometry({"model_type": "llama", **sizes, **more}, "test")


def shards(geometry, tp, **runs):
    return [shard(geometry, Mesh(tp=tp, **runs), tp_rank) for tp_rank in range(tp)]


def joined(parts, field):
    return [index for part in parts for index in getattr(part, field)]


def test_fp8_deepseek_at_tp_32_is_cut_in_whole_blocks():
    parts = shards(PRESETS["deepseek-v3.2"], 32)
    assert [len(part.mlp) for part in parts] == [640] * 16 + [512] * 16
    assert joined(parts, "experts") == list(range(256))
    assert {part.expert_width for part in parts} == {range(2048)}
    assert [len(part.shared_width) for part in parts] == [128] * 16 + [0] * 16


@pytest.mark.parametrize(
    "name", [name for name, each in PRESETS.items() if isinstance(each.attention, LatentAttention)]
)
def test_latent_shards_hold_everything_once(name):
    geometry = PRESETS[name]
    attention, moe, block = geometry.attention, geometry.experts, geometry.fp8_block or 1
    for tp in (1, 2, 3, 5, 7, 8, 12, 17, attention.heads // 2)[: 6 if name == "demo" else None]:
        parts = shards(geometry, tp)
        assert joined(parts, "heads") == list(range(attention.heads))
        assert joined(parts, "mlp") == list(range(geometry.mlp_width))
        assert joined(parts, "vocab") == list(range(geometry.vocab))
        assert joined(parts, "shared_width") == list(range(moe.shared_width))
        for expert in (0, moe.routed - 1):
            assert joined([part for part in parts if expert in part.experts], "expert_width") == list(range(moe.width))
        for part in parts:
            assert part.heads and part.mlp and part.vocab and part.experts and part.expert_width
            head_edges = [
                part.heads.start * width for width in (attention.nope_dim + attention.rope_dim, attention.v_dim)
            ]
            assert not any(edge % block for edge in (*head_edges, part.mlp.start, part.expert_width.start))


@pytest.mark.parametrize(("tp", "groups", "ep"), [(8, 8, 8), (8, 2, 4), (6, 2, 3), (128, 16, 2)])
def test_each_group_holds_all_heads_and_the_stage_holds_each_expert_once(tp, groups, ep):
    geometry = PRESETS["deepseek-v3.2"]
    parts, size = shards(geometry, tp, attn_dp_size=groups, ep=ep), tp // groups
    for first in range(0, tp, size):
        assert joined(parts[first : first + size], "heads") == list(range(128))
        assert joined(parts[first : first + size], "vocab") == list(range(geometry.vocab))
    assert joined(parts, "mlp") == list(range(geometry.mlp_width))
    for expert in (0, 100, 255):
        holders = [part for part in parts if expert in part.experts]
        assert joined(holders, "expert_width") == list(range(2048)) and len(holders) == (tp // ep if tp < 128 else 1)


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (32, 8), (14, 2), (5, 5), (6, 1)])
def test_every_query_head_sits_with_its_kv_head(heads, kv_heads):
    for tp in range(1, heads + 1):
        parts = shards(llama(heads, kv_heads), tp)
        assert joined(parts, "heads") == list(range(heads))
        assert len(parts[0].heads) == max(len(part.heads) for part in parts)
        for part in parts:
            group, left_over = divmod(len(part.heads), len(part.kv_heads))
            assert group and not left_over
            assert [part.kv_heads[place // group] for place in range(len(part.heads))] == [
                head // (heads // kv_heads) for head in part.heads
            ]


@pytest.mark.parametrize(
    ("geometry", "tp", "message"),
    [
        (llama(9, 3), 10, "only 9 attention heads"),
        (llama(16, 4, **FP8), 3, "only 2 runs of 2 KV heads that end on an FP8 block's edge"),
        (llama(8, 8, 128, intermediate_size=256, **FP8), 3, "only 2 FP8 blocks in its MLP"),
        (parse_geometry({"model_type": "deepseek_v3", "n_routed_experts": 16} | FP8, "test"), 17, "only 16 experts"),
    ],
)
def test_a_tp_that_cannot_work_is_refused_for_every_rank(geometry, tp, message):
    for tp_rank in (0, tp - 1):
        with pytest.raises(PlanError, match=message):
            shard(geometry, Mesh(tp=tp), tp_rank)
