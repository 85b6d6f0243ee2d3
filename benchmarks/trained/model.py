"""A small model of DeepSeek-V3.2's form that can be trained. Its tensors have the published names.

It attends to everything while it trains, and its indexers learn to predict that attention.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

HIDDEN, LAYERS, HEADS, EXPERTS, ACTIVE, WIDTH, INDEX_HEADS = 512, 4, 8, 8, 2, 256, 32
PLAIN, ROPE, VALUE, LATENT, QUERY_RANK, INDEX_DIM = 128, 64, 128, 512, 256, 128
TOPK, CONTEXT, VOCAB, THETA, EPS = 2048, 8192, 256, 10_000.0, 1e-6
_TAUGHT = 128  # queries of each text from which an indexer learns
_BALANCE_STEP = 1e-3

CONFIG = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "q_lora_rank": QUERY_RANK,
    "kv_lora_rank": LATENT,
    "qk_nope_head_dim": PLAIN,
    "qk_rope_head_dim": ROPE,
    "v_head_dim": VALUE,
    "index_n_heads": INDEX_HEADS,
    "index_head_dim": INDEX_DIM,
    "index_topk": TOPK,
    "first_k_dense_replace": 1,
    "intermediate_size": 4 * WIDTH,
    "moe_intermediate_size": WIDTH,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": ACTIVE,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "max_position_embeddings": 2 * CONTEXT,
    "rope_theta": THETA,
    "rms_norm_eps": EPS,
    "tie_word_embeddings": False,
}


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def _turn(x: Tensor, positions: Tensor, *, interleaved: bool) -> Tensor:
    """x is [texts, tokens, heads, ROPE]."""
    angles = positions[:, None, None] * THETA ** -(torch.arange(0, ROPE, 2, device=x.device) / ROPE)
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1).to(x.dtype)


class _Indexer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wq_b, self.wk = _linear(QUERY_RANK, INDEX_HEADS * INDEX_DIM), _linear(HIDDEN, INDEX_DIM)
        self.k_norm, self.weights_proj = nn.LayerNorm(INDEX_DIM, EPS), _linear(HIDDEN, INDEX_HEADS)

    def forward(self, x: Tensor, narrow: Tensor, positions: Tensor, taught: Tensor) -> Tensor:
        """[texts, taught, tokens]."""

        def turned(each: Tensor, at: Tensor) -> Tensor:
            return torch.cat([_turn(each[..., :ROPE], at, interleaved=False), each[..., ROPE:]], -1)

        query = turned(self.wq_b(narrow[:, taught]).unflatten(2, (INDEX_HEADS, -1)), taught)
        key = turned(self.k_norm(self.wk(x))[:, :, None], positions)[:, :, 0]
        gates = self.weights_proj(x[:, taught]) * (INDEX_HEADS * INDEX_DIM) ** -0.5
        return torch.einsum("bqh,bqhk->bqk", gates, torch.einsum("bqhd,bkd->bqhk", query, key).relu())


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q_a_proj, self.q_b_proj = _linear(HIDDEN, QUERY_RANK), _linear(QUERY_RANK, HEADS * (PLAIN + ROPE))
        self.kv_a_proj_with_mqa, self.kv_b_proj = (
            _linear(HIDDEN, LATENT + ROPE),
            _linear(LATENT, HEADS * (PLAIN + VALUE)),
        )
        self.q_a_layernorm, self.kv_a_layernorm = nn.RMSNorm(QUERY_RANK, EPS), nn.RMSNorm(LATENT, EPS)
        self.o_proj, self.indexer = _linear(HEADS * VALUE, HIDDEN), _Indexer()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The update, and the indexer's loss."""
        positions, narrow = torch.arange(x.shape[1], device=x.device), self.q_a_layernorm(self.q_a_proj(x).float())
        plain, turning = self.q_b_proj(narrow).unflatten(2, (HEADS, -1)).split([PLAIN, ROPE], -1)
        query = torch.cat([plain, _turn(turning, positions, interleaved=True)], -1).transpose(1, 2)
        latent, rope_key = self.kv_a_proj_with_mqa(x).split([LATENT, ROPE], -1)
        plain, value = self.kv_b_proj(self.kv_a_layernorm(latent.float())).unflatten(2, (HEADS, -1)).chunk(2, -1)
        rope_key = _turn(rope_key[:, :, None], positions, interleaved=True).expand(-1, -1, HEADS, -1)
        key = torch.cat([plain, rope_key], -1).transpose(1, 2)
        value = functional.pad(value, (0, PLAIN + ROPE - VALUE)).transpose(1, 2)  # flash attention wants one width
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)[..., :VALUE]

        taught = torch.randint(len(positions), (_TAUGHT,), device=x.device)
        future = positions > taught[:, None]
        with torch.no_grad():
            scores = (query[:, :, taught] @ key.mT).float() * (PLAIN + ROPE) ** -0.5
            wanted = scores.masked_fill(future, -torch.inf).softmax(-1).mean(1)
        guessed = self.indexer(x.detach(), narrow.detach(), positions, taught).float().masked_fill(future, -1e9)
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), -(wanted * guessed.log_softmax(-1)).sum(-1).mean()


