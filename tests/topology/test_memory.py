"""The planner's sizes, against published figures and against what the workers' own model code allocates."""

import msgspec
import pytest
import torch

from muster.configs.engine import PAGE_TOKENS, EngineSettings
from muster.configs.hf_config import parse_geometry
from muster.configs.presets import PRESETS
from muster.errors import ModelError, PlanError
from muster.kernels.attention.interface import Limits
from muster.kernels.layers.registry import layer_kernels
from muster.protocol.vitals import Vitals
from muster.workers.distributed.collectives import Communicator
from muster.workers.models.stream_stage import stage_type
from muster.workers.weights.loader import Loader
from muster.workers.weights.sources import Seeded
from tests.support import deepseek_v4, glm5_next
from tests.support.checkpoints import CHANNELS, INT4, TOWER
from tests.support.planning import nodes, plan

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
SMALL = {"vocab_size": 300, "hidden_size": 128, "intermediate_size": 400, "num_hidden_layers": 3}
GROUPED = SMALL | {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32}
LATENT = SMALL | {
    "num_attention_heads": 6,
    "q_lora_rank": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 256,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 4,
}
CONFIGS = {
    "llama": GROUPED | {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "qwen2_tied": GROUPED | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3_fp8": GROUPED | FP8 | {"model_type": "qwen3", "head_dim": 128},
    "qwen3_moe_fp8": GROUPED | FP8 | {"model_type": "qwen3_moe", "head_dim": 128, "num_experts": 9},
    "glm4_moe": GROUPED | {"model_type": "glm4_moe", "n_routed_experts": 9, "moe_intermediate_size": 96},
    "granitemoe": GROUPED | {"model_type": "granitemoe"},
    "glm4_moe_by_channel": GROUPED | {"model_type": "glm4_moe", "n_routed_experts": 9, "quantization_config": CHANNELS},
    "kimi_vl": {"model_type": "kimi_vl", "text_config": LATENT | {"q_lora_rank": None, "n_shared_experts": 2}},
    "kimi_k25": {"model_type": "kimi_k25", "text_config": LATENT, "vision_config": TOWER, "quantization_config": INT4},
    "kimi_linear": LATENT | {"model_type": "kimi_linear", "linear_attn_config": {"kda_layers": [1, 3], "num_heads": 5}},
    "deepseek_v32_fp8": LATENT | FP8 | {"model_type": "deepseek_v32"},
    "glm_shared": LATENT | {"model_type": "glm_moe_dsa", "index_topk_pattern": "FSF"},
}


def load(result, rank, geometry, device):
    loader = Loader(Seeded(geometry, "cpu"), result.precision, geometry, torch.device(device))
    stage = stage_type(geometry)(
        geometry,
        range(*rank.layers),
        loader,
        layer_kernels(torch.device("cpu")),
        Communicator(result.mesh, rank.rank, Vitals()),
        limits=Limits(max_tokens=8, max_requests=-(-128 // result.attn_dp_size), max_context=64),
        engine=EngineSettings(speculative_algorithm="nextn" if result.ranks[-1].nextn else None),
        fp8_cache=result.precision.fp8_cache,
    )
    assert rank.weight_bytes == pytest.approx(loader.total_bytes, rel=0.02)
    assert rank.kv_bytes_per_token == -(-stage.page_bytes // PAGE_TOKENS)
    assert (rank.state_bytes or 0) == stage.state_bytes


@pytest.mark.parametrize("name", CONFIGS)
def test_each_rank_loads_what_was_planned(name):
    geometry = parse_geometry(CONFIGS[name], name)
    for options in ({"dtype": "float32", "kv_cache_dtype": "fp8"}, {}, {"tp": 2, "pp": 2}, {"tp": 3, "pp": 3}):
        result = plan(nodes(1, 9), geometry, **options)
        for rank in result.ranks:
            load(result, rank, geometry, "cpu")


@pytest.mark.parametrize(
    ("name", "tp", "pp"),
    [
        ("deepseek-v3.2", 32, 61),
        ("glm-5", 8, 78),
        ("qwen3-235b-fp8", 8, 94),
        ("kimi-k2.5", 8, 61),
        ("kimi-linear", 8, 27),
    ],
)
def test_real_sizes_load_as_planned(name, tp, pp):
    result = plan(nodes(tp * pp // 8, 8), name, tp=tp, pp=pp)
    for rank in (result.ranks[0], result.ranks[-1]):
        load(result, rank, PRESETS[name], "meta")


@pytest.mark.parametrize(("tp", "groups", "ep"), [(8, 8, 8), (6, 2, 3)])
def test_attention_groups_and_whole_experts_load_as_planned(tp, groups, ep):
    result = plan(nodes(61, 8), "deepseek-v3.2", tp=tp, pp=61, attn_dp_size=groups, ep=ep)
    for rank in (result.ranks[0], result.ranks[-1]):
        load(result, rank, PRESETS["deepseek-v3.2"], "meta")


@pytest.mark.parametrize(("name", "tp", "pp"), [("demo", 1, 1), ("demo", 2, 2), ("deepseek-v3.2", 32, 61)])
def test_the_last_stage_holds_the_nextn_layer_as_planned(name, tp, pp):
    hardware = nodes(-(-tp * pp // 8), 8)
    plain, result = (plan(hardware, name, tp=tp, pp=pp, speculative_algorithm=which) for which in (None, "nextn"))
    assert [bool(rank.nextn) for rank in result.ranks] == [rank.pp_rank == pp - 1 for rank in result.ranks]
    assert sum(rank.weight_bytes for rank in result.ranks) > 1.01 * sum(rank.weight_bytes for rank in plain.ranks)
    load(result, result.ranks[-1], PRESETS[name], "meta")


@pytest.mark.parametrize(
    ("name", "billions", "kv_bytes"),
    [
        ("deepseek-v3.2", 672, 48_068),
        ("glm-5", 744, 61_464),
        ("kimi-k2", 1026, 70_272),
        ("kimi-linear", 49, 8_064),
        ("qwen3-235b", 235, 192_512),
        ("glm-4.7", 353, 376_832),
    ],
)
def test_the_presets_have_their_published_sizes(name, billions, kv_bytes):
    (rank,) = plan(nodes(1, 1), msgspec.structs.replace(PRESETS[name], fp8_block=None)).ranks
    assert rank.weight_bytes / 2e9 == pytest.approx(billions, abs=1)
    assert rank.kv_bytes_per_token == kv_bytes


def test_kimi_k25_takes_the_published_size_of_its_files():
    (rank,) = plan(nodes(1, 1), "kimi-k2.5").ranks
    assert rank.weight_bytes / 2**30 == pytest.approx(554.27, abs=0.01)


@pytest.mark.parametrize(
    "options",
    [{}, {"kv_cache_dtype": "fp8"}, {"tp": 2, "pp": 2, "dtype": "bfloat16", "speculative_algorithm": "nextn"}],
)
@pytest.mark.parametrize("drafts", [{}, deepseek_v4.DSPARK])
def test_deepseek_v4_loads_as_planned(options, drafts):
    geometry = parse_geometry(deepseek_v4.CONFIG | FP8 | drafts, "tiny")
    result = plan(nodes(1, 0), geometry, **options)
    for rank in result.ranks:
        load(result, rank, geometry, "meta")


@pytest.mark.parametrize(("name", "billions", "kv_bytes"), [("flash", 284, 3850), ("pro", 1573, 5511)])
def test_deepseek_v4_has_its_published_sizes(name, billions, kv_bytes):
    """An entry of 128 tokens has room in both of their pages, and all are padded to 16 bytes, which adds under 4%."""
    geometry, options = PRESETS[f"deepseek-v4-{name}"], {"engine": "sglang", "kv_cache_dtype": "fp8"}
    (rank,) = plan(nodes(1, 1), msgspec.structs.replace(geometry, fp8_block=None, fp4_experts=False), **options).ranks
    assert rank.weight_bytes / 2e9 == pytest.approx(billions, abs=1)
    assert kv_bytes <= rank.kv_bytes_per_token < 1.04 * kv_bytes


def test_deepseek_v4_flash_takes_the_published_size_of_its_files():
    (rank,) = plan(nodes(1, 1), "deepseek-v4-flash", engine="sglang", speculative_algorithm="nextn").ranks
    assert rank.weight_bytes == pytest.approx(159.6e9, rel=0.02)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({}, {"tp": 4}, "only 2 groups of attention heads"),
        ({}, {"attention_backend": "triton"}, "triton attention backend cannot run"),
        ({"dspark_block_size": 5}, {}, "dspark_target_layer_ids must name"),
        ({"model_type": "deepseek_v41"}, {}, "'deepseek_v41' is not supported"),
        ({"text_config": {"model_type": "deepseek_v41_text"}}, {}, "'deepseek_v41_text' is not supported"),
        ({"kv_source_layer_ids": [2]}, {}, "kv_source_layer_ids"),
        (FP8 | {"moe_intermediate_size": 47}, {}, "in multiples of 32"),
        ({"compress_ratios": [0, 2, 2, 1]}, {}, "compress_ratios holds 1"),
    ],
)
def test_what_deepseek_v4_cannot_do_is_refused_by_name(keys, options, message):
    with pytest.raises((ModelError, PlanError), match=message):
        plan(nodes(1, 0), parse_geometry(deepseek_v4.CONFIG | keys, "tiny"), **options)


@pytest.mark.parametrize("options", [{}, {"tp": 2, "pp": 2, "kv_cache_dtype": "fp8", "speculative_algorithm": "nextn"}])
def test_glm5_next_loads_as_planned(options):
    geometry = parse_geometry(glm5_next.config(), "tiny")
    result = plan(nodes(1, 0), geometry, **options)
    for rank in result.ranks:
        load(result, rank, geometry, "meta")


def test_glm_53_flash_takes_the_published_size_of_its_files():
    """They also have a tower, of about 1.1 GB."""
    (rank,) = plan(nodes(1, 1), "glm-5.3-flash", engine="sglang", speculative_algorithm="nextn").ranks
    assert rank.weight_bytes == pytest.approx(328_326_771_576 - 1.1e9, abs=0.1e9)
