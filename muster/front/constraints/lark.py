"""Writing a grammar in llguidance's dialect of Lark.

Its lexer takes the longest match and never goes back. So text that may hold anything is one terminal with what ends it.
"""

import functools
import itertools
import json
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

ANY_CHARACTER, ANY_TEXT = "/(?s:.)/", "/(?s:.*)/"
_LIMITS = LLParserLimits(initial_lexer_fuel=20_000_000, verbose_errors=False)


@functools.cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


def byte_matcher(grammar: str) -> LLMatcher:
    return LLMatcher(_bytes(), grammar, log_level=0, limits=_LIMITS)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def either(*alternatives: str) -> str:
    return f"({' | '.join(alternatives)})"


def text_without(*terminals: str) -> str:
    return f"({ANY_TEXT} & ~({ANY_TEXT} {either(*terminals)} {ANY_TEXT}))"


def repeated(part: str, least: int, most: int | None) -> str:
    return '""' if most == 0 else f"{part}{{{least},{'' if most is None else most}}}"


class Lark:
    """Each method adds a part, unless it has an equal one, and returns the name by which others refer to it."""

    def __init__(self) -> None:
        # Forced text would be cut into tokens by the library. This way the model chooses them, as it was trained to.
        # With `ignore_once` its lexemes are of one class with those of `json`, so that both can be tried at one place.
        self._lines = ['%llguidance {"no_forcing": true, "ignore_once": true}']
        self._inner: list[dict[str, Any]] = []
        self._numbers = itertools.count()
        self._names: dict[tuple[str, str, str], str] = {}

    def name(self) -> str:
        """For a rule that is referred to before it is defined."""
        return f"r{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, options: str = "") -> str:
        return self._add("r", options, body)

    def terminal(self, body: str) -> str:
        return self._add("T", "", body)

    def grammar(self, source: str) -> str:
        self._inner.append({"name": (name := f"g{len(self._inner)}"), "lark_grammar": source})
        return f"@{name}"

    def json(self, schema: dict[str, Any]) -> str:
        """For a single value, with no white space in it."""
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}")

    def finish(self, start: str) -> str:
        grammars = [{"lark_grammar": "\n".join([*self._lines, f"start: {start}"])}, *self._inner]
        return json.dumps({"grammars": grammars}, ensure_ascii=False, separators=(",", ":"))

    def _add(self, initial: str, options: str, body: str) -> str:
        if (key := (initial, options, body)) not in self._names:
            self._names[key] = f"{initial}{next(self._numbers)}"
            self.define(self._names[key] + options, body)
        return self._names[key]
