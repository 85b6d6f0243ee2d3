"""A tiny DeepSeek-V4 with DeepSeek's names, keys and number formats, and transformers as its oracle.

The names and shapes here are those of the published checkpoints, and owe nothing to muster's declarations.
"""

import torch

from tests.support.published import LOUDNESS, Tensors, dice, load_oracle, write_checkpoint

VOCAB, HIDDEN, HEADS, WIDTH, RANK, EXPERTS, EXPERT_WIDTH, INDEX_HEADS, INDEX_WIDTH = 256, 128, 4, 32, 64, 6, 256, 32, 16
RATIOS = [0, 4, 128, 4, 0]  # the last is the MTP layer's
CONFIG = {
    "model_type": "deepseek_v4",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 4,
    "num_attention_heads": HEADS,
    "head_dim": WIDTH,
    "qk_rope_head_dim": 8,
    "q_lora_rank": RANK,
    "o_groups": 2,
    "o_lora_rank": 48,
    "compress_ratios": RATIOS,
    "index_n_heads": INDEX_HEADS,  # with few, scores of exactly zero tie
    "index_head_dim": INDEX_WIDTH,
    "index_topk": 16,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": EXPERT_WIDTH,
    "num_hash_layers": 3,  # so that a second stage has one
    "swiglu_limit": 1.0,  # low enough to clamp
    "max_position_embeddings": 4096,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256},
    "eos_token_id": None,
    "expert_dtype": "fp4",
}
WIDE = {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}  # as published, which the GPU's kernels need
DSPARK = {
    "dspark_block_size": 5,
    "dspark_noise_token_id": 7,
    "dspark_target_layer_ids": [1, 3],
    "dspark_markov_rank": 8,
}
QUANTIZATION = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Weights(Tensors):
    scale_suffix, scale_dtype = ".scale", torch.float8_e8m0fnu

    def __init__(self, has_dspark=False, is_wide=False):
        super().__init__()
        self._widths = (WIDE["head_dim"], WIDE["index_head_dim"]) if is_wide else (WIDTH, INDEX_WIDTH)
        self._plain("embed.weight", VOCAB, HIDDEN, spread=LOUDNESS)
        self._plain("head.weight", VOCAB, HIDDEN, spread=2 * HIDDEN**-0.5)
        for layer, ratio in enumerate([*RATIOS, 0, 0] if has_dspark else RATIOS):
            name = f"layers.{layer}." if layer < 4 else f"mtp.{layer - 4}."
            self._attention(name + "attn.", ratio)
            self._experts(name + "ffn.", is_hashed=layer < 3)
            for part in ("attn", "ffn"):
                self._norm(f"{name}{part}_norm", HIDDEN)
                self._mixer(f"{name}hc_{part}_", 24, 3, HIDDEN)
        for name in ("", "mtp.2." if has_dspark else "mtp.0."):
            self._norm(name + "norm", HIDDEN)
            self._mixer(name + "hc_head_", 4, 1, HIDDEN)
        if has_dspark:
            self._fp8("mtp.0.main_proj", HIDDEN, 2 * HIDDEN)
            self._norm("mtp.0.main_norm", HIDDEN)
            self._plain("mtp.2.confidence_head.proj.weight", 1, HIDDEN + 8)
            for part in ("w1", "w2"):
                self._plain(f"mtp.2.markov_head.markov_{part}.weight", VOCAB, 8, spread=0.5)
            return
        for part, plus in (("e", LOUDNESS * torch.eye(HIDDEN)), ("h", 0)):
            self._norm(f"mtp.0.{part}norm", HIDDEN)
            self._fp8(f"mtp.0.{part}_proj", HIDDEN, HIDDEN, gain=0.3, plus=plus)

    def _attention(self, name, ratio):
        width, index_width = self._widths
        self._fp8(name + "wq_a", RANK, HIDDEN)
        self._fp8(name + "wq_b", HEADS * width, RANK)
        self._fp8(name + "wkv", width, HIDDEN)
        self._fp8(name + "wo_a", 96, 2 * width)
        self._fp8(name + "wo_b", HIDDEN, 96, gain=3)
        self._norm(name + "q_norm", RANK)
        self._norm(name + "kv_norm", width)
        self._plain(name + "attn_sink", HEADS, spread=2, dtype=torch.float32)
        if ratio:
            self._compressor(name + "compressor.", ratio, width)
        if ratio == 4:
            self._compressor(name + "indexer.compressor.", ratio, index_width)
            self._fp8(name + "indexer.wq_b", INDEX_HEADS * index_width, RANK)
            self._plain(name + "indexer.weights_proj.weight", INDEX_HEADS, HIDDEN)

    def _compressor(self, name, ratio, width):
        height = 2 * width if ratio == 4 else width
        self._plain(name + "wkv.weight", height, HIDDEN)
        self._plain(name + "wgate.weight", height, HIDDEN)
        self._plain(name + "ape", ratio, height, spread=1, dtype=torch.float32)
        self._norm(name + "norm", width)

    def _experts(self, name, is_hashed):
        self._plain(name + "gate.weight", EXPERTS, HIDDEN)
        if is_hashed:
            ids = torch.rand(VOCAB, EXPERTS, generator=dice(name)).argsort(1)[:, :2].contiguous()
            self.stored[name + "gate.tid2eid"] = self.exact[name + "gate.tid2eid"] = ids
        else:
            self._plain(name + "gate.bias", EXPERTS, spread=0.1, dtype=torch.float32)
        wide = EXPERT_WIDTH, HIDDEN
        for part, shape in (("w1", wide), ("w3", wide), ("w2", wide[::-1])):
            self._fp8(f"{name}shared_experts.{part}", *shape)
            for expert in range(EXPERTS):
                self._fp4(f"{name}experts.{expert}.{part}", *shape)

    def _fp4(self, name, rows, columns):
        codes = torch.randint(16, (rows, columns), generator=dice(name))
        scale, spread = self._scales(name, codes.shape, (1, 32), -7)
        packed = (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.int8)
        self._quantized(name, packed, scale, _FP4[codes] * spread)


