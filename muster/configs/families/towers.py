"""The vision towers, by the `model_type` of the config.json that has one as its `vision_config`."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from muster.configs.families.keys import Depth, Fixed, Positive, Size, SizeOrZero, convert, require
from muster.configs.geometry import Vision
from muster.errors import ModelError

# How many patches an image keeps, and the projector's names.
_TOWERS = {
    "kimi_vl": (4096, "multi_modal_projector", ("pre_norm", "linear_1", "linear_2")),
    "kimi_k25": (16384, "mm_projector", ("pre_norm", "proj.0", "proj.2")),
}


class _MoonVit(msgspec.Struct):
    fixed: ClassVar[Fixed] = {
        "hidden_act": ("gelu_pytorch_tanh",),
        "projector_hidden_act": ("gelu",),
        "mm_projector_type": ("patchmerger",),
        "merge_type": ("sd2_tpool",),
        "pos_emb_type": ("divided_fixed",),
    }
    renamed: ClassVar[Mapping[str, str]] = {
        "vt_hidden_size": "hidden_size",
        "vt_intermediate_size": "intermediate_size",
        "vt_num_attention_heads": "num_attention_heads",
        "vt_num_hidden_layers": "num_hidden_layers",
        "init_pos_emb_height": "pos_emb_height",
        "init_pos_emb_width": "pos_emb_width",
        "projector_ln_eps": "projection_layer_norm_eps",
        "media_placeholder_token_id": "image_token_id",
    }

    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_attention_heads: Size = 16
    num_hidden_layers: Depth = 27
    patch_size: Size = 14
    merge_kernel_size: tuple[Size, Size] = (2, 2)
    pos_emb_height: Size = 64
    pos_emb_width: Size = 64
    projection_layer_norm_eps: Positive = 1e-5
    image_token_id: SizeOrZero = 163605


def tower_of(config: Mapping[str, Any]) -> Vision | None:
    """None for a model that has none, or one that muster does not know: it then serves text alone."""
    given, kind = config.get("vision_config"), str(config.get("model_type"))
    if kind not in _TOWERS or not isinstance(given, Mapping):
        return None
    require(given, _MoonVit.fixed)
    outer = ("media_placeholder_token_id", "image_token_id", "projection_layer_norm_eps")
    keys = convert({**{name: config[name] for name in outer if name in config}, **given}, _MoonVit)
    if len(set(keys.merge_kernel_size)) > 1:
        raise ModelError(f"merge_kernel_size={list(keys.merge_kernel_size)} is not supported; it must be a square")
    if keys.hidden_size % (4 * keys.num_attention_heads):
        raise ModelError("the vision tower's heads must have a width that is a multiple of 4, for its rope")
    most_patches, module, (norm, first, second) = _TOWERS[kind]
    return Vision(
        layers=keys.num_hidden_layers,
        hidden=keys.hidden_size,
        heads=keys.num_attention_heads,
        mlp_width=keys.intermediate_size,
        patch=keys.patch_size,
        merge=keys.merge_kernel_size[0],
        position_grid=(keys.pos_emb_height, keys.pos_emb_width),
        most_patches=most_patches,
        projector=(f"{module}.{norm}", f"{module}.{first}", f"{module}.{second}"),
        projector_eps=keys.projection_layer_norm_eps,
        token=keys.image_token_id,
    )
