"""Which model to load, and in what number formats."""

from typing import Annotated, Literal

import msgspec

from muster.configs.geometry import Geometry, GroupedAttention
from muster.configs.section import Count, Section, about


class ModelSettings(Section, frozen=True):
    model: Annotated[str | None, about("A hub name, a folder or a preset.", "model-path")] = None
    revision: Annotated[str | None, about("The branch, tag or commit of a hub model.")] = None
    load_format: Annotated[Literal["auto", "dummy"], about("dummy makes seeded random weights.")] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"], about("auto is bfloat16 on a GPU and float32 on a CPU.")
    ] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8_e4m3", "bfloat16"], about("auto is FP8 for sparse attention on a GPU, else --dtype.")
    ] = "auto"
    context_length: Annotated[
        Count | None, about("The most tokens in one request; the model's own limit by default.", "max-model-len")
    ] = None

    def refusals(self, geometry: Geometry) -> list[str]:
        """What these settings ask of the model that it cannot do on any hardware."""
        found = []
        if self.kv_cache_dtype == "fp8_e4m3" and isinstance(geometry.attention, GroupedAttention):
            family = geometry.model_type
            found.append(
                f"--kv-cache-dtype fp8_e4m3 is for latent attention, which {family} does not use; leave it out"
            )
        if (self.context_length or 0) > (limit := geometry.longest_context):
            found.append(f"--context-length {self.context_length} is past the model's own limit of {limit} tokens")
        return found


class Precision(msgspec.Struct, frozen=True):
    """The number formats of a deployment, with every `auto` resolved."""

    dtype: Literal["float32", "bfloat16"]  # activations, unquantised weights, and the cache unless it is FP8
    fp8_cache: bool  # latents and indexer keys; never a grouped-query cache
    fp8_weights: bool  # block-quantised weights stay quantised in memory
