"""The process that makes a constraint into a grammar and tries it. It answers each line with a line.

A client's schema can keep the compiler busy for any time, or overflow its stack. Here that ends only this process.
"""

import json
import resource
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import msgspec
from llguidance.gbnf_to_lark import any_to_lark

from muster.front.constraints.calls import call_block, prose
from muster.front.constraints.compiler import COMPILE_S, MAX_GRAMMAR_BYTES, Answer
from muster.front.constraints.constraint import Constraint, Format
from muster.front.constraints.lark import ANY_TEXT, Lark, byte_matcher, either, literal, regex
from muster.front.constraints.values import INDENTED, Values
from muster.front.replies.reader import THINK_TAGS

_STACK_BYTES = 1 << 20  # less than any thread of a rank has, so that what passes here passes there
_MEMORY_BYTES = 2 << 30
_SPACE = r"/[ \n]{0,2}/"


def build(constraint: Constraint) -> str:
    """Raises ValueError, or another error on a schema of the wrong shape.

    A forced call follows its schema where it can, though only a strict tool promises that.
    """
    if constraint.calls and constraint.calls.forced:
        try:
            return _tried(_grammar(constraint, all_strict=True))
        except Exception:
            if all(offer.strict for offer in constraint.calls.offers):
                raise
    return _tried(_grammar(constraint, all_strict=False))


def _grammar(constraint: Constraint, *, all_strict: bool) -> str:
    lark, calls, ways, lead = Lark(), constraint.calls, [], _SPACE
    if constraint.format and not (calls and calls.forced):
        ways.append(_formatted(lark, constraint.format))
    elif calls and not calls.forced:
        ways.append(lead := prose(lark, calls))
    if calls:
        ways.append(call_block(lark, calls, lead, all_strict=all_strict))
    if constraint.reasoning == "none":
        return lark.finish(either(*ways))
    opens, closes = map(literal, THINK_TAGS)
    if constraint.reasoning == "begun":
        return lark.finish(f"{lark.rule(f'{ANY_TEXT} {closes}', '[lazy]')} {_SPACE} {either(*ways)}")
    return lark.finish(f"({lark.rule(f'{_SPACE} {opens} {ANY_TEXT} {closes}', '[lazy]')} {_SPACE})? {either(*ways)}")


def _formatted(lark: Lark, wanted: Format) -> str:
    value = wanted.value
    match wanted.kind:
        case "json":
            values = Values(lark, json.loads(value) if isinstance(value, str) else value, INDENTED)
            return values.rule(values.whole())
        case "regex":
            return lark.grammar(f"start: {regex(value)}")
        case "choice":
            return lark.terminal(either(*(literal(text) or '""' for text in value)))
        case "grammar":
            return lark.grammar(any_to_lark(value))


def _tried(grammar: str) -> str:
    if len(grammar.encode()) > MAX_GRAMMAR_BYTES:
        raise ValueError(f"its grammar is over the limit of {MAX_GRAMMAR_BYTES} bytes")
    matcher = byte_matcher(grammar)
    matcher.compute_bitmask()
    if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise ValueError(problem)
    return grammar


def _answer(line: bytes) -> Answer:
    try:
        return Answer(grammar=build(msgspec.json.decode(line, type=Constraint)))
    except RecursionError:
        return Answer(error="it is nested too deeply")
    except Exception as error:
        return Answer(error=str(error)[:500].encode(errors="replace").decode())


def main() -> Iterator[Answer]:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin.buffer:
            signal.setitimer(signal.ITIMER_PROF, COMPILE_S)
            answer = thread.submit(_answer, line).result()
            signal.setitimer(signal.ITIMER_PROF, 0)
            yield answer
