"""From a Hugging Face config.json to a Geometry."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from muster.configs.families import FAMILIES
from muster.configs.families.base import Family
from muster.configs.families.keys import TokenIds, convert, ids, require
from muster.configs.families.towers import tower_of
from muster.configs.geometry import Geometry
from muster.configs.quantization import foreign_weights, with_quantization
from muster.errors import ModelError

MAX_CONFIG_BYTES = 16 * 2**20  # the skip lists of quantised checkpoints run to megabytes
_MODELOPT_FILE, _GPTQ_FILE = "hf_quant_config.json", "quantize_config.json"
OPTIONAL_FILES = ("generation_config.json", _MODELOPT_FILE, _GPTQ_FILE)  # that `read_geometry` reads

_UNNAMED_TEXT_MODELS = {"kimi_vl": "deepseek_v3", "kimi_k25": "kimi_k2"}  # if their text_config has no model_type
_TEXT_MODELS = {"glm5_next_text": "glm5_next"}  # whose family has the name of the whole model


class _EndKeys(msgspec.Struct):
    eos_token_id: TokenIds = None


class UnsupportedWeights(ModelError):
    """All but the quantisation could be read, and is in `geometry`."""

    def __init__(self, message: str, geometry: Geometry) -> None:
        super().__init__(message)
        self.geometry = geometry


def read_geometry(folder: Path) -> Geometry:
    """The geometry of the checkpoint in `folder`, with the end tokens of its generation_config.json added."""
    path, generation_path = folder / "config.json", folder / "generation_config.json"
    config = _read_json(path)
    geometry = parse_geometry(config, str(path))
    if geometry.scale_block is None:
        _refuse_quantizers_files(folder, geometry)
    if not generation_path.exists():
        return geometry
    generation = _read_json(generation_path)
    try:
        added = ids(convert(generation, _EndKeys).eos_token_id)
    except ModelError as error:
        raise ModelError(f"{generation_path}: {error}") from None
    if not added:
        return geometry
    # A family's default end token is only a guess, and gives way to one that the checkpoint states.
    stated = geometry.eos_ids if "eos_token_id" in _text_config(config) else ()
    return replace(geometry, eos_ids=tuple(dict.fromkeys(stated + added)))


def parse_geometry(config: Mapping[str, Any], source: str) -> Geometry:
    """The geometry that a config.json describes. `source` names it in errors."""
    try:
        text = _text_config(config)
        name = text.get("model_type")
        family = _family(name := _TEXT_MODELS.get(str(name), name))
        require(text, family.fixed)
        prefix = "" if text is config else family.nested_prefix
        geometry = replace(
            convert({**text, "model_type": name}, family).geometry(), weight_prefix=prefix, vision=tower_of(config)
        )
    except ModelError as error:
        raise ModelError(f"{source}: {error}") from None
    return _quantized(geometry, text.get("quantization_config") or text.get("compression_config"), source)


def _quantized(geometry: Geometry, keys: object, source: str) -> Geometry:
    try:
        return with_quantization(geometry, keys)
    except ModelError as error:
        raise UnsupportedWeights(f"{source}: {error}", replace(geometry, foreign=foreign_weights(keys))) from None


def _refuse_quantizers_files(folder: Path, geometry: Geometry) -> None:
    """Some quantisers leave config.json as it was."""
    if (path := folder / _MODELOPT_FILE).exists():
        keys = (given := _read_json(path)).get("quantization", given)
        if isinstance(keys, Mapping) and keys.get("quant_algo"):  # which is null if only the cache is quantised
            _quantized(geometry, keys, str(path))
    if (path := folder / _GPTQ_FILE).exists():
        _quantized(geometry, {"quant_method": "gptq"} | _read_json(path), str(path))


def _family(name: object) -> type[Family]:
    if isinstance(name, str) and name in FAMILIES:
        return FAMILIES[name]
    found = f"the architecture {name!r} is not supported" if name else "there is no model_type"
    raise ModelError(f"{found}; muster runs {', '.join(FAMILIES)}. For another, try --engine sglang or --engine vllm")


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's keys: `config` itself, or its text_config with what that inherits."""
    nested = config.get("text_config")
    if nested is None:
        return config
    if not isinstance(nested, Mapping):
        raise ModelError("text_config must be an object")
    outer_type = str(config.get("model_type"))
    inherited = {
        key: config[key]
        for key in ("quantization_config", "eos_token_id", "tie_word_embeddings")
        if config.get(key) is not None and nested.get(key) is None
    }
    return {
        **nested,
        **inherited,
        "model_type": nested.get("model_type") or _UNNAMED_TEXT_MODELS.get(outer_type, outer_type),
    }


def _read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except FileNotFoundError:
        raise ModelError(f"{path.parent} has no {path.name}, so it is not a Hugging Face checkpoint") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise ModelError(f"{path} is larger than {MAX_CONFIG_BYTES // 2**20} MiB, which no model's config is")
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}); fetch it again") from None
    if not isinstance(config, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return config
