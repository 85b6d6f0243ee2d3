import copy
import json

import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from muster.configs.hf_config import parse_geometry, read_geometry
from muster.configs.presets import PRESETS
from muster.errors import ModelError

FAMILIES = ("deepseek_v32", "glm_moe_dsa", "deepseek_v3", "llama", "qwen2", "qwen3")
FAMILIES += ("qwen3_moe", "glm4_moe", "granitemoe")


def parse(model_type, **keys):
    return parse_geometry({"model_type": model_type, **keys}, "config.json")


def oracle(model_type, **keys):
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(keys))


@pytest.mark.parametrize("family", FAMILIES)
def test_missing_keys_take_transformers_defaults(family):
    keys = {"head_dim": 128} if family == "glm4_moe" else {}  # its defaults would turn an odd number of channels
    assert parse(family, **keys) == parse_geometry(oracle(family, **keys).to_dict(), "saved")


def compressed(**weights):
    scheme = {"num_bits": 8, "type": "float"} | weights
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": scheme}}}}


@pytest.mark.parametrize(
    ("weights", "block"), [({"strategy": "channel"}, None), ({"strategy": "block", "block_structure": [128, 128]}, 128)]
)
def test_the_fp8_of_compressed_tensors(weights, block):
    geometry = parse("llama", **compressed(**weights))
    assert geometry.compressed_tensors and geometry.fp8_block == block


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1, "mscale_all_dim": 1},
        {"type": "yarn", "factor": 8.0, "mscale": 0.7, "mscale_all_dim": 1.0, "beta_fast": 16.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
        {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5, "truncate": False},
        {"type": "linear", "factor": 2.0},
    ],
)
def test_both_spellings_of_rope_agree_with_transformers(scaling):
    keys = {"rope_scaling": scaling, "rope_theta": 5e4}
    ours, theirs = parse("deepseek_v3", **keys), oracle("deepseek_v3", **keys)
    assert ours == parse("deepseek_v3", rope_parameters=theirs.rope_parameters)
    assert (ours.rope.theta, ours.rope.factor) == (5e4, scaling["factor"])
    assert ours.rope.amplitude == pytest.approx(ROPE_INIT_FUNCTIONS[ours.rope.kind](theirs, "cpu")[1])


def test_the_presets_softmax_scales():
    assert PRESETS["deepseek-v3.2"].attention.scale == pytest.approx(0.1352338)
    assert PRESETS["glm-5"].attention.scale == 0.0625


@pytest.mark.parametrize(
    "keys",
    [
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},
        {"index_topk_freq": 3},
        {"index_topk_freq": 4, "index_topk_pattern": "FSSFFSFS"},
        {"index_topk_pattern": "FSSFFSFS", "indexer_types": ["full", "full"] + ["shared"] * 6},
    ],
)
def test_shared_selections_agree_with_transformers(keys):
    theirs = oracle("glm_moe_dsa", num_hidden_layers=8, **keys).indexer_types
    assert parse("glm_moe_dsa", num_hidden_layers=8, **keys).indexer.full_layers == tuple(t == "full" for t in theirs)


@pytest.mark.parametrize("layer_type", ["indexed_attention", "deepseek_sparse_attention"])
def test_either_name_of_a_sparse_layer(layer_type):
    assert parse("deepseek_v32", layer_types=[layer_type] * 61) == parse("deepseek_v32")


def test_a_nested_text_config():
    text = {"num_hidden_layers": 27, "q_lora_rank": None, "n_shared_experts": 2, "moe_intermediate_size": 1408}
    geometry = parse("kimi_vl", text_config=text, vision_config={"num_hidden_layers": 3}, eos_token_id=[7, 8])
    assert (geometry.model_type, geometry.weight_prefix, geometry.layers) == ("deepseek_v3", "language_model.", 27)
    assert (geometry.attention.q_lora_rank, geometry.experts.shared_width, geometry.eos_ids) == (None, 2816, (7, 8))


