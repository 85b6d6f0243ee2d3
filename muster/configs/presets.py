"""Models that are known by name. A preset is a geometry alone: it has no weights and no tokenizer."""

from typing import Any

from muster.configs.geometry import Geometry
from muster.configs.hf_config import parse_geometry

_DEEPSEEK_V32: dict[str, Any] = {
    "model_type": "deepseek_v32",
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_GLM_5_ENDS = {"eos_token_id": [154820, 154827, 154829]}
_GLM_5: dict[str, Any] = {"model_type": "glm_moe_dsa", "rope_theta": 1e6, **_GLM_5_ENDS}
_QWEN3_235B: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "moe_intermediate_size": 1536,
    "norm_topk_prob": True,
    "eos_token_id": 151645,
}
_KIMI_K2: dict[str, Any] = {
    "model_type": "kimi_k2",
    "rope_scaling": _DEEPSEEK_V32["rope_scaling"] | {"factor": 32, "beta_fast": 1.0},
}
_DEEPSEEK_V4: dict[str, Any] = {
    "model_type": "deepseek_v4",
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    "expert_dtype": "fp4",
}
_DEEPSEEK_V4_PRO: dict[str, Any] = {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "o_groups": 16,
    "q_lora_rank": 1536,
    "n_routed_experts": 384,
    "moe_intermediate_size": 3072,
    "routed_scaling_factor": 2.5,
    "index_topk": 1024,
    "compress_ratios": [128, 128, *[4, 128] * 29, 4],
}
_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}

# Only the keys in which a model departs from its family's defaults.
_CONFIGS: dict[str, dict[str, Any]] = {
    "deepseek-v3.2": _DEEPSEEK_V32 | _FP8,
    "deepseek-v4-flash": _DEEPSEEK_V4 | _FP8 | {"compress_ratios": [0, 0, *[4, 128] * 20, 4]},
    "deepseek-v4-pro": _DEEPSEEK_V4 | _FP8 | _DEEPSEEK_V4_PRO,
    "glm-5": _GLM_5,
    "glm-5-fp8": _GLM_5 | _FP8,
    "glm-5.3-flash": {"model_type": "glm5_next", "index_kpool": 4, **_GLM_5_ENDS, **_FP8},
    "glm-4.7": {
        "model_type": "glm4_moe",
        "hidden_size": 5120,
        "intermediate_size": 12288,
        "num_hidden_layers": 92,
        "head_dim": 128,
        "max_position_embeddings": 202752,
        "rope_theta": 1e6,
        "attention_bias": True,
        "use_qk_norm": True,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 160,
        "routed_scaling_factor": 2.5,
        "eos_token_id": [151329, 151336, 151338],
    },
    "kimi-k2": _KIMI_K2 | _FP8,
    "kimi-k2.5": {
        "model_type": "kimi_k25",
        "text_config": {
            "max_position_embeddings": 262144,
            "rms_norm_eps": 1e-5,
            "rope_scaling": _DEEPSEEK_V32["rope_scaling"] | {"factor": 64},
        },
        "vision_config": {},
        "quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"": {"weights": _INT4}}},
    },
    "kimi-linear": {
        "model_type": "kimi_linear",
        "linear_attn_config": {"kda_layers": [layer for layer in range(1, 27) if layer % 4]},
    },
    "qwen3-235b": _QWEN3_235B,
    "qwen3-235b-fp8": _QWEN3_235B | _FP8,
    # Small enough for CPU ranks, but with the real cache widths, so that the GPU kernels take it.
    "demo": _DEEPSEEK_V32
    | {
        "vocab_size": 1024,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 4,
        "max_position_embeddings": 4096,
        "eos_token_id": None,
        "num_attention_heads": 8,
        "q_lora_rank": 128,
        "qk_nope_head_dim": 64,
        "v_head_dim": 64,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 128,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "index_n_heads": 16,
        "index_topk": 64,
    },
}

PRESETS: dict[str, Geometry] = {name: parse_geometry(config, name) for name, config in _CONFIGS.items()}
