"""The grammar of a shape's numbers. Bounds are compared digit by digit, so they are exact at any size."""

from decimal import Decimal
from typing import Any

from muster.front.constraints.lark import Lark, either, regex
from muster.front.constraints.shapes import Shape

INTEGER = "-?(0|[1-9][0-9]*)"
_DECIMAL = rf"{INTEGER}(\.[0-9]+)?"
_NUMBER = f"{_DECIMAL}([eE][+-]?0?[12]?[0-9]{{1,2}})?"  # a larger exponent would overflow a double
_FRACTIONAL = r"-?[0-9]{1,9}\.[0-9]{0,5}[1-9][0-9]*"  # which no double takes for an integer
_MOST_PARTS = 256  # of one, for a step whose fractions are listed
_EXACT = 2**53  # llguidance rounds each bound to a double


def numbers(lark: Lark, shape: Shape) -> str:
    """Raises ValueError for demands that cannot be enforced."""
    steps, unwanted = shape.all("multipleOf"), shape.all("not multipleOf")
    if set(unwanted) - {1} or (unwanted and steps):
        raise ValueError("the negation of multipleOf cannot be enforced")
    if not steps:
        parts = [regex(_DECIMAL if shape.rules else _NUMBER)]
    elif shape.step == 1:
        parts = [regex(INTEGER)]
    elif shape.step * 10 ** (places := len(str(shape.step.denominator)) - 1) == 1:
        parts = [regex(rf"{INTEGER}(\.[0-9]{{1,{places}}})?")]
    elif shape.step.numerator == 1 and (parts_of_one := shape.step.denominator) <= _MOST_PARTS:
        fractions = (str(Decimal(count) / parts_of_one).removeprefix("0.") for count in range(parts_of_one))
        parts = [regex(rf"{INTEGER}(\.({'|'.join(fractions)})0*)?")]
    else:
        return _multiples(lark, shape)
    if unwanted:
        parts.append(regex(_FRACTIONAL))
    if low := shape.bound("minimum"):
        parts.append(_above(Decimal(str(low[0])), or_equal=not low[1]))
    if high := shape.bound("maximum"):
        parts.append("~" + _above(Decimal(str(high[0])), or_equal=high[1]))
    return lark.terminal(" & ".join(parts))


def _above(bound: Decimal, *, or_equal: bool) -> str:
    """A terminal's expression that, of all decimals, matches those above `bound`."""
    if bound < 0 or (bound == 0 and or_equal):
        return f'(~("-" {_above(bound.copy_abs(), or_equal=not or_equal)}))'
    whole, _, fraction = f"{bound.copy_abs():f}".partition(".")
    fraction, places = fraction.rstrip("0"), len(whole)
    digits = whole if fraction else whole.rstrip("0")
    larger = [f"[1-9][0-9]{{{places},}}", *(f"{start}[0-9]{{{places - at - 1}}}" for at, start in _larger(digits))]
    if fraction:
        starts = [*(start for _, start in _larger(fraction)), fraction]
        rest, equal = rf"{whole}\.({'|'.join(starts)})[0-9]*", rf"{whole}\.{fraction}0*"
    else:
        rest, equal = rf"{digits}[0-9]{{{places - len(digits)}}}(\.[0-9]+)?", rf"{whole}(\.0+)?"
    at_least = either(regex(rf"({'|'.join(larger)})(\.[0-9]+)?"), regex(rest))
    return at_least if or_equal else f"({at_least} & ~{regex(equal)})"


def _larger(digits: str) -> list[tuple[int, str]]:
    """For each place, a pattern for the starts that are equal before it and larger at it."""
    return [(at, f"{digits[:at]}[{int(digit) + 1}-9]") for at, digit in enumerate(digits) if digit != "9"]


def _multiples(lark: Lark, shape: Shape) -> str:
    """llguidance does the division. It is given the first and the last multiple as its bounds."""
    step = shape.step
    schema: dict[str, Any] = {"type": "integer" if step.denominator == 1 else "number", "multipleOf": float(step)}
    for keyword, inwards in (("minimum", 1), ("maximum", -1)):
        if (edge := shape.outermost(keyword)) is not None:
            if edge * inwards >= _EXACT:
                raise ValueError(f"multipleOf cannot be enforced with a {keyword} beyond 2^53")
            schema[keyword] = max(-_EXACT, min(float(edge), _EXACT))
    return lark.json(schema)
