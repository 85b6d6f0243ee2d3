"""The `quantization_config` of a config.json, or what a quantiser has written in its place."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from muster.configs.families.keys import convert, require
from muster.configs.geometry import ForeignWeights, Geometry
from muster.errors import ModelError

FP8_BLOCK = 128
_MODELOPT_BITS = {"NVFP4": 4.5, "FP8": 8.0}  # NVFP4 has one FP8 scale for 16 weights

_SUPPORTED = (
    f"muster loads unquantised weights, FP8 in blocks of {FP8_BLOCK} x {FP8_BLOCK}, "
    "and compressed-tensors' FP8 by channel and symmetric INT4 in groups of 32, 64 or 128"
)
_ELSEWHERE = "For another, try --engine sglang or --engine vllm"


class _Weights(msgspec.Struct, frozen=True):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    block_structure: tuple[int, ...] | None = None
    group_size: int | None = None
    actorder: str | bool | None = None

    def __str__(self) -> str:
        size = self.group_size or " x ".join(map(str, self.block_structure or ()))
        scheme = f"{self.type}{self.num_bits} by {self.strategy}" + (f" of {size}" if size else "")
        return scheme if self.symmetric else f"asymmetric {scheme}"


class _Group(msgspec.Struct):
    weights: _Weights = _Weights()


class _Compressed(msgspec.Struct):
    config_groups: dict[str, _Group] = {}
    sparsity_config: dict[str, Any] | None = None


class _ModelOpt(msgspec.Struct):
    """NVIDIA's quantiser."""

    quant_algo: str
    exclude_modules: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()  # its name in a config.json


def foreign_weights(keys: object) -> ForeignWeights | None:
    """Of a quantisation that `with_quantization` refuses, if its size is known."""
    try:
        given = msgspec.convert(keys, _ModelOpt)
    except msgspec.ValidationError:
        return None
    if bits := _MODELOPT_BITS.get(given.quant_algo):
        return ForeignWeights(name=given.quant_algo, bits=bits, excluded=given.exclude_modules + given.ignore)
    return None


def with_quantization(geometry: Geometry, keys: object) -> Geometry:
    if not keys:
        return geometry
    if isinstance(keys, Mapping) and (algorithm := keys.get("quant_algo")):
        raise ModelError(f"ModelOpt's quantisation {algorithm!r} is not supported; {_SUPPORTED}. {_ELSEWHERE}")
    method = keys.get("quant_method") if isinstance(keys, Mapping) else keys
    if method not in ("fp8", "compressed-tensors") or not isinstance(keys, Mapping):
        raise ModelError(f"the quantisation {method!r} is not supported; {_SUPPORTED}. {_ELSEWHERE}")
    if method == "compressed-tensors":
        return _compressed(replace(geometry, compressed_tensors=True), keys)
    if (block := keys.get("weight_block_size")) not in ([FP8_BLOCK] * 2, (FP8_BLOCK,) * 2):
        raise ModelError(f"FP8 with weight_block_size={block} is not supported; {_SUPPORTED}")
    require(keys, {"fmt": ("e4m3",), "activation_scheme": ("dynamic",)})
    return replace(geometry, fp8_block=FP8_BLOCK)


def _compressed(geometry: Geometry, keys: Mapping[str, Any]) -> Geometry:
    require(keys, {"transform_config": (None, {})})
    given = convert(keys, _Compressed)
    if (form := (given.sparsity_config or {}).get("format", "dense")) != "dense":
        raise ModelError(f"weights that are stored as {form!r} (sparsity_config) are not supported; {_SUPPORTED}")
    weights = [group.weights for group in given.config_groups.values()]
    if any(str(each.actorder).lower() not in ("none", "false", "weight", "static") for each in weights):
        raise ModelError(f"weights whose columns are reordered (actorder) are not supported; {_SUPPORTED}")
    schemes = {replace(each, actorder=None) for each in weights}
    match list(schemes):
        case [_Weights(8, "float", True, "channel")]:
            return geometry
        case [_Weights(8, "float", True, "block", block)] if block == (FP8_BLOCK, FP8_BLOCK):
            return replace(geometry, fp8_block=FP8_BLOCK)
        case [_Weights(4, "int", True, "group", group_size=32 | 64 | 128 as group)]:
            require(keys, {"format": ("pack-quantized",)})
            return replace(geometry, int4_group=group)
    found = " and ".join(sorted(map(str, schemes))) or "no scheme"
    raise ModelError(f"the quantisation 'compressed-tensors' with {found} is not supported; {_SUPPORTED}")
