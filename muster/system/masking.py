"""Keeping secrets out of reports, which people paste in public."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

MASK = "***"

T = TypeVar("T", bound=msgspec.Struct)

_SHORTEST_SECRET = 8  # a shorter value is masked under its own name only, since it would match innocent text
_SECRET_WORD = re.compile(
    r"token(?!iz|s)|secret|passw|passphrase|credential|cookie|signature|authorization|key(?![a-z])"
    r"|(?<![a-z])(?:auth|pass|pat|sig)(?![a-z])",
    re.IGNORECASE,
)
_NOT_THE_SECRET_ITSELF = re.compile(r"[_-](?:path|file|dir|mode|sock|pkey)$|disable", re.IGNORECASE)
_NAMED = re.compile(r"""(?<![\w-])(?:([\w-]+)(?:=|["']: ?)|(--[\w-]+) +(?!--))""")  # NAME=, "NAME": or --NAME
_VALUE = re.compile(r"""\*\*\*(?=[,}])|"[^"]*"?|'[^']*'?|(?:Bearer |Basic )?[^\s&"']+""")
_BEFORE_AN_AT = re.compile(r"(?<!\S)\S+(?=@)")
_SHAPES = re.compile(
    r"(?<=Bearer )[\w.~+/=-]+"
    r"|\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|gh[opsu]_\w{20,}|github_pat_\w{20,})"
)


def is_secret(name: str) -> bool:
    return bool(_SECRET_WORD.search(name)) and not _NOT_THE_SECRET_ITSELF.search(name)


def _without_password(word: re.Match[str]) -> str:
    """A URL's user and password may hold any character. A proxy's is often written without a scheme."""
    head, scheme, _ = word[0].partition("://")
    if scheme:
        return head + scheme + MASK
    head, colon, _ = word[0].partition(":")
    return head[: max(map(head.rfind, "='\"[(")) + 1] + MASK if colon else word[0]


def _without_shapes(text: str) -> str:
    return _SHAPES.sub(MASK, _BEFORE_AN_AT.sub(_without_password, text) if "@" in text else text)


class Masker:
    """Masks what looks like a secret, and the value of each secret variable wherever it turns up."""

    def __init__(self, environ: Mapping[str, str] = os.environ) -> None:
        known = (value for name, value in environ.items() if is_secret(name) and len(value) >= _SHORTEST_SECRET)
        self._known = sorted(known, key=len, reverse=True)

    def text(self, text: str) -> str:
        text = self._without_known(text)
        kept, done = [], 0
        for name in _NAMED.finditer(text):
            if name.start() >= done and is_secret(name[1] or name[2]) and (value := _VALUE.match(text, name.end())):
                kept += [text[done : name.end()], MASK]
                done = value.end()
        text = _without_shapes("".join(kept) + text[done:])
        return text.encode(errors="backslashreplace").decode()  # a path or a variable need not be UTF-8

    def log(self, text: str) -> str:
        """Goes by no name beside a value, since a model's logs and stacks are full of `token=` and `key=`."""
        return _without_shapes(self._without_known(text))

    def record(self, record: T) -> T:
        return msgspec.convert(self.value(msgspec.to_builtins(record)), type(record))

    def _without_known(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, MASK)
        return text

    def value(self, value: Any) -> Any:
        """Of JSON's types."""
        if isinstance(value, dict):
            return {self.text(name): self._entry(name, item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def _entry(self, name: str, value: Any) -> Any:
        return MASK if isinstance(value, str) and value and is_secret(name) else self.value(value)
