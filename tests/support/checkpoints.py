"""Tiny random checkpoints of every architecture, and what transformers makes of them.

Each is built once and kept in a temporary folder. Treat that folder as read-only: copy it to damage it.
None has a tokenizer or an end-of-sequence id.
"""

import copy
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import zlib
from importlib.metadata import version
from pathlib import Path

VOCAB = 256
TOPK = 16
NEW_TOKENS = 16
PROMPT_LENGTHS = (21, 56, 139)  # all past top-k; the second crosses a page edge while it decodes
FP8 = "deepseek_v32_fp8"
_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
CHANNELS = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": {"weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}},
    "kv_cache_scheme": None,
}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}
    },
}
QUANTIZED = {FP8: _BLOCKS, "qwen3_moe_fp8": _BLOCKS, "glm4_moe_fp8": CHANNELS, "kimi_k25": INT4}
IMAGE_TOKEN = 0  # no golden prompt has it
TOWER = {"hidden_size": 48, "intermediate_size": 72, "num_attention_heads": 2, "num_hidden_layers": 2}
TOWER |= {"pos_emb_height": 6, "pos_emb_width": 6}

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 4,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_LATENT = {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 32.0,
        "original_max_position_embeddings": 128,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
# With few indexer heads, scores of exactly zero tie and transformers disagrees with itself.
_SPARSE = _LATENT | {"index_head_dim": 32, "index_n_heads": 32, "index_topk": TOPK}
_GLM = _SPARSE | {
    "qk_nope_head_dim": 48,
    "v_head_dim": 64,
    "n_group": 1,
    "indexer_rope_interleave": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_QWEN3_MOE = _GROUPED | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_GLM4_MOE = _GROUPED | {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GLM4_MOE |= {"attention_bias": True, "routed_scaling_factor": 2.5}
_GRANITE = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48, "rms_norm_eps": 0.01}
_GRANITE |= {
    "embedding_multiplier": 0.5,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.3,
    "logits_scaling": 0.8,
}
_HYBRID = {key: value for key, value in _LATENT.items() if key.endswith(("_heads", "_dim", "_size", "_rank"))}
_HYBRID |= {"q_lora_rank": None, "num_experts": 8, "num_experts_per_token": 2, "rms_norm_eps": 1e-6}
_HYBRID["linear_attn_config"] = {"kda_layers": [1, 2, 4], "full_attn_layers": [3], "num_heads": 3, "head_dim": 32}
_MODELS = {
    "deepseek_v32": ("deepseek_v32", _SPARSE),
    "glm_moe_dsa": ("glm_moe_dsa", _GLM),
    "glm_moe_dsa_shared": ("glm_moe_dsa", _GLM | {"indexer_types": ["full", "shared", "shared", "full"]}),
    "deepseek_v3": ("deepseek_v3", _LATENT),
    "llama": (
        "llama",
        {"hidden_size": 144, "num_attention_heads": 9, "num_key_value_heads": 3, "rope_parameters": _LLAMA3_ROPE},
    ),
    "qwen2": ("qwen2", {"num_attention_heads": 4, "num_key_value_heads": 1, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", _GROUPED),
    "qwen3_moe": ("qwen3_moe", _QWEN3_MOE | {"mlp_only_layers": [2]}),
    "glm4_moe": ("glm4_moe", _GLM4_MOE | {"use_qk_norm": True}),
    "granitemoe": ("granitemoe", _GRANITE),
    "qwen3_moe_fp8": (
        "qwen3_moe",
        _QWEN3_MOE | {"head_dim": 128, "moe_intermediate_size": 256, "norm_topk_prob": True, "num_hidden_layers": 2},
    ),
    "glm4_moe_fp8": ("glm4_moe", _GLM4_MOE | {"num_hidden_layers": 2}),
    "kimi_k25": ("kimi_k25", _LATENT | {"model_type": "deepseek_v3", "moe_intermediate_size": 128}),
    "kimi_linear": ("kimi_linear", _HYBRID),
    # The published form: FP8 blocks, several shards with an index, a prediction layer, and the real head widths.
    FP8: (
        "deepseek_v32",
        _SPARSE
        | {
            "hidden_size": 256,
            "intermediate_size": 384,
            "moe_intermediate_size": 128,
            "num_hidden_layers": 3,
            "q_lora_rank": 128,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "index_head_dim": 128,
        },
    ),
}
NAMES = tuple(_MODELS)


def tiny_checkpoint(name: str) -> Path:
    """The folder of one of NAMES."""
    return _built(name) / name


def exact_checkpoint(name: str) -> Path:
    """The same model as transformers loads it on a CPU."""
    return _built(name) / ("dequantized" if name in QUANTIZED else name)


def oracle(name: str, folder: Path | None = None):
    """transformers' model, in float32."""
    import torch
    import transformers

    folder = folder or exact_checkpoint(name)
    return _auto(transformers, name).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def _auto(transformers, name):
    return transformers.AutoModelForImageTextToText if name == "kimi_k25" else transformers.AutoModelForCausalLM


def golden(name: str) -> list[tuple[list[int], list[int]]]:
    """Prompts, each with the NEW_TOKENS ids that transformers picks greedily in float32."""
    return [(prompt, tokens) for prompt, tokens in json.loads((_built(name) / "golden.json").read_text())]


def golden_logits(name: str):
    """transformers' logits behind those picks: [prompts, NEW_TOKENS, VOCAB]."""
    from safetensors.torch import load_file

    return load_file(_built(name) / "logits.safetensors")["logits"]


def _built(name):
    key = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    root = Path(tempfile.gettempdir()) / f"muster-tests-{os.getuid()}" / f"checkpoints-{version('transformers')}-{key}"
    root.mkdir(parents=True, exist_ok=True)
    with (root / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / name).exists():
            draft = root / f"{name}.draft"
            shutil.rmtree(draft, ignore_errors=True)
            _build(name, draft)
            draft.rename(root / name)
    return root / name


def _build(name, folder):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model_type, sizes = _MODELS[name]
    keys = copy.deepcopy(_COMMON | sizes)
    if model_type == "kimi_k25":
        keys = {"text_config": keys, "vision_config": dict(TOWER), "projection_hidden_size": TOWER["hidden_size"]}
        keys |= {"image_token_id": IMAGE_TOKEN, "video_token_id": VOCAB, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(model_type, **keys)
    with torch.no_grad():
        model = _auto(transformers, name).from_config(config).float()
        for key, tensor in model.state_dict().items():
            tensor.copy_(_weight(key, tensor.shape).bfloat16())
        exact = folder / ("dequantized" if name in QUANTIZED else name)
        model.save_pretrained(exact)
        _rename(exact / "model.safetensors")
        saved = json.loads((exact / "config.json").read_text())
        saved.pop("layer_types", None)  # versions of transformers spell its values differently
        (exact / "config.json").write_text(json.dumps(saved, indent=1))
        if name in QUANTIZED:
            _quantize(exact, folder / name, saved, QUANTIZED[name])
        _write_golden(oracle(name, exact), folder)


def _rename(file):
    """transformers saves a few of Kimi's tensors under other names than the published ones, which it reads."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(file)
    for saved, published in (
        ("language_model.model.blocks.", "language_model.model.layers."),
        ("model.mm_projector.", "mm_projector."),
        ("encoder.patch_embed.", "patch_embed."),
        *((f"block_sparse_moe.{part}_proj", f"mlp.{part}_proj") for part in ("gate", "up", "down")),
    ):
        tensors = {key.replace(saved, published): tensor.clone() for key, tensor in tensors.items()}
    save_file(tensors, file, {"format": "pt"})


def _weight(key, shape):
    """Seeded by name, so that it does not depend on how transformers initialises a module."""
    import torch

    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(key.encode())))
    if key.endswith("bias"):
        return 0.1 * noise
    if "A_log" in key:  # from heads that remember a whole prompt to heads that forget at once
        return torch.linspace(-5, 4, noise.numel()).view(shape)
    if "patch_embed.proj" in key:
        return noise * noise[0].numel() ** -0.5
    if key == "model.norm.weight":  # of either sign, or a model with tied embeddings would only echo its input
        return noise
    if len(shape) == 1:
        return 1 + 0.1 * noise
    if "embed_tokens" in key:
        return noise
    if "lm_head" in key:
        return 2 * noise * shape[-1] ** -0.5
    return noise * shape[-1] ** -0.5 * (0.5 if "o_proj" in key or "down_proj" in key else 1)


def _quantize(exact, folder, config, scheme):
    """Writes the quantised form into `folder`, and rounds the weights in `exact` to what that form stands for."""
    import torch
    from safetensors.torch import load_file, save_file

    weights, stored = load_file(exact / "model.safetensors"), {}
    for key, weight in weights.items():
        if scheme is INT4:
            stored |= _packed(key, weight) if ".experts." in key else {key: weight.bfloat16()}
            continue
        if weight.ndim == 1 or any(part in key for part in ("embed_tokens", "lm_head", "mlp.gate.", "weights_proj")):
            stored[key] = weight.bfloat16() if weight.ndim == 2 else weight
            continue
        block, suffix = ((128, 128), "scale_inv") if scheme is _BLOCKS else ((1, weight.shape[1]), "scale")
        scale = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
        # Unequal scales, so that taking a neighbour's is far from harmless.
        scale *= 1 + 3 * torch.rand(scale.shape, generator=torch.Generator().manual_seed(zlib.crc32(key.encode())))
        spread = torch.kron(scale, torch.ones(block))[: weight.shape[0], : weight.shape[1]]
        stored[key], stored[f"{key}_{suffix}"] = (weight / spread).to(torch.float8_e4m3fn), scale
        weights[key] = stored[key].float() * spread
    if config["model_type"] not in ("qwen3_moe", "kimi_k25"):
        config = config | {"num_nextn_predict_layers": 1}
        stored[f"model.layers.{config['num_hidden_layers']}.eh_proj.weight"] = torch.full((8, 8), torch.nan)

    folder.mkdir()
    files = {key: f"model-{1 + i % 3:05}-of-00003.safetensors" for i, key in enumerate(sorted(stored))}
    for file in set(files.values()):
        save_file({key: stored[key].contiguous() for key in stored if files[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    published = config | {"quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(published, indent=1))
    save_file({key: weight.clone() for key, weight in weights.items()}, exact / "rounded", {"format": "pt"})
    (exact / "rounded").replace(exact / "model.safetensors")


def _packed(key, weight):
    """compressed-tensors' three tensors for it. Rounds `weight` to what they stand for."""
    import torch

    groups = weight.view(len(weight), -1, 32)
    scale = (groups.abs().amax(2) / 7.5).bfloat16()
    levels = (groups / scale[..., None]).round().clamp(-8, 7)
    groups.copy_(levels * scale[..., None])
    words = ((levels.long() + 8).view(len(weight), -1, 8) << torch.arange(0, 32, 4)).sum(2).int()
    return {f"{key}_packed": words, f"{key}_scale": scale, f"{key}_shape": torch.tensor(weight.shape).int()}


def _write_golden(model, folder):
    """Of a few random prompts of each length, keeps the one whose closest greedy decision is the clearest."""
    import torch
    from safetensors.torch import save_file

    cases, logits = [], []
    for length in PROMPT_LENGTHS:
        prompts = torch.randint(1, VOCAB, (4, length), generator=torch.Generator().manual_seed(length))
        out = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            max_new_tokens=NEW_TOKENS,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        scores = torch.stack(out.logits, dim=1)
        margins = -scores.topk(2).values.diff().amax((1, 2))
        margins[(out.sequences == getattr(model.config, "image_token_id", -1)).any(1)] = 0
        best = int(margins.argmax())
        assert margins[best] > 2e-3, f"no prompt of {length} tokens has a safe margin"
        cases.append((prompts[best].tolist(), out.sequences[best, length:].tolist()))
        logits.append(scores[best])
    (folder / "golden.json").write_text(json.dumps(cases))
    save_file({"logits": torch.stack(logits)}, folder / "logits.safetensors")
