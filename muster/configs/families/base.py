"""A family is one class: its fields are the keys of a config.json, and its methods say what layers they make.

Missing keys take the defaults that transformers gives them. A key that would change the model's output, and that
Geometry cannot express, is refused: serving something else under the model's name would be worse than not serving.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from muster.configs.families.keys import Depth, Fixed, Positive, Size, SizeOrZero, TokenIds, convert, ids, per_layer
from muster.configs.families.rope import RopeKeys
from muster.configs.geometry import (
    CompressedAttention,
    Experts,
    Geometry,
    GroupedAttention,
    Indexer,
    LatentAttention,
    Rope,
)
from muster.errors import ModelError

# transformers has renamed the sparse layer type between releases.
WHOLE_CONTEXT_LAYERS = ("full_attention", "indexed_attention", "deepseek_sparse_attention")


class Family(msgspec.Struct, kw_only=True):
    """With Llama's defaults."""

    fixed: ClassVar[Fixed] = {"hidden_act": ("silu", "swish")}
    renamed: ClassVar[Mapping[str, str]] = {}  # other names of keys, each with the field that it sets
    may_turn_part_of_a_head: ClassVar[bool] = False
    known_layers: ClassVar[tuple[str, ...]] = WHOLE_CONTEXT_LAYERS
    nested_prefix: ClassVar[str] = "language_model."  # before its tensors' names, where it is a `text_config`

    model_type: str
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Depth = 32
    num_attention_heads: Size = 32
    max_position_embeddings: Size = 2048
    original_max_position_embeddings: Size | None = None
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    eos_token_id: TokenIds = 2
    rope_theta: Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: Positive | None = 1.0
    layer_types: list[str] | None = None

    def attention(self) -> GroupedAttention | LatentAttention | CompressedAttention:
        raise NotImplementedError

    def indexer(self) -> Indexer | None:
        return None

    def experts(self) -> Experts | None:
        return None

    def has_nextn(self) -> bool:
        return False

    def geometry(self) -> Geometry:
        for layer_type in self.layer_types or ():
            if layer_type not in self.known_layers:
                raise ModelError(f"layer_types holds {layer_type!r}, which is not supported")
        if (share := self.turned_share()) != 1 and not self.may_turn_part_of_a_head:
            raise ModelError(f"partial_rotary_factor={share} is not supported")
        return Geometry(
            model_type=self.model_type,
            vocab=self.vocab_size,
            hidden=self.hidden_size,
            layers=self.num_hidden_layers,
            mlp_width=self.intermediate_size,
            norm_eps=self.rms_norm_eps,
            max_positions=self.max_position_embeddings,
            attention=self.attention(),
            rope=self.rope(),
            indexer=self.indexer(),
            experts=self.experts(),
            tied_embeddings=self.tie_word_embeddings,
            has_nextn=self.has_nextn(),
            eos_ids=ids(self.eos_token_id),
        )

    def rope_keys(self) -> RopeKeys:
        given = self.rope_scaling or self.rope_parameters or {}
        if any(isinstance(value, dict) for value in given.values()):
            raise ModelError("a rope for each type of layer is not supported")
        return convert(given, RopeKeys)

    def rope(self) -> Rope:
        positions = self.max_position_embeddings, self.original_max_position_embeddings
        return self.rope_keys().rope(self.rope_theta, *positions)

    def turned_share(self) -> float:
        return self.rope_keys().partial_rotary_factor or self.partial_rotary_factor or 1.0


class DeepSeekExperts(Family, kw_only=True):
    """Routed experts that are picked by sigmoid within the best groups, shared ones, and a NextN layer."""

    fixed = {**Family.fixed, "scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}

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

    def has_nextn(self) -> bool:
        return bool(self.num_nextn_predict_layers)

    def experts(self) -> Experts | None:
        layers = self.num_hidden_layers
        if self.mlp_layer_types is None:
            moe_layers = tuple(layer >= self.first_k_dense_replace for layer in range(layers))
        else:
            moe_layers = per_layer(self.mlp_layer_types, ("sparse",), ("dense",), layers, "mlp_layer_types")
        if not any(moe_layers):
            return None
        group_size, left_over = divmod(self.n_routed_experts, self.n_group)
        if left_over or self.topk_group > self.n_group or self.num_experts_per_tok > self.topk_group * group_size:
            raise ModelError(
                f"num_experts_per_tok={self.num_experts_per_tok} cannot be picked from topk_group="
                f"{self.topk_group} of n_group={self.n_group} equal groups of n_routed_experts={self.n_routed_experts}"
            )
        return Experts(
            routed=self.n_routed_experts,
            active=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            shared_width=self.moe_intermediate_size * (self.n_shared_experts or 0),
            groups=self.n_group,
            active_groups=self.topk_group,
            scaling=self.routed_scaling_factor,
            normalize=bool(self.norm_topk_prob),
            moe_layers=moe_layers,
        )
