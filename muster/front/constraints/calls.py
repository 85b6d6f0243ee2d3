"""The grammar of tool calls in a model's own form. It allows only what the reader turns into valid arguments."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from muster.front.constraints.constraint import Calls, Offer
from muster.front.constraints.lark import ANY_CHARACTER, ANY_TEXT, Lark, either, literal, regex, repeated, text_without
from muster.front.constraints.numbers import INTEGER
from muster.front.constraints.patterns import is_empty, search
from muster.front.constraints.schema import spelled
from muster.front.constraints.shapes import Demand, Shape, texts_of
from muster.front.constraints.values import ONE_LINE, PYTHON_WORDS, Values
from muster.front.replies.forms import typed
from muster.front.replies.schemas import allowed_for
from muster.front.replies.syntax import Parameters, Syntax

Read = Callable[[str], Any]  # what the reader makes of an argument's text

_BARE_KEY = r"[A-Za-z0-9_.:-]+"
_ANY_NUMBER = rf"{INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?"
# A value of each kind, and how all such values begin. The lexer must know a text from them by its second character.
_OPENINGS = {"array": ("[]", r'\[[\s"\[\]{0-9tfn-]'), "object": ("{}", r'\{[\s"}]'), "string": ('""', '"')}


def prose(lark: Lark, calls: Calls) -> str:
    """A terminal for text in which the reader finds no call."""
    names = "|".join(offer.name.replace(".", r"\.") for offer in calls.offers)
    sign = calls.syntax.sign.replace("NAME", f"(?:{names})")
    return lark.terminal(text_without(regex(sign) if sign else literal(calls.opener)))


def call_block(lark: Lark, calls: Calls, lead: str, *, all_strict: bool) -> str:
    """The terminal `lead`, and then calls."""
    syntax = calls.syntax
    number = regex(r":\d{1,6}") if syntax.numbered else ""
    rests = {
        f"{literal(syntax.name[0] + offer.name)} {number} {literal(syntax.name[1])}": lark.rule(
            f"{_arguments(lark, syntax, offer, offer.strict or all_strict)} {_markup(lark, syntax, syntax.end)}"
        )
        for offer in calls.offers
    }
    call = lark.rule(either(*(f"{lark.terminal(head)} {rest}" for head, rest in rests.items())))
    if syntax.sign:  # prose ends only with the name
        heads = {lark.terminal(f"{lead} {literal(calls.opener)} {head}"): rest for head, rest in rests.items()}
        first = either(*map(" ".join, heads.items()))
    else:
        first = f"{lark.terminal(f'{lead} {literal(calls.opener)}')} {call}"
    more = f"({_markup(lark, syntax, syntax.between)} {call})*" if calls.several else ""
    return f"{first} {more} {_markup(lark, syntax, syntax.last + calls.closer)}"


def _markup(lark: Lark, syntax: Syntax, text: str) -> str:
    """A terminal for a form's fixed text, if there is any."""
    if not text:
        return ""
    pieces = re.split(f"({'|'.join(map(re.escape, syntax.on_new_lines))})", text) if syntax.on_new_lines else [text]
    return lark.terminal(" ".join(('"\\n"? ' if one in syntax.on_new_lines else "") + literal(one) for one in pieces))


def _arguments(lark: Lark, syntax: Syntax, offer: Offer, strict: bool) -> str:
    form, schema = syntax.parameters, offer.schema or {"additionalProperties": False}
    if not strict:  # where nothing marks a string, every value is some text
        schema = {"additionalProperties": {"type": "string"}} if form and form.text_key == form.key else {}
    try:
        values = Values(lark, schema, ONE_LINE._replace(is_python=bool(form and not form.text_key)))
        if form is None:
            return values.rule(values.whole("object"))
        member = _Writer(lark, syntax, form, values, schema).parameter
        between = _markup(lark, syntax, form.between)
        ways = [values.members(shape, member, between) for shape in values.whole("object")]
        if not any(ways):
            raise ValueError("this model's form of a call has no way to write valid arguments")
        return either(*filter(None, ways))
    except ValueError as error:
        raise ValueError(f"in the tool {offer.name}, {error}") from None