def test_other_spellings_of_the_same_model():
    keys = compressed(strategy="channel")
    dense = {"quantization_config": keys["quantization_config"] | {"sparsity_config": {"format": "dense"}}}
    assert parse("llama", **dense) == parse("llama", **compressed(strategy="channel", actorder="weight"))
    assert parse("llava", text_config={"model_type": "llama", "quantization_config": None}, **keys).compressed_tensors
    only_full = parse("kimi_linear", num_hidden_layers=3, linear_attn_config={"full_attn_layers": [2]})
    assert only_full.delta.layers == (True, False, True)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"linear_lower_bound": None, "num_hidden_layers": 2, "mlp_layer_types": ["sparse"] * 2},
        {"linear_attn_config": {"num_heads": 8, "gate_lower_bound": -2.0}},
        {"linear_attn_config": {"gate_lower_bound": None}},
        {"linear_attn_config": {"gate_lower_bound": None, "safe_gate": False}},
        {"layer_types": ["deepseek_sparse_attention", "linear_attention", "linear_attention"] * 15},
    ],
)
def test_glm5_next_is_read_as_transformers_reads_it_flat_or_nested(keys):
    keys = keys | {"index_kpool": 4}
    ours, theirs = parse("glm5_next", **keys), oracle("glm5_next", text_config=keys)
    assert ours == parse("glm5_next_text", **keys) == parse_geometry(theirs.to_dict(), "saved")
    assert ours.delta.decay_floor == theirs.text_config.linear_lower_bound and ours.vision is None


def test_a_sliding_window_that_no_layer_uses_is_fine():
    assert parse("qwen2", sliding_window=128, max_window_layers=2) == parse("qwen2")
    assert parse("qwen2", use_sliding_window=True, max_window_layers=32) == parse("qwen2")


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("gpt2", {}, "'gpt2' is not supported; muster runs " + ", ".join(FAMILIES) + ".*--engine sglang"),
        ("qwen3_moe", {"use_sliding_window": True}, "sliding-window"),
        ("qwen3_moe", {"num_experts": 4}, "cannot be picked from 4 experts"),
        ("glm4_moe", {"head_dim": 42}, "turn 21 of a head's 42"),
        ("llama", compressed(num_bits=4, type="int", strategy="group"), "int4 by group"),
        ("llama", compressed(strategy="tensor"), "float8 by tensor"),
        ("llama", compressed(num_bits=4, type="int", strategy="group", group_size=32, actorder="GROUP"), "actorder"),
        ("llama", compressed(num_bits=4, type="int", strategy="group", group_size=32, symmetric=False), "asymmetric"),
        ("llama", compressed(strategy="block", block_structure=[64, 64]), "float8 by block of 64 x 64"),
        ("kimi_k25", {"text_config": {}, "vision_config": {"mm_projector_type": "mlp"}}, "mm_projector_type='mlp'"),
        ("kimi_linear", {"linear_attn_config": {"gate_lower_bound": -5.0}}, "gate_lower_bound"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("glm5_next", {}, "index_kpool=16 is not supported; muster has only 4"),
        ("glm5_next", {"index_kpool": 4, "index_topk": 2047}, "index_topk=2047 is not a multiple"),
        ("glm5_next", {"index_kpool": 4, "indexer_types": ["full", "shared"]}, "indexer_types holds 'shared'"),
        ("glm5_next", {"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail"),
        (None, {}, "no model_type"),
        ("llava", {"text_config": {"model_type": "gemma"}}, "'gemma' is not supported"),
        ("qwen2", {"use_sliding_window": True}, "sliding-window"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 32}, "sliding_attention"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope type 'dynamic'"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "needs a factor"),
        ("llama", {"rope_theta": 1, "rope_scaling": {"type": "yarn"}}, "rope_theta above 1"),
        ("llama", {"rope_scaling": {"type": "yarn", "beta_slow": -1}}, "positive beta_fast"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "weight_block_size=None"),
        ("llama", {"num_key_value_heads": 5}, "no multiple of num_key_value_heads"),
        ("llama", {"hidden_size": "large"}, "hidden_size"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
        ("deepseek_v3", {"n_group": 7}, "n_group=7"),
        ("glm_moe_dsa", {"index_topk_pattern": "FS"}, "2 entries for 78 layers"),
        ("glm_moe_dsa", {"index_topk_pattern": "S" * 78}, "layer 0 shares"),
    ],
)
def test_what_cannot_be_served_faithfully_is_refused_by_name(family, keys, message):
    with pytest.raises(ModelError, match=rf"config\.json: .*{message}"):
        parse(family, **keys)


@pytest.mark.parametrize(("stated", "expected"), [({"eos_token_id": 5}, (5, 9)), ({}, (9, 5))])
def test_end_tokens_come_from_both_files(tmp_path, stated, expected):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | stated), encoding="utf-8-sig")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [9, 5]}')
    assert read_geometry(tmp_path).eos_ids == expected


@pytest.mark.parametrize(
    ("text", "message"), [(None, "has no config.json"), ('{"a":', "not valid JSON"), ("[]", "object")]
)
def test_a_damaged_config(tmp_path, text, message):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(ModelError, match=message):
        read_geometry(tmp_path)
