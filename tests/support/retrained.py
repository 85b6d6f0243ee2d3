"""Other weights for a tiny checkpoint, and what transformers makes of them."""

import shutil
import zlib

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import NEW_TOKENS, tiny_checkpoint


def tensors_in(folder):
    return {key: value for file in sorted(folder.glob("model*.safetensors")) for key, value in load_file(file).items()}


def retrained(name, folder, edit=lambda tensors: None):
    """A copy in which every tensor differs. Quantised values stay, and their scales change."""
    shutil.copytree(tiny_checkpoint(name), folder)
    tensors = tensors_in(folder)
    for key, tensor in tensors.items():
        if tensor.dtype not in (torch.float8_e4m3fn, torch.int32):
            noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(zlib.crc32(key.encode())))
            tensors[key] = (tensor * (1 + 0.4 * noise)).to(tensor.dtype)
    edit(tensors)
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def by_transformers(folder, prompt, count=NEW_TOKENS):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    ids = torch.tensor([prompt])  # without a mask, a 0 in it would be taken for padding
    tokens = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count, pad_token_id=0
    )
    return tokens[0, len(prompt) :].tolist()
