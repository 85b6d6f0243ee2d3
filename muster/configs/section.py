"""How a setting is declared. One declaration yields its flag, its config-file key and its Python keyword."""

from typing import Annotated, Literal

import msgspec

Count = Annotated[int, msgspec.Meta(ge=1)]
Index = Annotated[int, msgspec.Meta(ge=0)]
GpuGib = Annotated[float, msgspec.Meta(gt=0, le=4096)]  # the bound catches a size given in MiB
Seconds = Annotated[float, msgspec.Meta(gt=0, le=7 * 24 * 3600)]

# What it costs to change a setting while its deployment serves.
Cost = Literal[
    "nothing",
    "front",  # new fronts
    "rollout",  # new replicas, which take up the old ones' requests
    "model",  # new replicas, while open requests finish on the old ones
    "relaunch",  # it is refused
    "identity",  # it says which deployment is meant, and is no part of a change
]


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A group of settings that one part of muster receives. Field names are unique across all sections."""


def about(description: str, *aliases: str, cost: Cost, secret: bool = False, verbatim: bool = False) -> msgspec.Meta:
    """The help text of a setting, and the other spellings that it answers to. A `verbatim` list is not parted."""
    extra = {"aliases": aliases, "cost": cost, "secret": secret, "verbatim": verbatim}
    return msgspec.Meta(description=description, extra=extra)
