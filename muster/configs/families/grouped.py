"""The families with grouped-query attention."""

from msgspec.structs import replace

from muster.configs.families.base import DeepSeekExperts, Family
from muster.configs.families.keys import Depth, Positive, Size, SizeOrZero, TokenIds
from muster.configs.geometry import Experts, Geometry, GroupedAttention
from muster.errors import ModelError

_SLIDES = "use_sliding_window is set, and sliding-window attention is not supported"


class _Grouped(Family, kw_only=True):
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    attention_bias: bool = False

    def attention(self) -> GroupedAttention:
        plain = _heads(self, self.num_key_value_heads, self.head_dim)
        return replace(plain, qkv_bias=self.attention_bias, out_bias=self.attention_bias)


class Llama(_Grouped, kw_only=True):
    mlp_bias: bool = False

    def geometry(self) -> Geometry:
        return replace(super().geometry(), mlp_bias=self.mlp_bias)


class _Qwen(_Grouped, kw_only=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    eos_token_id: TokenIds = None
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28

    def slides(self) -> bool:
        return self.layer_types is None and self.max_window_layers < self.num_hidden_layers

    def geometry(self) -> Geometry:
        if self.use_sliding_window and self.sliding_window is not None and self.slides():
            raise ModelError(_SLIDES)
        return super().geometry()


class Qwen2(_Qwen, kw_only=True):
    def attention(self) -> GroupedAttention:
        return replace(super().attention(), qkv_bias=True, out_bias=False)


class Qwen3(_Qwen, kw_only=True):
    head_dim: Size | None = 128

    def attention(self) -> GroupedAttention:
        return replace(super().attention(), qk_norm=True)


class Qwen3Moe(Qwen3, kw_only=True):
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: Depth = 24
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    moe_intermediate_size: Size = 768
    num_experts: SizeOrZero = 128
    num_local_experts: SizeOrZero | None = None  # the name under which transformers saves it
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def slides(self) -> bool:
        return True

    def experts(self) -> Experts | None:
        routed = self.num_experts if self.num_local_experts is None else self.num_local_experts
        moe_layers = tuple(
            (layer + 1) % self.decoder_sparse_step == 0 and layer not in (self.mlp_only_layers or ())
            for layer in range(self.num_hidden_layers)
        )
        if not (routed and any(moe_layers)):
            return None
        experts = _by_softmax(routed, self.num_experts_per_tok, self.moe_intermediate_size, moe_layers)
        return replace(experts, normalize=self.norm_topk_prob)


class Glm4Moe(DeepSeekExperts, kw_only=True):
    may_turn_part_of_a_head = True

    vocab_size: Size = 151552
    intermediate_size: Size = 10944
    num_hidden_layers: Depth = 46
    num_attention_heads: Size = 96
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = None
    max_position_embeddings: Size = 131072
    rms_norm_eps: Positive = 1e-5
    eos_token_id: TokenIds = None
    partial_rotary_factor: Positive | None = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False
    moe_intermediate_size: Size = 1408
    n_routed_experts: Size = 128
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: float = 1.0
    first_k_dense_replace: SizeOrZero = 1
    num_mtp_layers: SizeOrZero = 1  # the name under which transformers saves num_nextn_predict_layers

    def has_nextn(self) -> bool:
        return super().has_nextn() and bool(self.num_mtp_layers)

    def attention(self) -> GroupedAttention:
        plain = _heads(self, self.num_key_value_heads, self.head_dim)
        return replace(plain, qkv_bias=self.attention_bias, qk_norm=self.use_qk_norm)


class GraniteMoe(_Grouped, kw_only=True):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def attention(self) -> GroupedAttention:
        return replace(super().attention(), scale=self.attention_multiplier)

    def experts(self) -> Experts:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return replace(_by_softmax(*sizes, (True,) * self.num_hidden_layers), stacked=True)

    def geometry(self) -> Geometry:
        """Hidden states are kept divided by `residual_multiplier`. Only the embedding and the norms' epsilon notice."""
        return replace(
            super().geometry(),
            embedding_scale=self.embedding_multiplier / self.residual_multiplier,
            norm_eps=self.rms_norm_eps / self.residual_multiplier**2,
            logit_scale=1 / self.logits_scaling,
        )


def _heads(family: Family, kv_heads: int | None, head_dim: int | None) -> GroupedAttention:
    heads, share = family.num_attention_heads, family.turned_share()
    kv_heads, head_dim = kv_heads or heads, head_dim or family.hidden_size // heads
    if heads % kv_heads:
        raise ModelError(f"num_attention_heads={heads} is no multiple of num_key_value_heads={kv_heads}")
    turned = int(head_dim * share)
    if not 0 < turned <= head_dim or turned % 2:
        raise ModelError(f"rope would turn {turned} of a head's {head_dim} channels, but it turns pairs of them")
    return GroupedAttention(heads=heads, kv_heads=kv_heads, head_dim=head_dim, unturned_dim=head_dim - turned)


def _by_softmax(routed: int, active: int, width: int, moe_layers: tuple[bool, ...]) -> Experts:
    if active > routed:
        raise ModelError(f"num_experts_per_tok={active} cannot be picked from {routed} experts")
    return Experts(routed=routed, active=active, width=width, moe_layers=moe_layers, softmax=True)
