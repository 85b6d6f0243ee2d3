"""From a Hugging Face config.json to a Geometry.

Missing keys take the defaults that transformers gives them. A key that would change the model's output, and that
Geometry cannot express, is refused: serving something else under the model's name would be worse than not serving.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from muster.configs.geometry import Experts, Geometry, GroupedAttention, Indexer, LatentAttention, Rope
from muster.configs.hf_keys import FAMILIES, EndKeys, GroupedKeys, Keys, LatentKeys, RopeKeys
from muster.errors import ModelError

MAX_CONFIG_BYTES = 16 * 2**20  # the skip lists of quantised checkpoints run to megabytes
FP8_BLOCK = 128

T = TypeVar("T")

_SPARSE = ("deepseek_v32", "glm_moe_dsa")
_LATENT = (*_SPARSE, "deepseek_v3")
_UNNAMED_TEXT_MODELS = {"kimi_vl": "deepseek_v3"}  # their text_config has no model_type

# Keys for which only these values are implemented.
_FIXED: dict[str, tuple[object, ...]] = {"hidden_act": ("silu", "swish"), "partial_rotary_factor": (1, None)}
_FIXED_LATENT: dict[str, tuple[object, ...]] = {
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
}
_FIXED_FP8: dict[str, tuple[object, ...]] = {"fmt": ("e4m3",), "activation_scheme": ("dynamic",)}
# transformers has renamed the sparse layer type between releases.
_WHOLE_CONTEXT_LAYERS = ("full_attention", "indexed_attention", "deepseek_sparse_attention")


class UnsupportedWeights(ModelError):
    """All but the quantisation could be read, and is in `geometry`."""

    def __init__(self, message: str, geometry: Geometry) -> None:
        super().__init__(message)
        self.geometry = geometry


def read_geometry(folder: Path) -> Geometry:
    """The geometry of the checkpoint in `folder`, with the end tokens of its generation_config.json added."""
    path, generation_path = folder / "config.json", folder / "generation_config.json"
    config = _read_json(path)
    geometry = parse_geometry(config, str(path))
    if not generation_path.exists():
        return geometry
    added = _ids(_convert(_read_json(generation_path), EndKeys, str(generation_path)).eos_token_id)
    if not added:
        return geometry
    # A family's default end token is only a guess, and gives way to one that the checkpoint states.
    stated = geometry.eos_ids if "eos_token_id" in _text_config(config, str(path)) else ()
    return msgspec.structs.replace(geometry, eos_ids=tuple(dict.fromkeys(stated + added)))


def parse_geometry(config: Mapping[str, Any], source: str) -> Geometry:
    """The geometry that a config.json describes. `source` names it in errors."""
    text = _text_config(config, source)
    family = text.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        found = f"the architecture {family!r} is not supported" if family else "there is no model_type"
        raise ModelError(f"{source}: {found}; muster runs {', '.join(FAMILIES)}")
    values = {**FAMILIES[family], **text}
    _require(values, _FIXED, source)

    keys: Keys
    attention: GroupedAttention | LatentAttention
    indexer = experts = None
    if family in _LATENT:
        _require(values, _FIXED_LATENT, source)
        keys = _convert(values, LatentKeys, source)
        rope, softmax_gain = _rope(keys, source)
        attention = _latent_attention(keys, softmax_gain)
        experts = _experts(keys, source)
        indexer = _indexer(keys, source) if family in _SPARSE else None
    else:
        keys = _convert(values, GroupedKeys, source)
        rope, _ = _rope(keys, source)
        attention = _grouped_attention(keys, family, source)
    for layer_type in keys.layer_types or ():
        if layer_type not in _WHOLE_CONTEXT_LAYERS:
            raise ModelError(f"{source}: layer_types holds {layer_type!r}, which is not supported")

    geometry = Geometry(
        model_type=family,
        vocab=keys.vocab_size,
        hidden=keys.hidden_size,
        layers=keys.num_hidden_layers,
        mlp_width=keys.intermediate_size,
        norm_eps=keys.rms_norm_eps,
        max_positions=keys.max_position_embeddings,
        attention=attention,
        rope=rope,
        indexer=indexer,
        experts=experts,
        tied_embeddings=keys.tie_word_embeddings,
        mlp_bias=keys.mlp_bias and family == "llama",
        has_nextn=isinstance(keys, LatentKeys) and bool(keys.num_nextn_predict_layers),
        eos_ids=_ids(keys.eos_token_id),
        weight_prefix="" if text is config else "language_model.",
    )
    try:
        return msgspec.structs.replace(geometry, fp8_block=_fp8_block(text.get("quantization_config"), source))
    except ModelError as error:
        raise UnsupportedWeights(str(error), geometry) from None


def _text_config(config: Mapping[str, Any], source: str) -> Mapping[str, Any]:
    """The language model's keys: `config` itself, or its text_config with what that inherits."""
    nested = config.get("text_config")
    if nested is None:
        return config
    if not isinstance(nested, Mapping):
        raise ModelError(f"{source}: text_config must be an object")
    outer_type = str(config.get("model_type"))
    inherited = {
        key: config[key]
        for key in ("quantization_config", "eos_token_id", "tie_word_embeddings")
        if config.get(key) is not None
    }
    return {
        **inherited,
        **nested,
        "model_type": nested.get("model_type") or _UNNAMED_TEXT_MODELS.get(outer_type, outer_type),
    }


