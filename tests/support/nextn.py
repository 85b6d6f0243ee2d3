"""Tiny checkpoints with a NextN layer whose drafts are often right, and transformers as the oracle for that layer."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import tiny_checkpoint

_COPIED, _NEXTN = 3, "model.layers.4"
_LOUDNESS = 6  # of the embedding beside the layers: a token then mostly decides the next, which a draft can know


def _turned(tensor):
    """Makes another layer out of a copy."""
    return -tensor if tensor.ndim > 1 else tensor.clone()


def with_nextn(name, folder):
    """Writes a float32 model of `tiny_checkpoint` into `folder`, with that layer."""
    weights, dice = load_file(tiny_checkpoint(name) / "model.safetensors"), torch.Generator().manual_seed(0)
    hidden = len(weights["model.norm.weight"])
    for key in [key for key in weights if key.startswith(f"model.layers.{_COPIED}.")]:
        weights[key.replace(f"model.layers.{_COPIED}", _NEXTN)] = _turned(weights[key])
    weights["model.embed_tokens.weight"] *= _LOUDNESS
    for norm, near in (("enorm", 1), ("hnorm", 1), ("shared_head.norm", weights["model.norm.weight"])):
        weights[f"{_NEXTN}.{norm}.weight"] = near * (1 + 0.05 * torch.randn(hidden, generator=dice))
    noise = 0.03 * torch.randn(hidden, 2 * hidden, generator=dice)
    weights[f"{_NEXTN}.eh_proj.weight"] = _LOUDNESS * torch.eye(hidden, 2 * hidden) + noise
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    shutil.copy(tiny_checkpoint(name) / "config.json", folder)
    return folder


def make_draftable(stage):
    """The same for a stage with seeded weights. It changes them in place, so graphs stay valid."""
    stage._embedding *= _LOUDNESS
    if nextn := getattr(stage, "_nextn", None):
        nextn.join.values.diagonal().add_(_LOUDNESS)
        nextn.norm.copy_(stage._norm)


class Oracle:
    def __init__(self, folder):
        import transformers
        from transformers.modeling_layers import MtpModel

        self._model = model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        config = model.config
        config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
        config.mtp_layer_types = (getattr(config, "layer_types", None) or [None])[-1:]
        self._draft = MtpModel(model, 1).eval()
        self._cache = lambda: transformers.DynamicCache(config=self._draft.config)

        weights, (layer,) = load_file(folder / "model.safetensors"), self._draft.layers
        ours = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "shared_head.norm"}
        layer.load_state_dict(
            {f"{theirs}.weight": weights[f"{_NEXTN}.{name}.weight"] for theirs, name in ours.items()}
            | {f"mtp_block.{key}": _turned(value) for key, value in model.model.layers[_COPIED].state_dict().items()}
        )
        layer.mtp_block.register_forward_hook(lambda _, __, out: out[0] if isinstance(out, tuple) else out)

    @torch.no_grad()
    def draft_logits(self, tokens, count):
        """[count, vocab]: for each of the greedy drafts that follow `tokens`, computed afresh with no cache kept."""
        tokens, logits = torch.tensor([tokens]), []
        hidden = self._model.model(tokens[:, :-1]).last_hidden_state
        for _ in range(count):
            positions = torch.arange(hidden.shape[1])[None]
            state = self._draft.forward_layer(0, hidden, positions, self._cache(), input_ids=tokens[:, 1:])[:, -1:]
            logits.append(self._model.lm_head(state)[0, 0])
            hidden, tokens = torch.cat([hidden, state], 1), torch.cat([tokens, logits[-1].argmax().view(1, 1)], 1)
        return torch.stack(logits)
