"""The families with linear attention between their latent layers."""

from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec.structs import replace

from muster.configs.families.base import WHOLE_CONTEXT_LAYERS
from muster.configs.families.keys import Depth, Positive, Size, SizeOrZero, TokenIds, per_layer, require
from muster.configs.families.latent import DeepSeekV3
from muster.configs.geometry import INDEXED_RATIO, DeltaAttention, Experts, Geometry, Indexer, LatentAttention, Streams
from muster.errors import ModelError

_Taps = Annotated[int, msgspec.Meta(ge=2, le=16)]
_Floor = Annotated[float, msgspec.Meta(ge=-1e30, le=0)]
_USUAL_FLOOR = -5.0
_LINEAR = "linear_attention"


class _LinearKeys(msgspec.Struct, forbid_unknown_fields=True):
    num_heads: Size | None = None
    head_dim: Size | None = None
    short_conv_kernel_size: _Taps | None = None
    kda_layers: list[int] | None = None
    full_attn_layers: list[int] | None = None


class _GlmLinearKeys(_LinearKeys):
    gate_lower_bound: _Floor | msgspec.UnsetType | None = msgspec.UNSET
    safe_gate: bool = True  # so a bound of null stands for the usual one


class _Hybrid(DeepSeekV3, kw_only=True):
    linear_num_heads: Size = 32
    linear_head_dim: Size = 128
    linear_conv_kernel_dim: _Taps = 4

    def attention(self) -> LatentAttention:
        return replace(super().attention(), has_rope=False)

    def delta(self, keys: _LinearKeys, first: int, usual: Callable[[int], bool]) -> DeltaAttention:
        """`keys` count the layers from `first`. `usual` says which are linear where no key does."""
        layers = range(self.num_hidden_layers)
        if self.layer_types is not None:
            linear = per_layer(self.layer_types, (_LINEAR,), WHOLE_CONTEXT_LAYERS, len(layers), "layer_types")
        elif keys.kda_layers is not None:
            linear = tuple(layer + first in keys.kda_layers for layer in layers)
        elif keys.full_attn_layers is not None:
            linear = tuple(layer + first not in keys.full_attn_layers for layer in layers)
        else:
            linear = tuple(map(usual, layers))
        width = keys.head_dim or self.linear_head_dim
        if width not in (16, 32, 64, 128):
            raise ModelError(f"linear attention's heads must be 16, 32, 64 or 128 wide, not {width}")
        heads, taps = keys.num_heads or self.linear_num_heads, keys.short_conv_kernel_size
        return DeltaAttention(heads=heads, head_dim=width, taps=taps or self.linear_conv_kernel_dim, layers=linear)


class KimiLinear(_Hybrid, kw_only=True):
    fixed = {**DeepSeekV3.fixed, "mla_use_nope": (True,), "moe_router_activation_func": ("sigmoid",)}
    known_layers = (_LINEAR, "full_attention")
    renamed = {
        "model_max_length": "max_position_embeddings",
        "moe_renormalize": "norm_topk_prob",
        "num_expert_group": "n_group",
        "num_experts": "n_routed_experts",
        "num_local_experts": "n_routed_experts",
        "num_experts_per_token": "num_experts_per_tok",
        "num_shared_experts": "n_shared_experts",
    }

    vocab_size: Size = 163840
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Depth = 27
    num_attention_heads: Size = 32
    max_position_embeddings: Size = 1048576
    rms_norm_eps: Positive = 1e-5
    eos_token_id: TokenIds = 163586
    q_lora_rank: Size | None = None
    moe_intermediate_size: Size = 1024
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: float = 2.446
    first_k_dense_replace: SizeOrZero = 1
    num_nextn_predict_layers: SizeOrZero | None = 0
    linear_attn_config: _LinearKeys = msgspec.field(default_factory=_LinearKeys)

    def experts(self) -> Experts | None:
        return (experts := super().experts()) and replace(experts, mixtral_names=True)

    def geometry(self) -> Geometry:
        delta = self.delta(self.linear_attn_config, 1, lambda layer: layer == 0 or layer % 4 > 0)
        return replace(super().geometry(), delta=delta)


class Glm5Next(_Hybrid, kw_only=True):
    """With the defaults of GLM-5.3-Flash, but for `index_kpool`, where transformers has another."""

    fixed = {
        **DeepSeekV3.fixed,
        "mla_use_nope": (True,),
        "qk_rope_head_dim": (0,),
        "mhc": (True,),
        "index_kpool_compress": (True,),
        "index_kpool_always_select_tail": (True,),
        "index_topk_pattern": (None,),  # no layer shares a selection
        "index_topk_freq": (1,),
    }
    known_layers = (_LINEAR, *WHOLE_CONTEXT_LAYERS)
    renamed = {"num_local_experts": "n_routed_experts"}
    nested_prefix = ""

    vocab_size: Size = 154880
    hidden_size: Size = 4096
    intermediate_size: Size = 12288
    num_hidden_layers: Depth = 45
    num_attention_heads: Size = 64
    max_position_embeddings: Size = 1048576
    rms_norm_eps: Positive = 1e-5
    eos_token_id: TokenIds = None
    q_lora_rank: Size = 1536
    qk_nope_head_dim: Size = 256
    qk_rope_head_dim: SizeOrZero = 0
    v_head_dim: Size = 256
    n_routed_experts: Size = 288
    n_group: Size = 1
    topk_group: Size = 1
    swiglu_limit: Positive = 10.0
    hc_mult: Size = 4
    hc_sinkhorn_iters: Size = 20
    hc_eps: Positive = 1e-6
    index_n_heads: Size = 32
    index_head_dim: Size = 128
    index_topk: Size = 2048
    index_kpool: Size = 16
    indexer_types: list[str] | None = None
    linear_num_heads: Size = 64
    linear_lower_bound: _Floor | None = _USUAL_FLOOR
    linear_attn_config: _GlmLinearKeys | None = None

    def indexer(self) -> Indexer:
        require({"index_kpool": self.index_kpool}, {"index_kpool": (INDEXED_RATIO,)})
        if self.index_topk % self.index_kpool:
            raise ModelError(f"index_topk={self.index_topk} is not a multiple of index_kpool={self.index_kpool}")
        if others := set(self.indexer_types or ()) - {"full"}:
            raise ModelError(f"indexer_types holds {min(others)!r}; with pools, muster has only 'full'")
        return Indexer(
            heads=self.index_n_heads,
            head_dim=self.index_head_dim,
            topk=self.index_topk,
            rope_interleaved=False,
            full_layers=(True,) * self.num_hidden_layers,
            pool=self.index_kpool,
        )

    def experts(self) -> Experts:
        if (experts := super().experts()) is None:
            raise ModelError("a model of this family without experts is not supported")
        return replace(experts, limit=self.swiglu_limit)

    def geometry(self) -> Geometry:
        keys, floor = self.linear_attn_config, self.linear_lower_bound
        if keys is not None and keys.gate_lower_bound is not msgspec.UNSET:
            floor = keys.gate_lower_bound
        if keys is not None and keys.safe_gate and floor is None:
            floor = _USUAL_FLOOR
        delta = self.delta(keys or _LinearKeys(), 0, lambda layer: layer % 4 < 3)
        return replace(
            super().geometry(),
            delta=replace(delta, decay_floor=floor, plain=True),
            streams=Streams(count=self.hc_mult, rounds=self.hc_sinkhorn_iters, eps=self.hc_eps, ends_in_mean=True),
        )
