"""The keys of a config.json that muster reads, with the defaults that transformers gives them in each family."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

MAX_LAYERS = 256

Size = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
SizeOrZero = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


class RopeKeys(msgspec.Struct):
    rope_type: str | None = None
    type: str = "default"
    rope_theta: Positive | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    attention_factor: float | None = None
    truncate: bool = True
    partial_rotary_factor: float = 1.0


class Keys(msgspec.Struct, kw_only=True):
    """The keys that every family shares, with Llama's defaults."""

    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)] = 32
    num_attention_heads: Size = 32
    max_position_embeddings: Size = 2048
    original_max_position_embeddings: Size | None = None
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    eos_token_id: SizeOrZero | list[SizeOrZero] | None = 2
    rope_theta: Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    layer_types: list[str] | None = None


class GroupedKeys(Keys, kw_only=True):
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28


class LatentKeys(Keys, kw_only=True):
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True
    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    n_shared_experts: SizeOrZero | None = 1
    num_experts_per_tok: Size = 8
    n_group: Size = 8
    topk_group: Size = 4
    routed_scaling_factor: float = 2.5
    norm_topk_prob: bool | None = True
    first_k_dense_replace: SizeOrZero = 3
    mlp_layer_types: list[str] | None = None
    num_nextn_predict_layers: SizeOrZero | None = 1
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 2048
    indexer_rope_interleave: bool = False
    indexer_types: list[str] | None = None
    index_topk_pattern: str | list[str] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2


class EndKeys(msgspec.Struct):
    eos_token_id: SizeOrZero | list[SizeOrZero] | None = None


_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "eos_token_id": None,
}
_DEEPSEEK = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "eos_token_id": 1,
}
# Where each family's defaults differ from those of the structs above.
FAMILIES: dict[str, Mapping[str, object]] = {
    "deepseek_v32": _DEEPSEEK | {"max_position_embeddings": 163840},
    "glm_moe_dsa": {
        "vocab_size": 154880,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "num_hidden_layers": 78,
        "num_attention_heads": 64,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 1,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
        "indexer_rope_interleave": True,
    },
    "deepseek_v3": _DEEPSEEK,
    "llama": {},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
