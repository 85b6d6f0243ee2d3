"""A tiny GLM-5.3-Flash with the published names, keys and number formats, and transformers as its oracle.

The names and shapes here owe nothing to muster's declarations.
"""

import torch

from tests.support.published import LOUDNESS, Tensors, load_oracle, write_checkpoint

_LINEAR, _SPARSE = "linear_attention", "deepseek_sparse_attention"
_MODEL, _NEXTN = "model.language_model.", "model.language_model.layers.4."
TEXT = {
    "model_type": "glm5_next_text",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "layer_types": [_LINEAR, _SPARSE] * 2,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "indexer_types": ["full"] * 4,
    "linear_attn_config": {
        "num_heads": 4,
        "head_dim": 64,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -3.0,
        "kda_layers": [0, 2],
        "full_attn_layers": [1, 3],
    },
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 0,
    "v_head_dim": 64,
    "mla_use_nope": True,
    "index_n_heads": 32,  # with few, scores of exactly zero tie
    "index_head_dim": 64,
    "index_topk": 32,
    "index_kpool": 4,
    "index_kpool_compress": True,
    "index_kpool_always_select_tail": True,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "swiglu_limit": 1.0,  # low enough to clamp
    "mhc": True,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 4096,
    "pad_token_id": None,
}
# The published widths of all that attends, with fewer heads.
WIDE = {"num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 512, "qk_nope_head_dim": 256}
WIDE |= {"v_head_dim": 256, "index_head_dim": 128, "index_topk": 2048, "hidden_size": 512}
WIDE["linear_attn_config"] = TEXT["linear_attn_config"] | {"head_dim": 128, "gate_lower_bound": -5.0}
QUANTIZATION = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_TOWER = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8, "projection_intermediate_size": 8}
_TOWER |= {"out_hidden_size": 8}


class Weights(Tensors):
    def __init__(self, **keys):
        super().__init__()
        self._keys = keys = TEXT | keys
        self._hidden = hidden = keys["hidden_size"]
        self._plain(_MODEL + "embed_tokens.weight", keys["vocab_size"], hidden, spread=LOUDNESS)
        self._plain("lm_head.weight", keys["vocab_size"], hidden, spread=2 * hidden**-0.5)
        self._plain("model.visual.blocks.0.norm1.weight", _TOWER["hidden_size"])
        self._norm(_MODEL + "norm", hidden)
        for layer, kind in enumerate([*keys["layer_types"], _SPARSE]):
            name = f"{_MODEL}layers.{layer}."
            (self._delta if kind == _LINEAR else self._sparse)(name + "self_attn.")
            if layer:
                self._experts(name + "mlp.")
            else:
                self._mlp(name + "mlp.", keys["intermediate_size"])
            for norm, mixer in (("input_layernorm", "hc_attn_"), ("post_attention_layernorm", "hc_ffn_")):
                self._norm(name + norm, hidden)
                if name != _NEXTN:
                    self._mixer(name + mixer, 24, 3, hidden, torch.bfloat16)
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            self._norm(_NEXTN + norm, hidden)
        passed_on = LOUDNESS * torch.eye(hidden, 2 * hidden)
        self._plain(_NEXTN + "eh_proj.weight", hidden, 2 * hidden, spread=0.03, mean=passed_on)

    def _delta(self, name):
        heads, width = (self._keys["linear_attn_config"][key] for key in ("num_heads", "head_dim"))
        for part in "qkv":
            self._plain(f"{name}{part}_proj.weight", heads * width, self._hidden)
            self._plain(f"{name}{part}_conv1d.weight", heads * width, 1, 4)
        for part in "fg":
            self._plain(f"{name}{part}_a_proj.weight", width, self._hidden)
            self._plain(f"{name}{part}_b_proj.weight", heads * width, width)
        self._plain(name + "b_proj.weight", heads, self._hidden)
        self._plain(name + "A_log", heads, spread=0.5, dtype=torch.float32)
        self._plain(name + "dt_bias", heads * width, spread=3, mean=-5, dtype=torch.float32)  # some remember a prompt
        self._plain(name + "o_proj.weight", self._hidden, heads * width)
        self._norm(name + "o_norm", width)

    def _sparse(self, name):
        keys, hidden = self._keys, self._hidden
        heads, rank, latent = keys["num_attention_heads"], keys["q_lora_rank"], keys["kv_lora_rank"]
        self._fp8(name + "q_a_proj", rank, hidden)
        self._fp8(name + "q_b_proj", heads * keys["qk_nope_head_dim"], rank, gain=2)
        self._fp8(name + "kv_a_proj_with_mqa", latent, hidden)
        self._plain(name + "kv_b_proj.weight", heads * (keys["qk_nope_head_dim"] + keys["v_head_dim"]), latent)
        self._fp8(name + "o_proj", hidden, heads * keys["v_head_dim"], gain=2)
        self._norm(name + "q_a_layernorm", rank)
        self._norm(name + "kv_a_layernorm", latent)
        name, heads, width = name + "indexer.", keys["index_n_heads"], keys["index_head_dim"]
        self._plain(name + "wq_b.weight", heads * width, rank)
        self._plain(name + "wk.weight", width, hidden)
        self._plain(name + "weights_proj.weight", heads, hidden)
        self._plain(name + "index_kpool_compress_gate", width, hidden)
        self._plain(name + "index_kpool_compress_ape", 4, width, spread=1)
        self._plain(name + "k_norm.bias", width, spread=0.2)
        self._norm(name + "k_norm", width)

    def _experts(self, name):
        count = self._keys["n_routed_experts"]
        self._plain(name + "gate.weight", count, self._hidden)
        self._plain(name + "gate.e_score_correction_bias", count, spread=0.1, dtype=torch.float32)
        for expert in ("shared_experts", *(f"experts.{number}" for number in range(count))):
            self._mlp(f"{name}{expert}.", self._keys["moe_intermediate_size"])

    def _mlp(self, name, width):
        self._fp8(name + "gate_proj", width, self._hidden)
        self._fp8(name + "up_proj", width, self._hidden)
        self._fp8(name + "down_proj", self._hidden, width)