class _Writer:
    """For forms that have an element for each argument."""

    def __init__(self, lark: Lark, syntax: Syntax, form: Parameters, values: Values, schema: dict[str, Any]) -> None:
        self._lark, self._syntax, self._form, self._values, self._schema = lark, syntax, form, values, schema
        self._end = form.end.rstrip()  # of a value; white space may follow it
        self._after = literal(form.end.removeprefix(self._end))

    def parameter(self, key: str | list[Shape], value: Demand) -> str | None:
        lark, form, shapes = self._lark, self._form, self._values.shapes.of(value)

        def named(around: tuple[str, str]) -> str:
            before, after = (_markup(lark, self._syntax, text) for text in around)
            return lark.terminal(f"{before} {self._key(key)} {after}")

        if form.text_key is None:
            return lark.rule(f"{named(form.key)} {self._values.rule(shapes)} {literal(form.end)}")
        is_marked = form.text_key != form.key
        listed = key if isinstance(key, str) else None
        read = partial(typed, schema=self._schema, key=listed, no_string=is_marked)
        if is_marked:
            texts = [self._text(shape) for shape in shapes if shape.kind == "string"]
            others = _read_back([shape for shape in shapes if shape.kind != "string"], read)
        else:
            texts, others = self._told_apart(shapes, read, allowed_for(listed, self._schema).options)
        ways = []
        if texts:
            ways.append(f"{named(form.text_key)} {lark.rule(either(*texts), '[lazy]')} {self._after}")
        if others:
            ways.append(f"{named(form.key)} {self._values.rule(others)} {literal(self._end)} {self._after}")
        return lark.rule(either(*ways)) if ways else None

    def _text(self, shape: Shape) -> str:
        """A terminal's expression for strings without quotes, with their end. The first end tag is the end.

        The terminal is lazy, so it stops at an end tag after a valid text. One after any other text must be ruled out.
        Ruling it out everywhere makes the lexer count up to `maxLength` at each byte, so that is the last resort.
        """
        tag = literal(self._end.strip())
        end = f'"\\n"? {tag}' if self._end.startswith("\n") else tag
        if shape.options is None and not shape.all("pattern") and not shape.all("not pattern"):
            invalid = [texts_of(options) for options in shape.all("not enum")]
            if shape.least:
                invalid.append(repeated(ANY_CHARACTER, 0, shape.least - 1))
            parts = [
                f"({repeated(ANY_CHARACTER, 0, shape.most)} {end})",
                *(f"~({one} {end} {ANY_TEXT})" for one in invalid),
            ]
            return f"({' & '.join(parts)})"
        text = f"({shape.text()} {literal(self._end)})"
        if any(is_empty(f"{search(pattern)} & ({ANY_TEXT} {tag} {ANY_TEXT})") for pattern in shape.all("pattern")):
            return text
        return f"({text} & ~({ANY_TEXT} {tag} {ANY_CHARACTER}+))"

    def _key(self, key: str | list[Shape]) -> str:
        """A terminal's expression. Python's form has quotes for a key that is no name."""
        is_python, stop = self._form.text_key is None, self._form.key[1][0]
        writable = _BARE_KEY if is_python else rf"[^\s{stop}]([^\n{stop}]*[^\s{stop}])?"
        if not isinstance(key, str):
            keys = either(*(shape.text() for shape in key))
            bare = f"({keys} & {regex(writable)})"
            quoted = '"\\"" (' + keys + " & " + regex(r'[^"\\\x00-\x1F]*') + ') "\\""'
            return either(bare, quoted) if is_python else bare
        if re.fullmatch(writable, key):
            return literal(key)
        if is_python:
            return literal(json.dumps(key, ensure_ascii=False))
        raise ValueError(f"this model's form of a call has no way to write the parameter {key!r}")

    def _told_apart(self, shapes: list[Shape], read: Read, options: list[Any]) -> tuple[list[str], list[Shape]]:
        """Where nothing marks a string: the texts with their end, and the shapes to write as JSON.

        A text that the reader would take for another kind of value, such as one of its `options`, is ruled out.
        """
        others = _read_back([shape for shape in shapes if shape.options is None], read)
        texts = [
            literal(spelling + self._end)
            for shape in shapes
            for option in shape.options or ()
            for spelling in _spellings(option, read)
        ]
        taken = [word for pair in PYTHON_WORDS.items() for word in pair if read(word) != word]
        numbers = [spelled(one) for one in options if type(one) in (int, float)]
        taken += [re.escape(one) + ("0*" if "." in one else r"(\.0+)?") for one in numbers if read(one) != one]
        starts = [rf"\s*{opening}" for sample, opening in _OPENINGS.values() if read(sample) != sample]
        if read("0") != "0":
            taken.append(number := INTEGER if read("0.5") == "0.5" else _ANY_NUMBER)
            starts.append(number + re.escape(self._end[0]))  # or the lexer would take a number's end for more text
        if taken:
            starts.append(rf"\s*({'|'.join(taken)})\s*{re.escape(self._end.strip())}")
        excluded = "".join(f" & ~({regex(start)} {ANY_TEXT})" for start in starts)
        free = [shape for shape in shapes if shape.kind == "string" and shape.options is None]
        return texts + [f"({self._text(shape)}{excluded})" for shape in free], others


def _read_back(shapes: list[Shape], read: Read) -> list[Shape]:
    """The values that, written as JSON, the reader does not take for text."""
    kept = []
    for shape in shapes:
        if shape.options is None:
            sample = _OPENINGS[shape.kind][0] if shape.kind in _OPENINGS else "0"
            if read(sample) != sample:
                kept.append(shape)
        elif options := tuple(option for option in shape.options if read(option) != option):
            kept.append(shape._replace(options=options))
    return kept


def _spellings(option: str, read: Read) -> list[str]:
    """Those that the reader takes for this value: a string without quotes, if it can."""
    value = json.loads(option)
    if isinstance(value, str) and read(value) == value:
        return [value]
    return [one for one in dict.fromkeys([option, PYTHON_WORDS.get(option, option)]) if read(one) == value]
