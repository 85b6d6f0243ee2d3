"""One way to write a form's calls, as fixed text around names and values. A constrained model is held to it."""

import re

import msgspec


class Parameters(msgspec.Struct, frozen=True, kw_only=True):
    """Arguments that are written one by one. A value is JSON, unless it is a string and there is a `text_key`."""

    key: tuple[str, str]  # before and after a parameter's name
    text_key: tuple[str, str] | None = None  # the same, where a string follows without quotes
    end: str = ""  # after a value
    between: str = ""


class Syntax(msgspec.Struct, frozen=True, kw_only=True):
    """What stands between a form's opener and closer."""

    name: tuple[str, str]  # before and after a tool's name
    numbered: bool = False  # the name is followed by a colon and the call's number
    parameters: Parameters | None = None  # None: the arguments are a JSON object
    end: str = ""  # after the arguments
    between: str = ""  # two calls
    last: str = ""  # after the last call
    on_new_lines: tuple[str, ...] = ()  # markup before which some of the form's models write a line end
    sign: str = ""  # where the opener is a mere bracket: a regex for the sign of a call, with NAME for the tool's

    def tool_named(self, written: str) -> str:
        return re.sub(r":\d+$", "", written) if self.numbered else written
