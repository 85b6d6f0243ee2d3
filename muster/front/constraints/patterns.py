"""A schema's `pattern` as a terminal. A pattern may match anywhere in a text, and a terminal must match all of it.

llguidance has no lookaheads, but it can intersect and negate terminals, which comes to the same.
"""

import functools
import re
from typing import Literal

from llguidance import LLMatcher

from muster.front.constraints.lark import ANY_TEXT, Lark, byte_matcher, either, regex

_TOKEN = re.compile(r"\\[pPx]\{[^}]*\}|\\.|\[\^?(?:\\.|[^\]\\])*\]|\((?:\?(?:[=!]|P?<\w+>|[a-z-]*:))?|.", re.DOTALL)
_LOOKAHEADS = ("(?=", "(?!")
_PLACED = {"^", "$", *_LOOKAHEADS}  # whose meaning depends on where they stand

Tokens = list[str]
Place = Literal["anywhere", "start", "further"]  # where in the text a part of the pattern begins


def looks_ahead(pattern: str) -> bool:
    return any(token in _LOOKAHEADS for token in _TOKEN.findall(pattern))


@functools.lru_cache(256)
def search(pattern: str) -> str:
    """A terminal's expression for the texts in which `pattern` is found."""
    flags = match[0] if (match := re.match(r"\(\?[a-z]+\)", pattern)) else ""

    def plain(tokens: Tokens) -> str:
        return regex(flags + "".join(tokens)) if tokens else ""

    def any_of(tokens: Tokens, rest: Tokens, place: Place) -> str:
        return either(*(to_the_end(one + rest, place) for one in _alternatives(tokens)))

    def to_the_end(tokens: Tokens, place: Place) -> str:
        lead, at = ANY_TEXT if place == "anywhere" else "", 0
        while at < len(tokens) and _PLACED.isdisjoint(tokens[at : (end := _end_of(tokens, at))]):
            at = end
        if at == len(tokens):
            return f"{lead} {plain(tokens)} {ANY_TEXT}"
        if at:
            return f"{lead} {plain(tokens[:at])} {to_the_end(tokens[at:], 'further')}"
        first, inside, rest = tokens[0], tokens[1 : end - 1], tokens[end:]
        if first == "^" and place != "further":
            return to_the_end(rest, "start")
        if first == "$" and set(rest) <= {"$"}:
            return lead or '""'
        if first in _LOOKAHEADS:
            here: Place = "start" if place == "start" else "further"
            sign = "~" if first == "(?!" else ""
            return f"{lead} ({sign}{any_of(inside, [], here)} & ({to_the_end(rest, here)}))"
        if first == "(?:" or first == "(" or first.endswith(">"):
            if rest[:1] == ["?"]:
                return any_of([*inside, "|"], rest[1:], place)
            if rest[:1] not in (["*"], ["+"], ["{"]):
                return any_of(inside, rest, place)
        raise ValueError(f"the pattern {pattern} has an anchor or a lookahead in a place where it cannot be enforced")

    return any_of(_TOKEN.findall(pattern.removeprefix(flags)), [], "anywhere")


def _end_of(tokens: Tokens, at: int) -> int:
    """Of the token at `at`, or of the group that it opens."""
    depth = 0
    for end in range(at, len(tokens)):
        if tokens[end].startswith("("):
            depth += 1
        elif tokens[end] == ")":
            depth -= 1
        if depth <= 0:
            return end + 1
    return len(tokens)


def _alternatives(tokens: Tokens) -> list[Tokens]:
    found: list[Tokens] = [[]]
    at = 0
    while at < len(tokens):
        end = _end_of(tokens, at)
        if tokens[at] == "|":
            found.append([])
        else:
            found[-1] += tokens[at:end]
        at = end
    return found


def is_found(pattern: str, text: str) -> bool:
    matcher, tokens = _matcher(search(pattern)).deep_copy(), list(f">{text}".encode())
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def is_empty(expression: str) -> bool:
    """Whether it is sure that no text matches a terminal's expression."""
    matcher = _matcher(expression).deep_copy()
    matcher.compute_bitmask()
    return matcher.get_error().startswith("NoExtension")


@functools.lru_cache(256)
def _matcher(expression: str) -> LLMatcher:
    lark = Lark()
    return byte_matcher(lark.finish(lark.terminal(f'">" ({expression})')))
