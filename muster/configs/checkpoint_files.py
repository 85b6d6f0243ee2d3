"""Where each tensor of a safetensors checkpoint lies, read from headers and sizes alone. Loads without torch."""

import math
import operator
import re
from collections.abc import Callable, Collection
from itertools import accumulate
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from muster.configs.geometry import CompressedAttention, Geometry
from muster.configs.tensor_names import Publisher
from muster.errors import ModelError

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
PACKED, PER_WORD = "_packed", 8  # after an INT4 matrix's name; its values in each int32
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
# The formats that a weight may have.
ITEM_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "I64": 8, "I32": 4, "I8": 1}
TORCH_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "I64": "int64",
    "I32": "int32",
    "I8": "int8",
}
EXPERT_IDS = ".tid2eid"  # ends the name of a hashed layer's table

_FLOATS = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E8M0")
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_LFS_POINTER = b"version https://git-lfs"
_LAYER = re.compile(r"(?:^|model\.)(?:layers|blocks)\.(\d+)\.")
_TOWER = re.compile(r"(model\.)?(vision_tower|visual|(multi_modal|mm)_projector)\.")
# What the config defines, and scales of activations, which are found as it runs.
_NEEDLESS = re.compile(r"(rotary_emb\.(inv_freq|(cos|sin)_cached)|\.(input|k|v)_scale|\.weight_shape)$")

_Size = Annotated[int, msgspec.Meta(ge=0)]


class StoredTensor(NamedTuple):
    path: Path
    offset: int  # of its first byte in the file
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


class Stages(NamedTuple):
    """Some pipeline stages of a model. They need only the files that hold their tensors."""

    layers: frozenset[int]
    embedding: bool
    head: bool
    last: bool
    tower: bool

    @classmethod
    def of(cls, geometry: Geometry, layers: Collection[int] | None) -> "Stages | None":
        """None stands for the whole model, in both. Layer number `geometry.layers` is the NextN layer."""
        if layers is None or set(layers) >= set(range(geometry.layers)):
            return None
        first, last, tied = 0 in layers, geometry.layers - 1 in layers, geometry.tied_embeddings
        embedding = first or (last and tied) or geometry.layers in layers
        head = last or (first and tied)  # a tied pair may have either name
        return cls(frozenset(layers), embedding, head, last, first and geometry.vision is not None)

    def need(self, tensor: str) -> bool:
        if (layer := layer_of(tensor)) is not None:
            return layer in self.layers
        if is_of_tower(tensor):
            return self.tower
        if EMBEDDING in tensor or tensor.removeprefix("model.") == "embed.weight":
            return self.embedding
        return self.head if HEAD in tensor else self.last


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def scale_suffix(geometry: Geometry) -> str:
    return "_scale" if geometry.compressed_tensors else "_scale_inv"


def is_of_tower(tensor: str) -> bool:
    return bool(_TOWER.match(tensor))


def is_needless(geometry: Geometry, tensor: str) -> bool:
    """Whether it may go unread. A NextN layer does, without speculation."""
    if geometry.has_nextn and layer_of(tensor) == geometry.layers:
        return True
    if geometry.dspark and tensor.startswith("mtp."):
        return True
    return bool(_NEEDLESS.search(tensor)) or (geometry.vision is None and is_of_tower(tensor))


def is_fp4(geometry: Geometry, tensor: str) -> bool:
    """Whether the matrix is MXFP4, if it is quantised."""
    return geometry.fp4_experts and ".experts." in tensor


def stored_name(geometry: Geometry, tensor: str) -> str:
    return tensor if is_of_tower(tensor) else geometry.weight_prefix + tensor


