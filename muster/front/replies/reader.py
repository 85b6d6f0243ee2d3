"""Reads a reply piece by piece. The result never depends on where the pieces were cut, and the time is linear.

A block of calls is held until it closes, so one that turns out malformed can still be returned as text. In a stream,
the plain start of its calls goes out meanwhile, and stays unfinished in that case.
"""

import copy
from typing import Self

import msgspec

from muster.front.replies.calls import Call, Schemas
from muster.front.replies.forms import ToolForm
from muster.front.replies.partial import PartialCalls
from muster.front.text.markers import Markers, markers_of

THINK_TAGS = _THINK, _END_THINK = "<think>", "</think>"


class Parts(msgspec.Struct):
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = []  # in a stream, one with no name adds to the last one's arguments


def open_reasoning(text: str) -> str:
    """The end of `text` from a tag that opens reasoning and is not closed; else nothing."""
    start = text.rfind(_THINK)
    return text[start:] if start > text.rfind(_END_THINK) else ""


class _Spacing:
    """Passes text on, less the white space that only sets markup off. What parts two runs of text is kept."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._begun = False
        self._skipped = ""  # the characters to drop, from a piece of markup until the next text
        self._known = 0  # how many of the next characters are the prompt's

    def add(self, text: str) -> str:
        text, self._known = text[self._known :], max(0, self._known - len(text))
        text = text.lstrip(self._skipped)
        if text:
            self._skipped = ""
        words = text.rstrip()
        released = self.flush() + words if words else ""
        self._begun |= bool(words)
        if len(words) < len(text):
            self._held.append(text[len(words) :])
        return released

    def flush(self) -> str:
        held, self._held = self._held, []
        return "" if self._skipped else "".join(held)

    def markup(self, separators: str = "") -> None:
        self._skipped, self._known = " \t\r\n" + separators, 0
        if not self._begun:
            self._held = []

    def end_prompt(self, withheld: str) -> None:
        """The client has all that came so far, with what the reader has `withheld` of it."""
        self._held, self._known = [], len(withheld)


class _ReasoningReader:
    """Reasoning counts only at the start of a reply, where the prompt or the model opens it.

    Models do go on to their calls without closing it. So from the opener of a block on, it is held until it ends.
    """

    def __init__(self, form: ToolForm, schemas: Schemas) -> None:
        self._form, self._schemas = form, schemas
        self._openers = (form.opener,) if schemas and not form.head else ()
        self._held: list[str] = []
        self._inside = False
        self._undecided = True  # whether the reply begins with the opening tag
        self._trimming = False  # the white space after the closing tag
        self._pending = ""
        self._spacing = _Spacing()

    def end_prompt(self, begun: str) -> None:
        self._undecided |= begun.strip() == _THINK  # models do repeat the tag
        self._spacing.add(self._released())
        self._spacing.end_prompt(self._pending)

    def read(self, text: str, final: bool, cut_off: bool) -> tuple[str, str]:
        """Its reasoning, and the rest."""
        text, self._pending = self._pending + text, ""
        if self._undecided:
            words = text.lstrip()
            self._spacing.add(text[: len(text) - len(words)])
            if _THINK.startswith(words) and words != _THINK and not final:
                self._pending = words
                return "", ""
            self._undecided = False
            if words.startswith(_THINK):
                self._inside, words = True, words.removeprefix(_THINK)
                self._spacing.markup()
            elif not self._inside:
                return "", self._spacing.add(words) + self._spacing.flush()
            text = words
        reasoning = ""
        if self._inside:
            thoughts, text, is_closed = self._up_to_the_end(text, final)
            reasoning = self._spacing.add(thoughts)
            if not (is_closed or final):
                self._pending = text
                return reasoning, ""
            held = self._released()
            if held and not (is_closed or cut_off) and self._is_calls(held):
                return reasoning, held
            reasoning += self._spacing.add(held)
            self._inside, self._trimming = False, True
        if self._trimming:
            text = text.lstrip()
            self._trimming = not text
        return reasoning, text

    def _up_to_the_end(self, text: str, final: bool) -> tuple[str, str, bool]:
        """The reasoning that is not held; what follows the closing tag or may begin a marker; and whether it closed."""
        thoughts = ""
        if not self._held:
            at, tag = markers_of(_END_THINK, *self._openers).next(text, 0, final)
            thoughts, text = text[:at], text[at + len(tag) :]
            if tag not in self._openers:
                return thoughts, text, bool(tag)
            self._held.append(tag)
        at, tag = markers_of(_END_THINK).next(text, 0, final)
        self._held.append(text[:at])
        return thoughts, text[at + len(tag) :], bool(tag)

    def _released(self) -> str:
        held, self._held = self._held, []
        return "".join(held)

    def _is_calls(self, text: str) -> bool:
        content, calls = _CallReader(self._form, self._schemas).read(text, final=True, cut_off=False, streamed=False)
        return not content and all(call.name in self._schemas for call in calls)


class _CallReader:
    def __init__(self, form: ToolForm, schemas: Schemas) -> None:
        self._form = form
        self._schemas = schemas
        self._spacing = _Spacing()
        self._pending = ""  # may be the start of a marker
        self._block: list[str] = []
        self._depth = 0  # 0 outside a block
        self._quote_end = ""  # set inside a value
        self._partial: PartialCalls | None = None
        self._followed = 0  # the pieces of the block that `_partial` has had
        self.called = False

    def read(self, text: str, final: bool, cut_off: bool, streamed: bool) -> tuple[str, list[Call]]:
        """Its content, and its calls."""
        text = self._pending + text
        content: list[str] = []
        calls: list[Call] = []
        at = 0
        while True:
            end, marker = self._expected().next(text, at, final)
            if self._depth:
                self._block.append(text[at:end])
            else:
                content.append(self._spacing.add(text[at:end]))
            at = end + len(marker)
            if not marker:
                break
            if self._depth:
                if self._closes(marker):
                    content.append(self._settle(marker, calls, whole=True))
            elif (opens := self._opens(text, at, final)) is None:
                at = end
                break
            elif opens:
                self._depth = 1
            else:
                content.append(self._spacing.add(marker))
        self._pending = text[at:]
        if streamed and self._depth and not (self._partial or final):
            self._partial = PartialCalls(self._form, self._schemas)
        calls += self._follow()
        if final:
            if self._depth:  # models do forget a closing tag, but a call that was cut off may lack arguments
                content.append(self._settle("", calls, whole=not cut_off and not self._form.head))
            content.append(self._spacing.flush())
        return "".join(content), calls

    def end_prompt(self) -> None:
        self._block = ["".join(self._block)]
        self._spacing.end_prompt((self._form.opener if self._depth else "") + self._block[0] + self._pending)

    def _follow(self) -> list[Call]:
        if not self._partial:
            return []
        text, self._followed = "".join(self._block[self._followed :]), len(self._block)
        return self._partial.add(text)

    def _expected(self) -> Markers:
        form, end = self._form, self._quote_end
        if not self._depth:
            return markers_of(form.opener)
        if end:
            return markers_of(end, "\\\\", "\\" + end[0]) if form.escapes else markers_of(end)
        return markers_of(form.closer, *form.quotes, *([form.opener] if form.head else []))

    def _opens(self, text: str, at: int, final: bool) -> bool | None:
        """Whether the opener before `at` begins a block; None if it is too soon to say."""
        if self._form.head is None:
            return True
        whole, begun = self._form.head
        if whole.match(text, at):
            return True
        return None if not final and begun.fullmatch(text, at) else False

    def _closes(self, marker: str) -> bool:
        if self._quote_end:
            if marker == self._quote_end:
                self._quote_end = ""
        elif marker in self._form.quotes:
            self._quote_end = self._form.quotes[marker]
        else:
            self._depth += 1 if marker == self._form.opener else -1
        if self._depth:
            self._block.append(marker)
        return not self._depth

    def _settle(self, closer: str, calls: list[Call], whole: bool) -> str:
        """Adds the block's calls to `calls`, or else returns it as content."""
        calls += self._follow()
        form, inside, partial = self._form, "".join(self._block), self._partial
        self._block, self._partial, self._followed = [], None, 0
        try:
            found = form.read(inside, self._schemas) if whole else []
        except (ValueError, RecursionError):
            found = []
        meant = bool(closer and not form.head) or all(call.name in self._schemas for call in found)
        if not found or not meant:
            return self._spacing.add(form.opener + inside + closer)
        calls += partial.rest(found) if partial else found
        self.called = True
        self._spacing.markup(form.separators)
        return ""