def _grouped_attention(keys: GroupedKeys, family: str, source: str) -> GroupedAttention:
    heads = keys.num_attention_heads
    kv_heads = keys.num_key_value_heads or heads
    head_dim = keys.head_dim or keys.hidden_size // heads
    if heads % kv_heads:
        raise ModelError(f"{source}: num_attention_heads={heads} is no multiple of num_key_value_heads={kv_heads}")
    if head_dim == 0 or head_dim % 2:
        raise ModelError(f"{source}: head_dim={head_dim}, but rope turns pairs of channels")
    slides = keys.use_sliding_window and keys.sliding_window is not None and family != "llama"
    if slides and keys.layer_types is None and keys.max_window_layers < keys.num_hidden_layers:
        raise ModelError(f"{source}: use_sliding_window is set, and sliding-window attention is not supported")
    return GroupedAttention(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        qkv_bias=family == "qwen2" or keys.attention_bias,
        out_bias=family != "qwen2" and keys.attention_bias,
        qk_norm=family == "qwen3",
    )


def _latent_attention(keys: LatentKeys, softmax_gain: float) -> LatentAttention:
    return LatentAttention(
        heads=keys.num_attention_heads,
        q_lora_rank=keys.q_lora_rank,
        kv_lora_rank=keys.kv_lora_rank,
        nope_dim=keys.qk_nope_head_dim,
        rope_dim=keys.qk_rope_head_dim,
        v_dim=keys.v_head_dim,
        scale=softmax_gain * (keys.qk_nope_head_dim + keys.qk_rope_head_dim) ** -0.5,
        rope_interleaved=keys.rope_interleave,
    )


def _rope(keys: Keys, source: str) -> tuple[Rope, float]:
    """The rope, and the factor by which its scaling multiplies the softmax scale of latent attention."""
    given = keys.rope_scaling or keys.rope_parameters or {}
    name = f"{source}: {'rope_scaling' if keys.rope_scaling else 'rope_parameters'}"
    if any(isinstance(value, dict) for value in given.values()):
        raise ModelError(f"{name}: a rope for each type of layer is not supported")
    rope = _convert(given, RopeKeys, name)
    kind, theta = rope.rope_type or rope.type, rope.rope_theta or keys.rope_theta
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise ModelError(f"{name}: the rope type {kind!r} is not supported; muster has default, linear, llama3, yarn")
    if rope.partial_rotary_factor != 1:
        raise ModelError(f"{name}: partial_rotary_factor={rope.partial_rotary_factor} is not supported")
    if kind == "default":
        return Rope(theta=theta), 1.0

    positions = keys.max_position_embeddings
    original = keys.original_max_position_embeddings or rope.original_max_position_embeddings or positions
    if rope.factor is None and kind != "yarn":
        raise ModelError(f"{name}: the rope type {kind!r} needs a factor")
    factor = rope.factor or positions / original
    softmax_gain = _mscale(factor, rope.mscale_all_dim) ** 2 if rope.mscale_all_dim else 1.0
    if kind == "linear":
        return Rope(theta=theta, kind="linear", factor=factor, original_positions=original), softmax_gain
    if kind == "llama3":
        return Rope(
            theta=theta,
            kind="llama3",
            factor=factor,
            original_positions=original,
            low_freq_factor=rope.low_freq_factor,
            high_freq_factor=rope.high_freq_factor,
        ), softmax_gain

    if rope.attention_factor is not None:
        amplitude = rope.attention_factor
    elif rope.mscale and rope.mscale_all_dim:
        amplitude = _mscale(factor, rope.mscale) / _mscale(factor, rope.mscale_all_dim)
    else:
        amplitude = _mscale(factor, 1.0)
    return Rope(
        theta=theta,
        kind="yarn",
        factor=factor,
        original_positions=original,
        beta_fast=rope.beta_fast or 32.0,
        beta_slow=rope.beta_slow or 1.0,
        truncate=rope.truncate,
        amplitude=amplitude,
    ), softmax_gain


def _mscale(factor: float, weight: float) -> float:
    return 1.0 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0