def config(quantized=True, **keys):
    outer = {"model_type": "glm5_next", "text_config": TEXT | keys, "vision_config": _TOWER}
    return outer | ({"quantization_config": QUANTIZATION} if quantized else {})


def write(folder, weights, **keys):
    return write_checkpoint(folder, weights.stored, config(**keys))


def oracle(folder, exact, **keys):
    return load_oracle(write_checkpoint(folder, exact, config(False, **keys)), "AutoModelForImageTextToText")


def draft_logits(model, exact, folder, tokens, count):
    """[count, vocab] for the NextN layer's greedy drafts after `tokens`.

    transformers has no such layer, so it runs it as a model's own. One stream, read and written whole, is a residual.
    """
    hidden, first = TEXT["hidden_size"], _MODEL + "layers.0."
    tensors = {name: exact[name] for name in (_MODEL + "embed_tokens.weight", "lm_head.weight")}
    tensors |= {name.replace(_NEXTN, first): exact[name] for name in exact if name.startswith(_NEXTN)}
    tensors[_MODEL + "norm.weight"] = tensors.pop(first + "shared_head.norm.weight")
    gains, join = [tensors.pop(f"{first}{part}norm.weight") for part in "eh"], tensors.pop(first + "eh_proj.weight")
    for mixer in (first + "hc_attn_", first + "hc_ffn_"):
        tensors |= {mixer + "fn": torch.zeros(3, hidden), mixer + "scale": torch.zeros(3)}
        tensors[mixer + "base"] = torch.tensor([100.0, 0, 0])
    layers = {"layer_types": [_SPARSE], "mlp_layer_types": ["sparse"], "indexer_types": ["full"]}
    draft = oracle(folder, tensors, num_hidden_layers=1, hc_mult=1, **layers)

    states, logits = model.model.language_model(torch.tensor([tokens[:-1]])).last_hidden_state, []
    for _ in range(count):
        halves = zip((model.get_input_embeddings()(torch.tensor([tokens[1:]])), states), gains, strict=True)
        joined = torch.cat([torch.nn.functional.rms_norm(x, [hidden], gain, 1e-5) for x, gain in halves], 2) @ join.T
        state = draft.model.language_model(inputs_embeds=joined, use_cache=False).last_hidden_state[:, -1:]
        logits.append(model.lm_head(state)[0, 0])
        states, tokens = torch.cat([states, state], 1), [*tokens, int(logits[-1].argmax())]
    return torch.stack(logits)
