"""The families with linear attention between their latent layers."""

from typing import Annotated

import msgspec
from msgspec.structs import replace

from muster.configs.families.keys import Depth, Positive, Size, TokenIds, per_layer
from muster.configs.families.latent import KimiK2
from muster.configs.geometry import DeltaAttention, Experts, Geometry, LatentAttention
from muster.errors import ModelError

_Taps = Annotated[int, msgspec.Meta(ge=2, le=16)]


class _LinearKeys(msgspec.Struct, forbid_unknown_fields=True):
    num_heads: Size | None = None
    head_dim: Size | None = None
    short_conv_kernel_size: _Taps | None = None
    kda_layers: list[int] | None = None  # from 1
    full_attn_layers: list[int] | None = None


class KimiLinear(KimiK2, kw_only=True):
    fixed = {**KimiK2.fixed, "mla_use_nope": (True,), "moe_router_activation_func": ("sigmoid",)}
    known_layers = ("linear_attention", "full_attention")
    renamed = {
        "model_max_length": "max_position_embeddings",
        "moe_renormalize": "norm_topk_prob",
        "num_expert_group": "n_group",
        "num_experts": "n_routed_experts",
        "num_local_experts": "n_routed_experts",
        "num_experts_per_token": "num_experts_per_tok",
        "num_shared_experts": "n_shared_experts",
    }

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Depth = 27
    num_attention_heads: Size = 32
    max_position_embeddings: Size = 1048576
    rms_norm_eps: Positive = 1e-5
    eos_token_id: TokenIds = 163586
    rope_theta: Positive = 10000.0
    q_lora_rank: Size | None = None
    moe_intermediate_size: Size = 1024
    n_routed_experts: Size = 256
    routed_scaling_factor: float = 2.446
    linear_num_heads: Size = 32
    linear_head_dim: Size = 128
    linear_conv_kernel_dim: _Taps = 4
    linear_attn_config: _LinearKeys = msgspec.field(default_factory=_LinearKeys)

    def attention(self) -> LatentAttention:
        return replace(super().attention(), has_rope=False)

    def experts(self) -> Experts | None:
        return (experts := super().experts()) and replace(experts, mixtral_names=True)

    def geometry(self) -> Geometry:
        keys, layers = self.linear_attn_config, range(self.num_hidden_layers)
        if self.layer_types is not None:
            linear = per_layer(self.layer_types, ("linear_attention",), ("full_attention",), len(layers), "layer_types")
        elif keys.kda_layers is not None:
            linear = tuple(layer + 1 in keys.kda_layers for layer in layers)
        elif keys.full_attn_layers is not None:
            linear = tuple(layer + 1 not in keys.full_attn_layers for layer in layers)
        else:
            linear = tuple(layer == 0 or layer % 4 > 0 for layer in layers)
        width = keys.head_dim or self.linear_head_dim
        if width not in (16, 32, 64, 128):
            raise ModelError(f"linear attention's heads must be 16, 32, 64 or 128 wide, not {width}")
        heads, taps = keys.num_heads or self.linear_num_heads, keys.short_conv_kernel_size
        delta = DeltaAttention(heads=heads, head_dim=width, taps=taps or self.linear_conv_kernel_dim, layers=linear)
        return replace(super().geometry(), delta=delta)
