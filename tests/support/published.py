"""Tiny checkpoints that are written tensor by tensor, with the names and number formats of a published model."""

import json
import re
import zlib

import torch
from safetensors.torch import save_file

from muster.configs.checkpoint_files import INDEX_FILE

LOUDNESS = 3  # of the embedding beside the layers: a token then often decides the next, which a draft can know
_SEED = 2  # with which no selection in the tests is within rounding of a tie


def dice(name):
    return torch.Generator().manual_seed(zlib.crc32(name.encode(), _SEED))


class Tensors:
    """`stored` is as published, and `exact` is what that stands for in float32."""

    scale_suffix, scale_dtype = ".weight_scale_inv", torch.float32

    def __init__(self):
        self.stored, self.exact = {}, {}

    def _mixer(self, name, outputs, scales, hidden, dtype=torch.float32):
        self._plain(name + "fn", outputs, 4 * hidden, dtype=dtype)
        self._plain(name + "base", outputs, spread=0.5, dtype=torch.float32)
        self._plain(name + "scale", scales, spread=0.2, mean=0.7, dtype=torch.float32)

    def _norm(self, name, width):
        self._plain(name + ".weight", width, spread=0.1, mean=1)

    def _plain(self, name, *shape, spread=None, mean=0, dtype=torch.bfloat16):
        self.stored[name] = (mean + torch.randn(shape, generator=dice(name)) * (spread or shape[-1] ** -0.5)).to(dtype)
        self.exact[name] = self.stored[name].float()

    def _fp8(self, name, rows, columns, gain=1, plus=0):
        wanted = plus + gain * torch.randn(rows, columns, generator=dice(name)) * columns**-0.5
        scale, spread = self._scales(name, wanted.shape, (128, 128), -6)
        values = (wanted / spread).to(torch.float8_e4m3fn)
        self._quantized(name, values, scale, values.float() * spread)

    def _scales(self, name, shape, block, least):
        counts = [-(-size // side) for size, side in zip(shape, block, strict=True)]
        scale = 2.0 ** torch.randint(least, least + 3, counts, generator=dice(name + "scale"))
        return scale, torch.kron(scale, torch.ones(block))[: shape[0], : shape[1]]

    def _quantized(self, name, values, scale, exact):
        self.stored |= {name + ".weight": values, name + self.scale_suffix: scale.to(self.scale_dtype)}
        self.exact[name + ".weight"] = exact


def write_checkpoint(folder, tensors, config):
    """In one file for each layer, and one for each other tensor, so that a stage has to find its own."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    files = {name: re.match(r".*?\.\d+(?=\.)|.*", name)[0] + ".safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file, {"format": "pt"})
    (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def load_oracle(folder, auto_class):
    """transformers' model in float32. Only a tower may lack tensors."""
    import transformers

    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = getattr(transformers, auto_class).from_pretrained(folder, **options)
    assert not [name for name in loading["missing_keys"] if ".visual." not in name]
    return model.eval().requires_grad_(False)
