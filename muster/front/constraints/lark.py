"""Writing a grammar in llguidance's dialect of Lark.

Its lexer takes the longest match and never goes back. So text that may hold anything is one terminal with what ends it.
"""

import json
from typing import Any

from llguidance import regex_to_lark

from muster.front.constraints.numbers import with_exact_numbers

ANY_TEXT = "/(?s:.*)/"
# Left free, white space is where a model that is at a loss goes on for ever.
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def either(*alternatives: str) -> str:
    return f"({' | '.join(alternatives)})"


def text_without(*terminals: str) -> str:
    return f"({ANY_TEXT} & ~({ANY_TEXT} {either(*terminals)} {ANY_TEXT}))"


class Lark:
    """Each method adds a part, and returns the name by which others refer to it."""

    def __init__(self) -> None:
        # Forced text would be cut into tokens by the library. This way the model chooses them, as it was trained to.
        self._lines = ['%llguidance {"no_forcing": true}']
        self._inner: list[dict[str, Any]] = []

    def rule(self, body: str, options: str = "") -> str:
        self._lines.append(f"{(name := f'r{len(self._lines)}')}{options}: {body}")
        return name

    def terminal(self, body: str) -> str:
        self._lines.append(f"{(name := f'T{len(self._lines)}')}: {body}")
        return name

    def grammar(self, source: str) -> str:
        return self._nest({"lark_grammar": source})

    def json(self, schema: Any, *, indented: bool = False) -> str:
        if not isinstance(schema, dict):
            raise ValueError("a JSON schema must be an object")
        # This replaces a client's own options, by which keywords could be ignored.
        options = {"x-guidance": _INDENTED if indented else _ONE_LINE}
        return self._nest({"json_schema": with_exact_numbers(schema) | options})

    def finish(self, start: str) -> str:
        grammars = [{"lark_grammar": "\n".join([*self._lines, f"start: {start}"])}, *self._inner]
        return json.dumps({"grammars": grammars}, ensure_ascii=False, separators=(",", ":"))

    def _nest(self, grammar: dict[str, Any]) -> str:
        self._inner.append({"name": (name := f"g{len(self._inner)}"), **grammar})
        return f"@{name}"