class _Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = _linear(HIDDEN, width), _linear(HIDDEN, width)
        self.down_proj = _linear(width, HIDDEN)

    def forward(self, x: Tensor, weight: Tensor | float = 1.0) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x) * weight)


class _Mixture(nn.Module):
    """Every expert computes every token, most with a weight of zero."""

    def __init__(self) -> None:
        super().__init__()
        self.gate, self.shared_experts = _linear(HIDDEN, EXPERTS), _Mlp(WIDTH)
        self.gate.register_buffer("e_score_correction_bias", torch.zeros(EXPERTS))
        self.experts = nn.ModuleList(_Mlp(WIDTH) for _ in range(EXPERTS))

    def forward(self, x: Tensor) -> Tensor:
        logits, bias = self.gate(x), self.gate.get_buffer("e_score_correction_bias")
        chances = logits.float().sigmoid()
        visited = torch.zeros_like(chances).scatter_(2, (chances + bias).topk(ACTIVE).indices, 1)
        bias += _BALANCE_STEP * (ACTIVE / EXPERTS - visited.mean((0, 1))).sign()
        weights, x = functional.normalize(chances * visited, 1, 2).to(logits.dtype), x.to(logits.dtype)
        return sum(map(lambda mlp, weight: mlp(x, weight), self.experts, weights.split(1, 2)), self.shared_experts(x))


class _Layer(nn.Module):
    def __init__(self, *, dense: bool = False) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(HIDDEN, EPS), nn.RMSNorm(HIDDEN, EPS)
        self.self_attn, self.mlp = _Attention(), _Mlp(4 * WIDTH) if dense else _Mixture()

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        update, loss = self.self_attn(self.input_layernorm(hidden))
        hidden = hidden + update
        return hidden + self.mlp(self.post_attention_layernorm(hidden)), loss


class _NextN(_Layer):
    def __init__(self) -> None:
        super().__init__()
        self.enorm, self.hnorm = nn.RMSNorm(HIDDEN, EPS), nn.RMSNorm(HIDDEN, EPS)
        self.eh_proj, self.shared_head = _linear(2 * HIDDEN, HIDDEN), nn.ModuleDict({"norm": nn.RMSNorm(HIDDEN, EPS)})

    def draft(self, following: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden, loss = self(self.eh_proj(torch.cat([self.enorm(following), self.hnorm(hidden)], -1)).float())
        return self.shared_head["norm"](hidden), loss


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self._blocks, self._drafts = [_Layer(dense=index == 0) for index in range(LAYERS)], [_NextN()]
        parts = {"embed_tokens": nn.Embedding(VOCAB, HIDDEN), "norm": nn.RMSNorm(HIDDEN, EPS)}
        self.model = nn.ModuleDict(parts | {"layers": nn.ModuleList([*self._blocks, *self._drafts])})
        self.lm_head = _linear(HIDDEN, VOCAB)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The losses of the next token, of the one after it, and of the indexers."""
        embedded, losses = self.model["embed_tokens"](tokens), []
        hidden = embedded[:, :-2]
        for layer in self._blocks:
            hidden, loss = layer(hidden)
            losses.append(loss)
        hidden = self.model["norm"](hidden)
        drafted, loss = self._drafts[0].draft(embedded[:, 1:-1], hidden)
        following, second = (
            functional.cross_entropy(self.lm_head(states).flatten(0, 1).float(), targets.flatten())
            for states, targets in ((hidden, tokens[:, 1:-1]), (drafted, tokens[:, 2:]))
        )
        return following, second, torch.stack([*losses, loss]).mean()
