"""Making text that is not ours safe for a terminal."""

import re

# Control characters but tab and newline, lone surrogates, and the marks that reorder what is shown.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out whatever a terminal would obey, as in `\\x1b[2J`."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