def folds_into(stored: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether joining neighbouring axes gives `shape`. So a stack of matrices is read as one, with all their rows."""
    edges = {*accumulate(stored, operator.mul)}
    return math.prod(stored) == math.prod(shape) and edges.issuperset(accumulate(shape, operator.mul))


def dtypes_for(geometry: Geometry, tensor: str) -> tuple[str, ...]:
    """Those that it may have."""
    if tensor.endswith(PACKED):
        return ("I32",)
    if tensor.endswith(EXPERT_IDS):
        return "I64", "I32"
    return (*_FLOATS, "I8") if is_fp4(geometry, tensor) and tensor.endswith(".weight") else _FLOATS


def is_quantized(geometry: Geometry, name: str, dtype_of: Callable[[str], str | None]) -> bool:
    """Of the matrix `name`, where `dtype_of` gives None for a tensor that is not there."""
    dtype = dtype_of(name)
    if dtype == "F8_E4M3" and not geometry.is_fp8:
        raise ModelError(f"{name} is FP8, but config.json has no quantization_config for that")
    if is_fp4(geometry, name):
        if dtype == "F8_E4M3":
            raise ModelError(f"{name} is FP8, but config.json has expert_dtype 'fp4'")
        return dtype == "I8"
    if dtype == "I8" and isinstance(geometry.attention, CompressedAttention) and ".experts." in name:
        raise ModelError(f"{name} is MXFP4, for which config.json needs expert_dtype 'fp4' and an FP8 quant_method")
    return dtype_of(name + PACKED) is not None if geometry.int4_group else dtype == "F8_E4M3"


def layer_of(tensor: str) -> int | None:
    return int(found[1]) if (found := _LAYER.search(tensor)) else None


def check_checkpoint(folder: Path, stages: Stages | None = None) -> list[str]:
    """What is wrong with the weight files in `folder`, one sentence for each. Empty if nothing is."""
    return _survey(folder, stages)[1]


def locate_tensors(folder: Path, stages: Stages | None = None) -> dict[str, StoredTensor]:
    """Every tensor in the files that `stages` need. Raises ModelError if `check_checkpoint` would find a problem."""
    tensors, problems = _survey(folder, stages)
    if problems:
        raise ModelError(problems[0] + (f" (and {len(problems) - 1} more problems)" if problems[1:] else ""))
    return tensors


def as_published(geometry: Geometry, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    publisher, published = Publisher(geometry), {}
    for name, stored in tensors.items():
        names, shape = publisher.pieces(name, stored.shape)
        size = math.prod(shape) * ITEM_BYTES.get(stored.dtype, 0)  # one of another dtype is never read
        for place, piece in enumerate(names):
            published[piece] = StoredTensor(stored.path, stored.offset + place * size, stored.dtype, shape)
    return published


def read_index(index: Path, stages: Stages | None) -> dict[str, list[str]]:
    """The files that `stages` need, in order, each with the tensors that the index places in it."""
    text = index.read_bytes().removeprefix(b"\xef\xbb\xbf")
    if text.startswith(_LFS_POINTER):
        raise ModelError(f"{index} is a Git LFS pointer; run `git lfs pull` in its folder")
    try:
        weight_map = msgspec.json.decode(text, type=_Index).weight_map
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ModelError(f"{index} is damaged ({error}); download it again") from None
    shards: dict[str, list[str]] = {}
    for name, file in weight_map.items():
        shards.setdefault(file, []).append(name)
    if not shards:
        raise ModelError(f"{index} lists no tensors; download it again")
    if outside := [file for file in shards if Path(file).is_absolute() or ".." in Path(file).parts]:
        raise ModelError(f"{index} names {outside[0]}, which is outside the model folder")
    return {file: shards[file] for file in sorted(shards) if stages is None or any(map(stages.need, shards[file]))}


def _survey(folder: Path, stages: Stages | None) -> tuple[dict[str, StoredTensor], list[str]]:
    try:
        shards = _shards(folder, stages)
    except ModelError as error:
        return {}, [str(error)]
    except OSError as error:
        return {}, [f"{error.filename or folder} cannot be read: {error.strerror}"]
    tensors: dict[str, StoredTensor] = {}
    problems = []
    for path, listed in shards.items():
        try:
            held = _read_header(path)
        except ModelError as error:
            problems.append(f"{path} {error}")
        except OSError as error:
            problems.append(f"{path} cannot be read: {error.strerror}")
        else:
            if absent := [name for name in listed if name not in held]:
                problems.append(f"{path} lacks {absent[0]}, which the index places there; download both again")
            tensors |= {name: held[name] for name in listed or held if name in held}
    return tensors, problems


def _shards(folder: Path, stages: Stages | None) -> dict[Path, list[str]]:
    """The weight files, each with the tensors that an index places in it."""
    if not folder.is_dir():
        raise ModelError(f"the model folder {folder} {'is a file' if folder.exists() else 'does not exist'}")
    if (folder / SINGLE_FILE).exists():  # transformers, too, prefers it to an index that was left beside it
        return {folder / SINGLE_FILE: []}
    index = folder / INDEX_FILE
    if index.exists():
        return {folder / file: names for file, names in read_index(index, stages).items()}
    if files := sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith(".")):
        return {path: [] for path in files}
    raise ModelError(
        f"{folder} has no weights: muster reads *.safetensors files. Download them, or use --load-format dummy"
    )


def _read_header(path: Path) -> dict[str, StoredTensor]:
    """An error's message goes on from the file's name."""
    if not path.is_file():
        raise ModelError("is missing; download it again")
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
        if start == _LFS_POINTER:
            raise ModelError("is a Git LFS pointer, not the weights; run `git lfs pull` in its folder")
        header_bytes = int.from_bytes(start[:8], "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise ModelError("is damaged, or is no safetensors file; download it again")
        if size < 8 + header_bytes:
            raise ModelError(f"is truncated: it ends inside its header, after {size:,} bytes; download it again")
        file.seek(8)
        header = file.read(header_bytes)
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        entries = {name: msgspec.json.decode(raw[name], type=_Entry) for name in raw if name != "__metadata__"}
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ModelError(f"has a damaged header ({error}); download it again") from None

    for name, entry in entries.items():
        begin, end = entry.data_offsets
        if entry.dtype in ITEM_BYTES and end - begin != math.prod(entry.shape) * ITEM_BYTES[entry.dtype]:
            raise ModelError(f"has a damaged header (the size of {name} does not fit its shape); download it again")
    data = 8 + header_bytes
    expected = data + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if size != expected:
        fault = "truncated" if size < expected else "damaged"
        raise ModelError(f"is {fault}: it has {size:,} bytes where its header says {expected:,}; download it again")
    return {name: StoredTensor(path, data + e.data_offsets[0], e.dtype, e.shape) for name, e in entries.items()}
