"""Whether the planned nodes are checked before anything starts on them."""

from typing import Annotated

from muster.configs.section import Section, about


class PreflightSettings(Section, frozen=True):
    skip_preflight: Annotated[
        bool, about("Start without checking the planned nodes and their links first.", cost="nothing")
    ] = False
