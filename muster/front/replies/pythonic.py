"""Reads `[f(a=1), g(b=[2])]`. Only literals are understood, and nothing is evaluated.

Python's own parser would refuse tools named like `get-weather` and parameters named like `from`.
"""

import codecs
import re
from collections.abc import Callable
from typing import Any, TypeVar

from muster.front.replies.calls import Call

Item = TypeVar("Item")

_MAX_DEPTH = 64
_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"[\w.:-]+")
_WORD = re.compile(r"[A-Za-z]+")
_NUMBER = re.compile(r"[+-]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")
_STRING = re.compile(r"""([rR]?)('''|\"\"\"|'|")((?:\\.|(?!\2)[^\\])*+)\2""", re.DOTALL)
_ESCAPE = re.compile(r"""\\(?:[\n\\'"abfnrtv]|[0-3]?[0-7]{1,2}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})""")
_CONSTANTS = {"True": True, "False": False, "None": None, "true": True, "false": False, "null": None}


def read_calls(text: str) -> list[Call]:
    """Raises ValueError unless all of `text` is one list of calls."""
    parser = _Parser(text)
    parser.expect("[")
    calls = parser.items("]", parser.call)
    if text[parser.at :].strip():
        raise ValueError("text follows the list")
    return calls


def write_argument(name: str, value: Any) -> str:
    return f"{name if _NAME.fullmatch(name) else repr(name)}={value!r}"


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self.at = 0

    def expect(self, symbol: str) -> None:
        if not self._skip(symbol):
            raise ValueError(f"expected {symbol} at {self.at}")

    def items(self, closer: str, item: Callable[[], Item]) -> list[Item]:
        found = []
        while not self._skip(closer):
            found.append(item())
            if not self._skip(","):
                self.expect(closer)
                break
        return found

    def call(self) -> Call:
        name = self._name()
        self.expect("(")
        pairs = self.items(")", self._argument)
        if len(dict(pairs)) != len(pairs):
            raise ValueError("an argument is repeated")
        return Call.of(name, dict(pairs))

    def _argument(self) -> tuple[str, Any]:
        quoted = self._take(_STRING)
        name = _unescape(quoted[3]) if quoted else self._name()
        self.expect("=")
        return name, self._value(0)

    def _name(self) -> str:
        if match := self._take(_NAME):
            return match[0]
        raise ValueError(f"expected a name at {self.at}")

    def _value(self, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError("nested too deeply")
        if self._skip("["):
            return self.items("]", lambda: self._value(depth + 1))
        if self._skip("{"):
            return dict(self.items("}", lambda: self._entry(depth + 1)))
        if self._skip("("):
            if self._skip(")"):
                return []
            first = self._value(depth + 1)
            if self._skip(","):
                return [first, *self.items(")", lambda: self._value(depth + 1))]
            self.expect(")")
            return first
        if match := self._take(_STRING):
            return match[3] if match[1] else _unescape(match[3])
        if match := self._take(_NUMBER):
            return float(match[0]) if set(match[0]) & set(".eE") else int(match[0])
        if (match := self._take(_WORD)) and match[0] in _CONSTANTS:
            return _CONSTANTS[match[0]]
        raise ValueError(f"expected a literal at {self.at}")

    def _entry(self, depth: int) -> tuple[Any, Any]:
        key = self._value(depth)
        if isinstance(key, list | dict):
            raise ValueError("a key must be a scalar")
        self.expect(":")
        return key, self._value(depth)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self._skip("")
        match = pattern.match(self._text, self.at)
        if match:
            self.at = match.end()
        return match

    def _skip(self, symbol: str) -> bool:
        """Passes white space, and then `symbol` if it is next."""
        if space := _SPACE.match(self._text, self.at):
            self.at = space.end()
        if found := self._text.startswith(symbol, self.at):
            self.at += len(symbol)
        return found


def _unescape(text: str) -> str:
    text = _ESCAPE.sub(lambda escape: codecs.decode(escape[0], "unicode_escape"), text)
    return text.encode("utf-16", "surrogatepass").decode("utf-16")  # joins pairs written as in JSON
