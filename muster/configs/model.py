"""Which model to load, and in what number formats."""

from typing import Annotated, Literal

import msgspec

from muster.configs.geometry import Geometry
from muster.configs.section import Count, Section, about


class ModelSettings(Section, frozen=True):
    model: Annotated[str | None, about("A hub name, a folder or a preset.", "model-path", cost="model")] = None
    revision: Annotated[str | None, about("The branch, tag or commit of a hub model.", cost="model")] = None
    load_format: Annotated[Literal["auto", "dummy"], about("dummy makes seeded random weights.", cost="model")] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"], about("auto is bfloat16 on a GPU and float32 on a CPU.", cost="model")
    ] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8_e4m3", "bfloat16"],
        about("auto is FP8 for sparse attention on a GPU, else --dtype.", cost="model"),
    ] = "auto"
    context_length: Annotated[
        Count | None,
        about("The most tokens in one request; the model's own limit by default.", "max-model-len", cost="model"),
    ] = None

    def refusals(self, geometry: Geometry) -> list[str]:
        """What these settings ask of the model that it cannot do on any hardware."""
        if (self.context_length or 0) > (limit := geometry.longest_context):
            return [f"--context-length {self.context_length} is past the model's own limit of {limit} tokens"]
        return []


class Precision(msgspec.Struct, frozen=True, omit_defaults=True):
    """The number formats of a deployment, with every `auto` resolved."""

    dtype: Literal["float32", "bfloat16"]  # activations, unquantised weights, and the cache unless it is FP8
    fp8_cache: bool
    fp8_weights: bool  # FP8 weights stay so in memory
    int4_experts: bool = False  # likewise
    foreign_weights: str | None = None  # the name of a format that only another engine loads