class ReplyReader:
    """Looks for calls if there are `schemas`, and for reasoning if the model `reasons`.

    `begun` is the start of the reply, if the prompt holds one. It is read first, and none of it is returned as text.
    """

    def __init__(self, form: ToolForm, schemas: Schemas, *, reasons: bool = False, begun: str = "") -> None:
        self._shared = form, schemas
        self._reasoning = _ReasoningReader(form, schemas) if reasons else None
        self._calls = _CallReader(form, schemas) if schemas else None
        self.read(begun)
        if self._reasoning:
            self._reasoning.end_prompt(begun)
        if self._calls:
            self._calls.end_prompt()

    def copy(self) -> Self:
        """For another reply to the same prompt."""
        return copy.deepcopy(self, {id(part): part for part in self._shared})

    @property
    def called(self) -> bool:
        """Whether a call is complete."""
        return bool(self._calls and self._calls.called)

    def read(self, text: str, *, final: bool = False, cut_off: bool = False, streamed: bool = False) -> Parts:
        """What `text` adds to the reply. `final` marks its last piece, and `cut_off` that it ran out of tokens."""
        parts = Parts(content=text)
        if self._reasoning:
            parts.reasoning, parts.content = self._reasoning.read(text, final, cut_off)
        if self._calls:
            parts.content, parts.calls = self._calls.read(parts.content, final, cut_off, streamed)
        return parts
