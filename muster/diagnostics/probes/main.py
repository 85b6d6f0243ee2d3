"""Each part of a node's report, and the function that reads it."""

import importlib
from collections.abc import Iterator

from muster.diagnostics.report import Gap
from muster.system.children import describe

# By module, which has a function named after each part. In a module, the likeliest to hang comes last.
PROBES = {
    "host": ("system", "limits", "nics", "infiniband", "verbs", "disks"),
    "installed": ("software", "toolchain", "toolkit"),
    "nvml": ("nvidia",),
    "runtime": ("torch", "backends"),
}
_MODULE_OF = {part: module for module, parts in PROBES.items() for part in parts}


def read(part: str) -> object:
    """The part, or a Gap."""
    try:
        return getattr(importlib.import_module(f"{__package__}.{_MODULE_OF[part]}"), part)()
    except Exception as error:
        return Gap(kind="failed", reason=describe(error))


def main(*parts: str) -> Iterator[dict[str, object]]:
    for part in parts:
        value = read(part)
        yield {"gap" if isinstance(value, Gap) else "value": value}
