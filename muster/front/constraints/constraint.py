"""What a request demands of its reply."""

from typing import Any, Literal

import msgspec

from muster.front.replies.syntax import Syntax


class Format(msgspec.Struct, frozen=True):
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # a schema or its JSON text; a pattern; a list of texts; a grammar in EBNF or Lark
    param: str  # that asked for it


class Offer(msgspec.Struct, frozen=True):
    """A tool that may be called."""

    name: str
    schema: dict[str, Any]
    strict: bool


class Calls(msgspec.Struct, frozen=True, kw_only=True):
    offers: list[Offer]
    forced: bool
    several: bool
    opener: str
    closer: str
    syntax: Syntax


class Constraint(msgspec.Struct, frozen=True):
    """After any reasoning, the reply is `calls`, or else, unless those are forced, a text in `format`."""

    format: Format | None = None
    calls: Calls | None = None
    reasoning: Literal["none", "allowed", "begun"] = "none"

    @property
    def param(self) -> str:
        return self.format.param if self.format else "tools"
