"""A run's output on the terminal, tagged line by line."""

import codecs
import contextlib
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import BinaryIO

from muster.protocol.agents import Stream

_HOLD_S = 0.5  # how long the start of a line waits for its end
_HOLD_CHARS = 1 << 16
_LINE_START = re.compile(r"\n(?!\Z)|\r(?=[^\r\n])")  # a progress bar begins its line again with \r

_Source = tuple[int, Stream]


def tag(unit: str, number: int) -> str:
    return f"[{unit} {number}] "


class TaggedOutput:
    """What reaches the terminal is valid UTF-8 whatever came: one bad byte makes a Ray job's whole log unreadable."""

    def __init__(self, unit: str, terminal: Mapping[Stream, BinaryIO]) -> None:
        self.unit, self._terminal = unit, dict(terminal)
        self.reader_left = False  # standard output is a pipe that was closed
        self._decoders: dict[_Source, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )
        self._held: dict[_Source, tuple[str, float]] = {}  # the start of a line, and since when
        self._open_line: _Source | None = None  # whose unfinished line the cursor is on

    def write(self, number: int, stream: Stream, data: bytes) -> None:
        source = number, stream
        held, since = self._held.pop(source, ("", time.monotonic()))
        lines, newline, rest = (held + self._decoders[source].decode(data)).rpartition("\n")
        if newline:
            self._show(source, lines + newline)
            since = time.monotonic()
        if len(rest) > _HOLD_CHARS:
            self._show(source, rest)
        elif rest:
            self._held[source] = rest, since

    def show_overdue(self) -> None:
        """Shows the unfinished lines that have waited long enough, such as prompts and progress bars."""
        for source, (text, since) in list(self._held.items()):
            if time.monotonic() - since > _HOLD_S:
                del self._held[source]
                self._show(source, text)

    def end(self) -> None:
        for source, decoder in self._decoders.items():
            if text := self._held.pop(source, ("", 0))[0] + decoder.decode(b"", final=True):
                self._show(source, text)
        self._decoders.clear()
        self.end_line()

    def end_line(self) -> None:
        if self._open_line is not None:
            self._emit(self._open_line[1], "\n")
            self._open_line = None

    def _show(self, source: _Source, text: str) -> None:
        prefix = tag(self.unit, source[0])
        if "\r" in text:
            text = _LINE_START.sub(lambda match: match[0] + prefix, text)
        else:
            text = text[:-1].replace("\n", "\n" + prefix) + text[-1]
        if self._open_line != source:
            self.end_line()
            text = prefix + text
        self._emit(source[1], text)
        self._open_line = None if text.endswith("\n") else source

    def _emit(self, stream: Stream, text: str) -> None:
        if (file := self._terminal.get(stream)) is None:
            return
        try:
            file.write(text.encode())
            file.flush()
        except OSError as error:
            del self._terminal[stream]
            self.reader_left |= isinstance(error, BrokenPipeError)
            with contextlib.suppress(OSError):
                file.close()  # or Python would try its buffer again on the way out
