"""The families with multi-head latent attention."""

from muster.configs.families.base import DeepSeekExperts
from muster.configs.families.keys import Depth, Positive, Size, SizeOrZero, TokenIds, per_layer
from muster.configs.geometry import Indexer, LatentAttention
from muster.errors import ModelError


class DeepSeekV3(DeepSeekExperts, kw_only=True):
    fixed = {**DeepSeekExperts.fixed, "attention_bias": (False,), "mlp_bias": (False,)}

    vocab_size: Size = 129280
    hidden_size: Size = 7168
    intermediate_size: Size = 18432
    num_hidden_layers: Depth = 61
    num_attention_heads: Size = 128
    max_position_embeddings: Size = 4096
    eos_token_id: TokenIds = 1
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True

    def attention(self) -> LatentAttention:
        gain = self.rope_keys().softmax_gain(self.rope().factor)
        return LatentAttention(
            heads=self.num_attention_heads,
            q_lora_rank=self.q_lora_rank,
            kv_lora_rank=self.kv_lora_rank,
            nope_dim=self.qk_nope_head_dim,
            rope_dim=self.qk_rope_head_dim,
            v_dim=self.v_head_dim,
            scale=gain * (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5,
            rope_interleaved=self.rope_interleave,
        )


class KimiK2(DeepSeekV3, kw_only=True):
    """DeepSeek-V3's layers. transformers has no class for it, so the defaults are the published model's."""

    vocab_size: Size = 163840
    num_attention_heads: Size = 64
    max_position_embeddings: Size = 131072
    eos_token_id: TokenIds = 163585
    rope_theta: Positive = 50000.0
    n_routed_experts: Size = 384
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: float = 2.827
    first_k_dense_replace: SizeOrZero = 1
    num_nextn_predict_layers: SizeOrZero | None = 0


class DeepSeekV32(DeepSeekV3, kw_only=True):
    max_position_embeddings: Size = 163840
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 2048
    indexer_rope_interleave: bool = False
    indexer_types: list[str] | None = None
    index_topk_pattern: str | list[str] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    def indexer(self) -> Indexer:
        layers = self.num_hidden_layers
        if self.indexer_types is not None:
            full = per_layer(self.indexer_types, ("full",), ("shared",), layers, "indexer_types")
        elif self.index_topk_pattern is not None:
            pattern = list(self.index_topk_pattern)
            full = per_layer(pattern, ("F", "full"), ("S", "shared"), layers, "index_topk_pattern")
        else:
            period = max(self.index_topk_freq, 1)
            full = tuple(max(layer - self.index_skip_topk_offset + 1, 0) % period == 0 for layer in range(layers))
        if not full[0]:
            raise ModelError("layer 0 shares a selection, but no layer before it makes one")
        if self.q_lora_rank is None:
            raise ModelError("the indexer needs a q_lora_rank")
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ModelError("index_head_dim is less than qk_rope_head_dim")
        return Indexer(
            heads=self.index_n_heads,
            head_dim=self.index_head_dim,
            topk=self.index_topk,
            rope_interleaved=self.indexer_rope_interleave,
            full_layers=full,
        )


class GlmMoeDsa(DeepSeekV32, kw_only=True):
    vocab_size: Size = 154880
    hidden_size: Size = 6144
    intermediate_size: Size = 12288
    num_hidden_layers: Depth = 78
    num_attention_heads: Size = 64
    max_position_embeddings: Size = 202752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Size | None = 2048
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    n_group: Size = 1
    topk_group: Size = 1
    index_n_heads: Size = 32
    indexer_rope_interleave: bool = True
