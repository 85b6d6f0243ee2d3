"""The families that attend to a window of tokens and to compressed entries."""

from typing import Any

from msgspec.structs import replace

from muster.configs.families.base import Family
from muster.configs.families.keys import Depth, Positive, Size, SizeOrZero, TokenIds, convert, per_layer
from muster.configs.families.rope import RopeKeys
from muster.configs.geometry import FP4_GROUP, INDEXED_RATIO, CompressedAttention, DSpark, Experts, Geometry, Streams
from muster.errors import ModelError

_RATES = {"compressed_sparse_attention": INDEXED_RATIO, "heavily_compressed_attention": 128}
_RATIOS = {"sliding_attention": 0, **_RATES}


class DeepSeekV4(Family, kw_only=True):
    """With the defaults of V4-Flash. It takes the keys as DeepSeek publishes them, and as transformers saves them."""

    fixed = {
        **Family.fixed,
        "scoring_func": ("sqrtsoftplus",),
        "topk_method": ("noaux_tc",),
        "norm_topk_prob": (True,),
        "n_shared_experts": (1,),
        "num_key_value_heads": (1,),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "tie_word_embeddings": (False,),
        "compress_rates": (_RATES, None),
        "compress_rate_csa": (INDEXED_RATIO,),
        "compress_rate_hca": (128,),
        "kv_source_layer_ids": (None,),  # V4.1's layers share entries and selections
        "index_source_layer_ids": (None,),
    }
    may_turn_part_of_a_head = True
    known_layers = tuple(_RATIOS)

    vocab_size: Size = 129280
    num_hidden_layers: Depth = 43
    num_attention_heads: Size = 64
    max_position_embeddings: Size = 1048576
    eos_token_id: TokenIds = 1
    head_dim: Size = 512
    qk_rope_head_dim: Size | None = None
    partial_rotary_factor: Positive | None = None
    q_lora_rank: Size = 1024
    o_groups: Size = 8
    o_lora_rank: Size = 1024
    sliding_window: Size = 128
    compress_ratios: list[int] | None = None
    compress_rope_theta: Positive = 160000.0
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 512
    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    num_experts_per_tok: Size = 6
    routed_scaling_factor: float = 1.5
    swiglu_limit: Positive = 10.0
    num_hash_layers: SizeOrZero = 3
    mlp_layer_types: list[str] | None = None
    hc_mult: Size = 4
    hc_sinkhorn_iters: Size = 20
    hc_eps: Positive = 1e-6
    num_nextn_predict_layers: SizeOrZero | None = 1
    dspark_block_size: SizeOrZero | None = None
    dspark_noise_token_id: SizeOrZero = 128799
    dspark_target_layer_ids: list[SizeOrZero] | None = None
    dspark_markov_rank: Size = 256
    n_mtp_layers: Depth = 3  # DSpark's
    expert_dtype: str | None = None
    quantization_config: dict[str, Any] | None = None

    def attention(self) -> CompressedAttention:
        heads, width = self.num_attention_heads, self.head_dim
        if heads % self.o_groups:
            raise ModelError(f"o_groups={self.o_groups} does not divide num_attention_heads={heads}")
        share = self.partial_rotary_factor
        turned = int(width * share) if share else self.qk_rope_head_dim or width // 8
        if turned % 2 or not 0 < turned <= min(width, self.index_head_dim):
            raise ModelError(f"rope cannot turn {turned} channels of heads of {width} and {self.index_head_dim}")
        rope = self._ropes()[1].rope(self.compress_rope_theta, self.max_position_embeddings, None)
        return CompressedAttention(
            heads=heads,
            head_dim=width,
            rope_dim=turned,
            q_lora_rank=self.q_lora_rank,
            groups=self.o_groups,
            o_lora_rank=self.o_lora_rank,
            window=self.sliding_window,
            ratios=self._ratios(),
            compressed_rope=rope,
            index_heads=self.index_n_heads,
            index_dim=self.index_head_dim,
            topk=self.index_topk,
        )

    def experts(self) -> Experts:
        layers, routed = self.num_hidden_layers, self.n_routed_experts
        if self.num_experts_per_tok > routed:
            raise ModelError(f"num_experts_per_tok={self.num_experts_per_tok} cannot be picked from {routed} experts")
        if self.mlp_layer_types is None:
            hashed = tuple(layer < self.num_hash_layers for layer in range(layers))
        else:
            hashed = per_layer(self.mlp_layer_types, ("hash_moe",), ("moe",), layers, "mlp_layer_types")
        return Experts(
            routed=routed,
            active=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            shared_width=self.moe_intermediate_size,
            scaling=self.routed_scaling_factor,
            moe_layers=(True,) * layers,
            limit=self.swiglu_limit,
            hashed_layers=hashed,
            softplus=True,
        )

    def has_nextn(self) -> bool:
        """A checkpoint with DSpark still counts one such layer."""
        return bool(self.num_nextn_predict_layers) and not self.dspark_block_size

    def geometry(self) -> Geometry:
        quantization = self.quantization_config or {}
        stored_as = quantization.get("expert_dtype", self.expert_dtype)
        if stored_as not in (None, "fp4", "fp8"):
            raise ModelError(f"expert_dtype={stored_as!r} is not supported; muster has 'fp4' and 'fp8'")
        is_fp4 = stored_as == "fp4" and quantization.get("quant_method") == "fp8"
        if is_fp4 and (self.hidden_size % FP4_GROUP or self.moe_intermediate_size % FP4_GROUP):
            raise ModelError(f"MXFP4 experts need hidden_size and moe_intermediate_size in multiples of {FP4_GROUP}")
        return replace(
            super().geometry(),
            mlp_width=self.moe_intermediate_size,
            streams=Streams(count=self.hc_mult, rounds=self.hc_sinkhorn_iters, eps=self.hc_eps),
            dspark=self._dspark(),
            fp4_experts=is_fp4,
        )

    def rope_keys(self) -> RopeKeys:
        return self._ropes()[0]

    def _dspark(self) -> DSpark | None:
        if not self.dspark_block_size:
            return None
        targets = tuple(sorted(set(self.dspark_target_layer_ids or ())))
        if not targets or targets[-1] >= self.num_hidden_layers:
            raise ModelError(f"dspark_target_layer_ids must name some of the {self.num_hidden_layers} layers")
        if self.dspark_noise_token_id >= self.vocab_size:
            raise ModelError(f"dspark_noise_token_id={self.dspark_noise_token_id} is not in the vocabulary")
        return DSpark(
            layers=self.n_mtp_layers,
            block=self.dspark_block_size,
            noise_token=self.dspark_noise_token_id,
            targets=targets,
            markov_rank=self.dspark_markov_rank,
        )

    def _ropes(self) -> tuple[RopeKeys, RopeKeys]:
        """Of the layers without entries, and of those with them. Published scaling is for the second alone."""
        given = self.rope_scaling or self.rope_parameters or {}
        if isinstance(given.get("main"), dict) and isinstance(given.get("compress"), dict):
            return convert(given["main"], RopeKeys), convert(given["compress"], RopeKeys)
        return RopeKeys(), convert({"attention_factor": 1.0, **given, "rope_theta": None}, RopeKeys)

    def _ratios(self) -> tuple[int, ...]:
        layers = self.num_hidden_layers
        if self.layer_types is not None:
            name, ratios = "layer_types", [_RATIOS[each] for each in self.layer_types]
        elif self.compress_ratios is not None:
            name, ratios = "compress_ratios", self.compress_ratios
        else:
            return tuple(INDEXED_RATIO if layer > 2 and layer % 2 else 128 for layer in range(layers))
        if len(ratios) < layers:
            raise ModelError(f"{name} has {len(ratios)} entries for {layers} layers")
        if unknown := set(ratios) - set(_RATIOS.values()):
            raise ModelError(f"{name} holds {min(unknown)}; muster has 0, 4 and 128")
        return tuple(ratios[:layers])
