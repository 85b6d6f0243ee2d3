"""Reading a JSON body into a typed request. A field is used, known to change nothing, or refused by name."""

import codecs
import difflib
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

import msgspec

from muster.errors import RequestError
from muster.front.constraints.constraint import Constraint
from muster.front.http.turns import aside
from muster.front.params import Params, check_choices
from muster.front.routes.formats import FormatFields

# Each becomes an object, in one call that holds up the whole process. Token ids cost a tenth as much, and are spared.
MAX_VALUES = 400_000
_INLINE_BYTES = 64 << 10
_SLICE_BYTES = 256 << 10
_DIGITS_ALIKE = bytes.maketrans(b"123456789", b"0" * 9)
_READER = ThreadPoolExecutor(1)  # so that the holds of several large bodies do not add up

T = TypeVar("T")
Body = TypeVar("Body", bound=msgspec.Struct)

Number = int | float  # msgspec 0.21 fails badly on an integer that is too large to become a float

ANY_VALUE = None
# Fields that muster does not act on, each with the values at which it would change nothing.
Neutral = Mapping[str, tuple[Any, ...] | None]


Salt = Annotated[str, msgspec.Meta(max_length=1024)]


class SamplingFields(FormatFields, kw_only=True):
    """What all routes spell alike."""

    n: int = 1
    temperature: Number = 1.0
    top_p: Number = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    presence_penalty: Number = 0.0
    frequency_penalty: Number = 0.0
    repetition_penalty: Number = 1.0
    skip_special_tokens: bool = True
    min_p: Number = 0.0
    min_tokens: int = 0
    min_new_tokens: int = 0
    logit_bias: dict[int, Number] = {}

    def sampling_fields(self) -> dict[str, Any]:
        """For Params."""
        wanted = self.format()
        return {name: getattr(self, name) for name in _AS_IN_PARAMS} | {
            "min_tokens": self.min_tokens or self.min_new_tokens,
            "constraint": wanted and Constraint(wanted),
        }


_AS_IN_PARAMS = [name for name in SamplingFields.__struct_fields__ if name in Params.__struct_fields__]
NEUTRAL_SAMPLING: Neutral = {"spaces_between_special_tokens": ANY_VALUE}  # muster never adds any
_LIMITS = ("max_tokens", "max_completion_tokens", "max_new_tokens", "max_output_tokens")
_HOMES = {
    "messages": "in a request to /v1/chat/completions",
    "prompt": "in a request to /v1/completions",
    "input_ids": "at the top of a request to /generate",
    "sampling_params": "at the top of a request to /generate",
    "thinking": "in a request to /v1/chat/completions",
    "enable_thinking": "in a request to /v1/chat/completions",
}


class _Addressed(msgspec.Struct):
    model: str = ""


def named_model(body: bytes) -> str:
    """Empty if it names none, or is no JSON. No other value becomes an object, so this is quick at any size."""
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=_Addressed).model
    except (msgspec.DecodeError, ValueError, RecursionError):
        return ""


async def read_body(body: bytes, read: Callable[[dict[str, Any]], T], *, with_ids: bool = True) -> T:
    """What `read` makes of its JSON object."""
    return await aside(
        lambda: read(read_object(body, with_ids=with_ids)), unless=len(body) <= _INLINE_BYTES, threads=_READER
    )


def read_object(body: bytes, *, with_ids: bool = True) -> dict[str, Any]:
    if len(body) > MAX_VALUES:
        check_values(_count_values(body, with_ids), "the request body")
    try:
        value = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        suspect = any(sign in body for sign in (b"NaN", b"Inf", b"\\ud", b"\\uD"))
        hint = "; NaN, Infinity and lone surrogates are not allowed" if suspect else ""
        raise RequestError(f"the request body is not valid JSON ({error}){hint}") from None
    if not isinstance(value, dict):
        raise RequestError("the request body must be a JSON object")
    return value


def check_values(count: int, where: str) -> None:
    if count > MAX_VALUES:
        message = f"there are over {MAX_VALUES} JSON keys and values in {where}, token ids aside; send fewer at once"
        raise RequestError(message, code="too_many_values")


def count_marks(text: bytes) -> int:
    """One of these comes before each key and each value in JSON."""
    return sum(map(text.count, (b",", b":", b"[", b"{")))


def _count_values(body: bytes, with_ids: bool) -> int:
    """Without decoding it, a slice at a time, and no further than the limit."""
    count, in_string, escape = 0, False, b""
    for start in range(0, len(body), _SLICE_BYTES):
        text = (escape + body[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        runs = text.split(b'"')
        outside = b'"'.join(runs[1::2] if in_string else runs[::2])
        in_string ^= len(runs) % 2 == 0
        count += count_marks(outside) - (outside.translate(_DIGITS_ALIKE).count(b"0,") if with_ids else 0)
        if count > MAX_VALUES:
            break
    return count


def read_fields(
    given: dict[str, Any], kind: type[Body], neutral: Neutral, defaults: dict[str, Any] | None = None
) -> Body:
    """A null stands for a field that is left out."""
    fields = (defaults or {}) | {name: value for name, value in given.items() if value is not None}
    for name, value in fields.items():
        if name in kind.__struct_fields__:
            continue
        if name not in neutral:
            raise unsupported(name[:100], _remedy(name[:100], kind.__struct_fields__))
        if (values := neutral[name]) is not ANY_VALUE and value not in values:
            raise unsupported(name, f"leave it out or send {msgspec.json.encode(values[0]).decode()}")
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)[^`]*`$", str(error)) or re.search(r"field `(\w+)`$", str(error))
        raise RequestError(f"invalid request: {str(error)[:500]}", param=named[1] if named else None) from None


def _remedy(unknown: str, known: tuple[str, ...]) -> str:
    """Leaving out a misspelt or misplaced field would lose what it asked for."""
    if unknown in _HOMES:
        return f"it belongs {_HOMES[unknown]}"
    if "sampling_params" in known and unknown in (*SamplingFields.__struct_fields__, *_LIMITS):
        return "sampling settings belong in sampling_params"
    if unknown in _LIMITS:
        meant = [name for name in known if name in _LIMITS]
    else:
        meant = difflib.get_close_matches(unknown, known, n=1, cutoff=0.85)
    return f"did you mean {meant[0]}?" if meant else "leave it out"


def unsupported(name: str, remedy: str) -> RequestError:
    return RequestError(f"the parameter {name} is not supported; {remedy}", param=name, code="unsupported_parameter")


def read_prompts(value: Any, param: str) -> list[Any]:
    """One prompt or a batch, each text or token ids, as a batch. The Generator checks the ids."""
    if isinstance(value, str) or (isinstance(value, list) and not (value and isinstance(value[0], str | list))):
        return [value]
    if isinstance(value, list):
        check_choices(len(value), param)
        if all(isinstance(prompt, str | list) for prompt in value):
            return value
    raise RequestError(f"{param} must be a text, a list of token ids, or a list of either", param=param)


def finite(logprob: float | None) -> float:
    """JSON has no infinity; OpenAI writes -9999 for a token that is all but impossible."""
    return logprob if logprob is not None and logprob > -9999.0 else -9999.0
