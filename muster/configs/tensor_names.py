"""From the names and shapes that transformers gives a model's tensors, in memory or saved, to the published ones.

DeepSeek-V4 and GLM-5.3-Flash are published with names of other patterns, so all of their forms are read by those of the
other families.
"""

import re
from collections.abc import Callable

from muster.configs.geometry import CompressedAttention, Geometry

Shape = tuple[int, ...]

_BLOCK = r"vision_tower.encoder.blocks.\1"
_WRAPPED = (  # a language model beside a tower
    (r"^language_model\.model\.blocks\.", "language_model.model.layers."),
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
    (r"^model\.vision_tower\.layers\.(\d+)\.(norm|mlp\.fc)1\.", rf"{_BLOCK}.\g<2>0."),
    (r"^model\.vision_tower\.layers\.(\d+)\.(norm|mlp\.fc)2\.", rf"{_BLOCK}.\g<2>1."),
    (r"^model\.vision_tower\.layers\.(\d+)\.attn\.proj\.", rf"{_BLOCK}.wo."),
    (r"^model\.vision_tower\.layers\.(\d+)\.attn\.([qkv])_proj\.", rf"{_BLOCK}.w\2."),
    (r"^model\.vision_tower\.final_layernorm\.", "vision_tower.encoder.final_layernorm."),
    (r"^model\.vision_tower\.patch_embed\.pos_emb\.position_embeddings", "vision_tower.patch_embed.pos_emb.weight"),
    (r"^(model\.vision_tower|vision_tower\.encoder)\.patch_embed\.", "vision_tower.patch_embed."),
    (r"^model\.mm_projector\.in_proj\.", "mm_projector.proj.0."),
    (r"^model\.mm_projector\.out_proj\.", "mm_projector.proj.2."),
    (r"^model\.mm_projector\.", "mm_projector."),
)
_STACKED = (
    (r"\.router\.weight$", ".router.layer.weight"),
    (r"\.experts\.gate_up_proj$", ".input_linear.weight"),
    (r"\.experts\.down_proj$", ".output_linear.weight"),
)
_MIXTRAL = (
    (r"\.block_sparse_moe\.(gate|up|down)_proj\.", r".mlp.\1_proj."),  # of a dense layer
    (r"\.mlp\.(experts|shared_experts|gate)\.", r".block_sparse_moe.\1."),
)
_DELTA = ((r"\.forget_gate\.", "."),)
_STREAMS = ((r"\.hc_(attn|ffn)_", r".\1_hc."),)
_GLM5_NEXT = (
    (r"^model\.language_model\.", "model."),
    (r"\.index_kpool_compress_gate$", r"\g<0>.weight"),
    *_STREAMS,
)
_V4_PARTS = {
    "attn": "self_attn",
    "ffn": "mlp",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "q_norm": "q_a_norm",
    "wkv": "kv_proj",
    "wgate": "gate_proj",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "attn_sink": "sinks",
    "ape": "position_bias",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
_V4 = (
    (r"^(model\.)?embed\.", "model.embed_tokens."),
    (r"^head\.", "lm_head."),
    (r"^(?=layers\.|norm\.|hc_head)", "model."),
    (r"(?<!_hc)\.scale$", ".weight_scale_inv"),
    *_STREAMS,
    (r"\.hc_head_", ".hc_head.hc_"),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
    (r"\.self_attn\.indexer\.(compressor\.)?", ".self_attn.compressor.indexer."),
    (r"\.indexer\.weights_proj\.", ".indexer.scorer.weights_proj."),
    (r"\.(self_attn|compressor|indexer)\.norm\.", r".\1.kv_norm."),
)
_PACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_scale|_scale_inv)?")
_JOINED_TAPS = ".self_attn.conv1d.weight"


class Publisher:
    def __init__(self, geometry: Geometry) -> None:
        self._experts = experts = geometry.experts
        rules: list[tuple[str, str]] = []
        if geometry.weight_prefix:
            rules += _WRAPPED
        if experts and experts.stacked:
            rules += _STACKED
        if experts and experts.mixtral_names:
            rules += _MIXTRAL
        if geometry.delta:
            rules += _DELTA
        if geometry.model_type == "glm5_next":
            rules += _GLM5_NEXT
        self._parts: dict[str, str] = {}  # other words for those between a name's dots
        if isinstance(geometry.attention, CompressedAttention):
            self._parts = _V4_PARTS
            if geometry.has_nextn:
                rules.append((r"^mtp\.0\.", f"model.layers.{geometry.layers}."))
            rules += _V4
        self._rules = [(re.compile(pattern), meant) for pattern, meant in rules]

    def pieces(self, name: str, shape: Shape) -> tuple[list[str], Shape]:
        """The published tensors that follow each other in this one's memory, and the shape of each."""
        if self._parts:
            name = ".".join(self._parts.get(part, part) for part in name.split("."))
        for pattern, meant in self._rules:
            if pattern.search(name):  # which most names fail, far sooner than `sub` returns
                name = pattern.sub(meant, name)
        if len(shape) != 3:
            return [name], shape
        if name.endswith(_JOINED_TAPS) and shape[0] % 3 == 0:
            return [name.replace("conv1d", f"{part}_conv1d") for part in "qkv"], (shape[0] // 3, *shape[1:])
        if (experts := self._experts) and (found := _PACKED_EXPERTS.fullmatch(name)):
            gate, up, down = ("w1", "w3", "w2") if experts.mixtral_names else ("gate_proj", "up_proj", "down_proj")
            parts, suffix = (gate, up) if found[2] == "gate_up" else (down,), found[3] or ""
            if shape[0] == experts.routed and shape[1] % len(parts) == 0:
                names = [f"{found[1]}.{expert}.{part}.weight{suffix}" for expert in range(shape[0]) for part in parts]
                return names, (shape[1] // len(parts), shape[2])
        return [name], shape


def thirds_of(name: str, is_there: Callable[[str], bool]) -> list[str]:
    """The tower's queries, keys and values, where they stand in for the tensor `name` that joins them. Else none."""
    if ".wqkv." not in name or is_there(name):
        return []
    thirds = [name.replace(".wqkv.", f".w{part}.") for part in "qkv"]
    return thirds if all(map(is_there, thirds)) else []
