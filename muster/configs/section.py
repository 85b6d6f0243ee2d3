"""How a setting is declared. One declaration yields its flag, its config-file key and its Python keyword."""

from typing import Annotated

import msgspec

Count = Annotated[int, msgspec.Meta(ge=1)]
Index = Annotated[int, msgspec.Meta(ge=0)]
GpuGib = Annotated[float, msgspec.Meta(gt=0, le=4096)]  # the bound catches a size given in MiB
Seconds = Annotated[float, msgspec.Meta(gt=0, le=7 * 24 * 3600)]


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A group of settings that one part of muster receives. Field names are unique across all sections."""


def about(description: str, *aliases: str, secret: bool = False, verbatim: bool = False) -> msgspec.Meta:
    """The help text of a setting, and the other spellings that it answers to. A `verbatim` list is not parted."""
    return msgspec.Meta(description=description, extra={"aliases": aliases, "secret": secret, "verbatim": verbatim})
