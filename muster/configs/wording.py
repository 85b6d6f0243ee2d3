"""Phrases that the messages of settings and planning share."""

import difflib
import re
from collections.abc import Iterable, Sequence

GIB = 2**30
_MOST_PROBLEMS = 50
_TURNS_THE_MEANING = frozenset(("no", "disable", "skip", "min"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_units(size: float) -> str:
    """A number of bytes, in the unit that suits it."""
    for unit, name in ((GIB, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size:.0f} B"


def listed(items: Sequence[object], most: int = 4) -> str:
    shown = ", ".join(str(item) for item in items[:most])
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def quoted(value: object) -> str:
    """A value from a user, short enough for a message and with control characters escaped."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def first_line(error: BaseException) -> str:
    """CUDA and gloo go on for a page, which a traceback keeps."""
    return str(error).strip().partition("\n")[0]


def did_you_mean(word: str, choices: Iterable[str], *, cutoff: float = 0.6) -> str:
    """A clause that offers the nearest choice, or nothing if none is as similar as `cutoff`."""
    nearest = difflib.get_close_matches(word[:100], list(choices), n=1, cutoff=cutoff)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def nearest_setting(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` may be a misspelling of. One that says the opposite is spelled much alike, and is none."""

    def is_turned(name: str) -> bool:
        return not _TURNS_THE_MEANING.isdisjoint(re.split("[-_]", name))

    alike = [choice for choice in choices if is_turned(choice) == is_turned(word)]
    return next(iter(difflib.get_close_matches(word[:100], alike, n=1, cutoff=0.7)), None)


def all_of(problems: Sequence[str]) -> str:
    """One message, so that they can all be mended before the next attempt."""
    if len(problems) == 1:
        return problems[0]
    lines = list(problems[:_MOST_PROBLEMS])
    if len(problems) > _MOST_PROBLEMS:
        lines.append("...")
    return "\n  ".join([f"{len(problems):,} things cannot be used as given:", *lines])


def asked_by(user: str | None) -> str:
    return f", as asked by {user}" if user else ""


def capitalized(text: str) -> str:
    """Unlike `str.capitalize`, it leaves the other letters as they are."""
    return text[:1].upper() + text[1:]