def _experts(keys: LatentKeys, source: str) -> Experts | None:
    layers = keys.num_hidden_layers
    if keys.mlp_layer_types is None:
        moe_layers = tuple(layer >= keys.first_k_dense_replace for layer in range(layers))
    else:
        moe_layers = _per_layer(keys.mlp_layer_types, ("sparse",), ("dense",), layers, f"{source}: mlp_layer_types")
    if not any(moe_layers):
        return None
    group_size, left_over = divmod(keys.n_routed_experts, keys.n_group)
    if left_over or keys.topk_group > keys.n_group or keys.num_experts_per_tok > keys.topk_group * group_size:
        raise ModelError(
            f"{source}: num_experts_per_tok={keys.num_experts_per_tok} cannot be picked from topk_group="
            f"{keys.topk_group} of n_group={keys.n_group} equal groups of n_routed_experts={keys.n_routed_experts}"
        )
    return Experts(
        routed=keys.n_routed_experts,
        active=keys.num_experts_per_tok,
        width=keys.moe_intermediate_size,
        shared_width=keys.moe_intermediate_size * (keys.n_shared_experts or 0),
        groups=keys.n_group,
        active_groups=keys.topk_group,
        scaling=keys.routed_scaling_factor,
        normalize=bool(keys.norm_topk_prob),
        moe_layers=moe_layers,
    )


def _indexer(keys: LatentKeys, source: str) -> Indexer:
    layers = keys.num_hidden_layers
    if keys.indexer_types is not None:
        full = _per_layer(keys.indexer_types, ("full",), ("shared",), layers, f"{source}: indexer_types")
    elif keys.index_topk_pattern is not None:
        pattern = list(keys.index_topk_pattern)
        full = _per_layer(pattern, ("F", "full"), ("S", "shared"), layers, f"{source}: index_topk_pattern")
    else:
        period = max(keys.index_topk_freq, 1)
        full = tuple(max(layer - keys.index_skip_topk_offset + 1, 0) % period == 0 for layer in range(layers))
    if not full[0]:
        raise ModelError(f"{source}: layer 0 shares a selection, but no layer before it makes one")
    if keys.q_lora_rank is None:
        raise ModelError(f"{source}: the indexer needs a q_lora_rank")
    if keys.index_head_dim < keys.qk_rope_head_dim:
        raise ModelError(f"{source}: index_head_dim is less than qk_rope_head_dim")
    return Indexer(
        heads=keys.index_n_heads,
        head_dim=keys.index_head_dim,
        topk=keys.index_topk,
        rope_interleaved=keys.indexer_rope_interleave,
        full_layers=full,
    )


def _per_layer(marks: list[str], yes: tuple[str, ...], no: tuple[str, ...], layers: int, name: str) -> tuple[bool, ...]:
    # A longer list is fine: it may cover the multi-token-prediction layer, or a model cut short for a test.
    if len(marks) < layers:
        raise ModelError(f"{name} has {len(marks)} entries for {layers} layers")
    for mark in marks:
        if mark not in yes + no:
            raise ModelError(f"{name} holds {mark!r}; expected {yes[0]!r} or {no[0]!r}")
    return tuple(mark in yes for mark in marks[:layers])


def _fp8_block(quantization: object, source: str) -> int | None:
    if not quantization:
        return None
    supported = f"muster loads unquantised weights, and FP8 in blocks of {FP8_BLOCK} x {FP8_BLOCK}"
    method = quantization.get("quant_method") if isinstance(quantization, Mapping) else quantization
    if method != "fp8" or not isinstance(quantization, Mapping):
        raise ModelError(f"{source}: the quantisation {method!r} is not supported; {supported}")
    block = quantization.get("weight_block_size")
    if block not in ([FP8_BLOCK, FP8_BLOCK], (FP8_BLOCK, FP8_BLOCK)):
        raise ModelError(f"{source}: FP8 with weight_block_size={block} is not supported; {supported}")
    _require(quantization, _FIXED_FP8, source)
    return FP8_BLOCK


def _require(values: Mapping[str, Any], fixed: Mapping[str, tuple[object, ...]], source: str) -> None:
    for key, allowed in fixed.items():
        if key in values and values[key] not in allowed:
            raise ModelError(f"{source}: {key}={values[key]!r} is not supported; muster has only {allowed[0]!r}")


def _ids(value: int | list[int] | None) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else tuple(value or ())


def _convert(values: Mapping[str, Any], keys: type[T], source: str) -> T:
    try:
        return msgspec.convert(values, keys, strict=False)
    except msgspec.ValidationError as error:
        raise ModelError(f"{source}: {str(error).replace('$.', '')}") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except FileNotFoundError:
        raise ModelError(f"{path.parent} has no {path.name}, so it is not a Hugging Face checkpoint") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise ModelError(f"{path} is larger than {MAX_CONFIG_BYTES // 2**20} MiB, which no model's config is")
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}); fetch it again") from None
    if not isinstance(config, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return config