def write(folder, tensors, **config):
    return write_checkpoint(folder, tensors, CONFIG | config)


def oracle(folder):
    return load_oracle(folder, "AutoModelForCausalLM")


def _as_a_model(exact, folder, layers):
    """transformers has no draft layers, so it runs them as a model's own."""
    tensors = {name: exact[name] for name in ("embed.weight", "head.weight")}
    for name in (name for name in exact if name.startswith("mtp.")):
        _, layer, rest = name.split(".", 2)
        if rest.startswith(("hc_head", "norm")):
            tensors[rest] = exact[name]
        elif rest.startswith(("attn", "ffn", "hc_")):
            tensors[f"layers.{layer}.{rest}"] = exact[name]
    return oracle(write(folder, tensors, num_hidden_layers=layers, compress_ratios=[0] * layers, num_hash_layers=0))


def _normed(x, weight):
    return torch.nn.functional.rms_norm(x, [HIDDEN], weight, 1e-6)


def dspark_drafts(model, exact, folder, tokens):
    """The block's logits before their correction, and the greedy drafts after `tokens`."""
    draft, known, means = _as_a_model(exact, folder, 3), len(tokens) - 1, []
    first, second = (model.model.layers[layer] for layer in DSPARK["dspark_target_layer_ids"])

    def note(_, __, streams):
        means.append(streams.mean(2))

    with first.register_forward_hook(note), second.register_forward_hook(note):
        model(torch.tensor([tokens[:-1]]))
    joined = _normed(torch.cat(means, 2) @ exact["mtp.0.main_proj.weight"].T, exact["mtp.0.main_norm.weight"])
    mask = torch.zeros(1, 1, known + 5, known + 5)
    mask[..., : known - 128] = -torch.inf

    def masked(_, inputs, options):
        is_by_kind = isinstance(options["attention_mask"], dict)
        return inputs, options | {"attention_mask": {"sliding_attention": mask} if is_by_kind else mask}

    for layer in draft.model.layers:
        layer.input_layernorm.register_forward_hook(lambda _, __, x: torch.cat([joined, x[:, known:]], 1))
        layer.self_attn.register_forward_pre_hook(masked, with_kwargs=True)
    logits = draft(torch.tensor([tokens + [DSPARK["dspark_noise_token_id"]] * 4]), use_cache=False).logits[0, known:]
    markov_in, markov_out = (exact[f"mtp.2.markov_head.markov_{part}.weight"] for part in ("w1", "w2"))
    guesses = tokens[-1:]
    for row in logits:
        guesses.append(int((row + markov_out @ markov_in[guesses[-1]]).argmax()))
    return logits, guesses[1:]


def draft_logits(model, exact, folder, tokens, count):
    """[count, vocab] for the MTP layer's greedy drafts after `tokens`."""
    draft = _as_a_model(exact, folder, 1)

    def projected(part, x):
        return _normed(x, exact[f"mtp.0.{part}norm.weight"]) @ exact[f"mtp.0.{part}_proj.weight"].T

    def joined(_, inputs):
        return projected("e", inputs[0]) + projected("h", torch.cat(streams, 1)), *inputs[1:]

    streams, logits = [], []
    with model.model.hc_head.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0])):
        model(torch.tensor([tokens[:-1]]))
    draft.model.layers[0].register_forward_pre_hook(joined)
    draft.model.hc_head.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0][:, -1:]))
    for _ in range(count):
        logits.append(draft(torch.tensor([tokens[1:]])).logits[0, -1])
        tokens = [*tokens, int(logits[-1].argmax())]
    return torch.stack(logits)
