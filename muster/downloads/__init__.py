"""Getting a model's files to where they are read."""

from muster.downloads.supply import (
    check_local_weights,
    hub_variables,
    is_random,
    layers_by_node,
    local_checkpoint,
    provision,
)
from muster.downloads.text import text_folder

__all__ = [
    "check_local_weights",
    "hub_variables",
    "is_random",
    "layers_by_node",
    "local_checkpoint",
    "provision",
    "text_folder",
]
