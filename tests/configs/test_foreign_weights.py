"""Quantisations that config.json does not state, or that only another engine loads."""

import json

import pytest

from muster.configs.options import load_settings
from muster.errors import ModelError
from muster.launcher.planning import plan_from

V32 = {"model_type": "deepseek_v32"}
PROJECTIONS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "indexer*")
EXCLUDED = ["lm_head", *(f"model.layers.{layer}.self_attn.{name}" for layer in range(61) for name in PROJECTIONS)]
NVFP4 = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
ONE_LAYERS_EXPERTS = 257 * 3 * 7168 * 2048


def planned(folder, files, **options):
    for name, content in ({"config.json": V32} | files).items():
        (folder / name).write_text(json.dumps(content), "utf-8-sig")
    return plan_from(load_settings({"model": str(folder), "gpu": "b200", "tp": 8, "pp": 1} | options))


def beside(**keys):
    return {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": NVFP4 | keys}}


def weight_bytes(plan):
    return sum(rank.weight_bytes for rank in plan.ranks)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (beside(), "hf_quant_config.json: ModelOpt's quantisation 'NVFP4'"),
        (beside(quant_algo="FP8"), "ModelOpt's quantisation 'FP8'"),
        (beside(quant_algo="W4A8_AWQ"), "'W4A8_AWQ'"),
        ({"config.json": V32 | {"quantization_config": NVFP4}}, "config.json: ModelOpt's quantisation 'NVFP4'"),
        ({"config.json": V32 | {"compression_config": {"quant_method": "other"}}}, "'other'"),
        ({"quantize_config.json": {"bits": 4}}, "quantize_config.json: the quantisation 'gptq'"),
    ],
)
def test_our_engine_refuses_it_by_name_wherever_it_is_stated(tmp_path, files, named):
    with pytest.raises(ModelError, match=named):
        planned(tmp_path, files, pp=2)


def test_a_checkpoint_whose_cache_alone_is_quantised_is_not(tmp_path):
    assert planned(tmp_path, beside(quant_algo=None), pp=2).precision.foreign_weights is None


@pytest.mark.parametrize(
    "files",
    [beside(exclude_modules=EXCLUDED), {"config.json": V32 | {"quantization_config": NVFP4 | {"ignore": EXCLUDED}}}],
)
def test_another_engine_gets_a_plan_for_its_true_size(tmp_path, files):
    plan = planned(tmp_path, files, engine="sglang")
    assert plan.precision.foreign_weights == "NVFP4" and not plan.warnings
    assert 1 < weight_bytes(plan) / (58 * ONE_LAYERS_EXPERTS * 4.5 / 8) < 1.15  # experts are nearly all of it


@pytest.mark.parametrize("pattern", ["model.layers.7.mlp", "model.layers.7.mlp*", "*.7.mlp.*experts*"])
def test_what_the_quantiser_left_out_counts_in_full(tmp_path, pattern):
    whole, spared = (planned(tmp_path, beside(exclude_modules=each), engine="vllm") for each in ([], [pattern]))
    assert weight_bytes(spared) - weight_bytes(whole) == ONE_LAYERS_EXPERTS * (16 - 4.5) / 8


def test_a_size_that_is_not_known_is_not_guessed(tmp_path):
    plan = planned(tmp_path, beside(quant_algo="MIXED_PRECISION"), engine="sglang")
    assert plan.precision is None and "its fit is not checked" in plan.warnings[0]
