"""Checks for the values in a config.json."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from muster.errors import ModelError

MAX_LAYERS = 256

T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
SizeOrZero = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
Depth = Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
TokenIds = SizeOrZero | list[SizeOrZero] | None
Fixed = Mapping[str, tuple[object, ...]]  # keys of which only these values are implemented


def convert(values: Mapping[str, Any], keys: type[T]) -> T:
    """`keys.renamed` may give other names for its fields."""
    renamed = {field: values[name] for name, field in getattr(keys, "renamed", {}).items() if name in values}
    try:
        return msgspec.convert({**values, **renamed}, keys, strict=False)
    except msgspec.ValidationError as error:
        raise ModelError(str(error).replace("$.", "")) from None


def require(values: Mapping[str, Any], fixed: Fixed) -> None:
    for key, allowed in fixed.items():
        if key in values and values[key] not in allowed:
            raise ModelError(f"{key}={values[key]!r} is not supported; muster has only {allowed[0]!r}")


def ids(value: int | list[int] | None) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else tuple(value or ())


def per_layer(marks: list[str], yes: tuple[str, ...], no: tuple[str, ...], layers: int, name: str) -> tuple[bool, ...]:
    # A longer list is fine: it may cover the multi-token-prediction layer, or a model cut short for a test.
    if len(marks) < layers:
        raise ModelError(f"{name} has {len(marks)} entries for {layers} layers")
    for mark in marks:
        if mark not in yes + no:
            raise ModelError(f"{name} holds {mark!r}; expected {yes[0]!r} or {no[0]!r}")
    return tuple(mark in yes for mark in marks[:layers])
