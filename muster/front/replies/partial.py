"""Follows a block of calls while it is written, to pass on their arguments before it closes.

Only the form's reader decides what a block means. This sends what is sure to begin that reader's JSON, and stops at the
first thing that is not plain. The rest then goes out when the block closes.
"""

import contextlib
import json
import re
from collections.abc import Generator
from functools import cache

from muster.front.replies.calls import Call, Schemas
from muster.front.replies.forms import ToolForm, typed
from muster.front.replies.schemas import allowed_for
from muster.front.replies.syntax import Parameters
from muster.front.text.markers import markers_of

Waiting = Generator[None, None, None]  # yields when it needs more text

_LOOK_CHARS = 512  # for one piece of markup, or one number
_NAME = r"([\w.:-]{1,128})(?=[^\w.:-])"
_TOKEN = r"""\s*([][{},:"']|(?:-?\d[\d.eE+-]*|true|false|null)(?=\s*[]}),]))"""
_ESCAPE = r"""\\[\\"bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}"""


@cache
def _loosely(*texts: str) -> str:
    """A pattern for markup, with any white space before each of its words."""
    return "".join(rf"\s*{re.escape(word)}" for text in texts for word in text.replace("><", "> <").split())


def _json(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    text.encode()  # fails on a lone surrogate
    return text


class PartialCalls:
    """It returns pieces. One with a name begins a call, and one without adds to the last call's arguments."""

    def __init__(self, form: ToolForm, schemas: Schemas) -> None:
        self._form, self._schemas = form, schemas
        self._text, self._at = "", 0
        self._name = ""  # of a call of which nothing has been sent
        self._held = ""  # punctuation, which waits for a value
        self._sent: list[list[str]] = []  # by call
        self._pieces: list[Call] = []
        self._steps: Waiting | None = self._block()

    def add(self, text: str) -> list[Call]:
        if self._steps:
            self._text, self._at = self._text[self._at :] + text, 0
            try:
                next(self._steps)
            except (ValueError, RecursionError):
                self._steps = None
        pieces, self._pieces = self._pieces, []
        return pieces

    def rest(self, calls: list[Call]) -> list[Call]:
        """The pieces that remain of `calls`, which the reader found in the whole block."""
        if not (begun := len(self._sent)) or len(calls) < begun:
            return calls[begun:]
        sent, last = "".join(self._sent[-1]), calls[begun - 1]
        if last.arguments.startswith(sent):
            return [Call("", last.arguments[len(sent) :]), *calls[begun:]]
        ending = self._held + "}" if self._form.syntax.parameters else self._held
        with contextlib.suppress(ValueError):  # a key was repeated, and clients too take its last value
            if json.loads(sent + ending) == last.values:
                return [Call("", ending), *calls[begun:]]
        return calls[begun - 1 :]  # anew, leaving its first start unfinished

    def _block(self) -> Waiting:
        syntax = self._form.syntax
        head = rf"{_loosely(syntax.name[0])}\s*{_NAME}{_loosely(syntax.name[1])}"
        following = _loosely(syntax.end, syntax.between) + head
        name = (yield from self._match(head))[0]
        while (name := syntax.tool_named(name)) in self._schemas:
            self._name, self._held = name, ""
            if syntax.parameters:
                name = yield from self._parameters(syntax.parameters, name, following)
            else:
                yield from self._match(r"(?=\s*\{)")
                yield from self._value()
                name = (yield from self._match(following))[0]
            self._send("")
        raise ValueError("no such tool")

    def _parameters(self, form: Parameters, tool: str, following: str) -> Generator[None, None, str]:
        """Returns the next call's name."""
        arounds = form.key, form.text_key or form.key
        keys = [rf"\s*{_loosely(start)}{_NAME}(?!\s){_loosely(end)}" for start, end in arounds]
        lead, self._held = "", "{"
        while True:
            between = _loosely(form.between) if lead else ""
            key, text_key, name = yield from self._match(f"{between}(?:{'|'.join(keys)})|{following}")
            if name:
                self._held += "}"
                return name
            self._held += f"{lead}{_json(key or text_key)}: "
            lead = ", "
            if form.text_key is None:
                yield from self._value()
                continue
            schema, marked = self._schemas[tool], form.text_key != form.key
            if text_key or (not marked and allowed_for(key, schema)[:2] == ({"string"}, [])):
                self._send('"')
                yield from self._unquoted(form, None)
                self._held += '"'
            else:
                whole: list[str] = []
                yield from self._unquoted(form, whole)
                self._send(_json(typed("".join(whole), schema, key, no_string=marked)))

    def _unquoted(self, form: Parameters, whole: list[str] | None) -> Waiting:
        """Sends a value's text as the inside of a string, or else gathers it in `whole`."""
        end = form.end.strip()
        if form.key[1].endswith("\n"):
            yield from self._match(r"\n|(?=[^\n])")
        ends = markers_of(end, form.end.rstrip())
        while True:
            until, found = ends.next(self._text, self._at, final=False)
            text, self._at = self._text[self._at : until], until + len(found)
            if whole is not None:
                whole.append(text)
            elif text:
                self._send(_json(text)[1:-1])
            if found:
                return
            yield

    def _value(self) -> Waiting:
        """One that is written as JSON. It is spaced as `json.dumps` does."""
        depth = 0
        while True:
            (token,) = yield from self._match(_TOKEN)
            if token in ("[", "{"):
                depth, self._held = depth + 1, self._held + token
            elif token in ("]", "}"):
                depth, self._held = depth - 1, self._held.removesuffix(", ") + token
            elif token in (",", ":"):
                self._held += f"{token} "
            elif token in self._form.quotes:
                yield from self._string(token)
            else:
                self._send(_json(json.loads(token)))
            if depth <= 0:
                return

    def _string(self, quote: str) -> Waiting:
        self._held += '"'
        while True:
            plain, escape, _ = yield from self._match(rf"([^\\{quote}]+)|({_ESCAPE})|({quote})")
            if not (plain or escape):
                break
            self._send(_json(plain or json.loads(f'"{escape}"'))[1:-1])
        self._held += '"'
        yield from self._match(r"(?=\s*[]}),:])")  # or these two quotes were the start of three

    def _match(self, pattern: str) -> Generator[None, None, tuple[str, ...]]:
        while not (match := re.compile(pattern).match(self._text, self._at)):
            if len(self._text) - self._at > _LOOK_CHARS:
                raise ValueError("the text is not as the form has it")
            yield
        self._at = match.end()
        return match.groups("")

    def _send(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if self._name:
            self._sent.append([])
        self._sent[-1].append(text)
        if self._name or not self._pieces:
            self._pieces.append(Call(self._name, text))
        else:
            self._pieces[-1] = Call(self._pieces[-1].name, self._pieces[-1].arguments + text)
        self._name = ""
