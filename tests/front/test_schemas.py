"""A schema's grammar can write every valid value and no other: as a format, and in each form of a call."""

import calendar
import datetime
import decimal
import ipaddress
import itertools
import json
import random
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from jsonschema import Draft202012Validator

from muster.front.constraints.build import build
from muster.front.constraints.constraint import Constraint, Format, Offer
from muster.front.constraints.patterns import is_found
from muster.front.replies.calls import Call
from muster.front.replies.forms import FORMS
from muster.front.replies.pythonic import write_argument
from muster.front.replies.reader import ReplyReader
from muster.protocol.requests import Vocabulary
from muster.workers.sampling.grammars import Grammars
from tests.front.grammars import allows, calls_in

WAYS = ["format", *FORMS]
UNMARKED = ("glm", "qwen3_coder")  # nothing in them tells a string from another value


def grammar_in(way, schema):
    if way == "format":
        return build(Constraint(Format("json", schema, "format")))
    return build(Constraint(calls=calls_in(way, [Offer("f", schema, True)], forced=True, several=False)))


def written(way, arguments):
    if way == "format":
        return json.dumps(arguments, ensure_ascii=False)
    if way == "pythonic":  # with JSON's quotes
        names = (write_argument(key, 0).removesuffix("0").replace("'", '"') for key in arguments)
        return f"[f({', '.join(map(str.__add__, names, (written('format', one) for one in arguments.values())))})]"
    return FORMS[way].write([Call.of("f", arguments)])


def read(way, schema, text):
    if way == "format":
        return json.loads(text)
    (call,) = ReplyReader(FORMS[way], {"f": schema}).read(text, final=True).calls
    return call.values


def orders(value):
    """The value with its keys in every order."""
    if isinstance(value, list):
        return map(list, itertools.product(*map(orders, value)))
    if not isinstance(value, dict):
        return [value]
    return (
        dict(zip(keys, values, strict=True))
        for keys in itertools.permutations(value)
        for values in itertools.product(*(orders(value[key]) for key in keys))
    )


def outcomes(way, schema, grammar, value):
    """What the client gets if the model sets out to write `value`, and the grammar lets it."""
    texts = (written(way, one) for one in orders(value))
    return [read(way, schema, text) for text in texts if allows(grammar, text)]


def same(one, other):
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)  # to Python, True is 1


SCALARS = [None, True, False, -1, 0, 2, 7, 2.5, "", "a", "ab", "Köln", "a b", "b<c", "[a]"]
KEYS = ["a", "b", "c-d"]


def random_value(rng, depth):
    match rng.randrange(4) if depth else None:
        case 0:
            return [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
        case 1:
            return random_object(rng, depth)
    return rng.choice(SCALARS)


def random_object(rng, depth):
    return {key: random_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randint(0, 3))}


def random_logic(rng, depth, kind=None):
    """A schema in which alternatives overlap, and conditions and negations nest."""

    def inner(own=None):
        return random_logic(rng, depth - 1, own)

    def some(values):
        return rng.sample(values, rng.randint(1, 2))

    kind = kind or rng.choice(["string", "number", "integer", "boolean", "null", *["array", "object"][: max(depth, 0)]])
    choices = {
        "string": [
            lambda: {rng.choice(["minLength", "maxLength"]): rng.randint(1, 3)},
            lambda: {"pattern": rng.choice(["^a", "b$", "^a$|n$", "^(?!a).", "^[^ ]*$"])},
        ],
        "number": [lambda: {rng.choice(["minimum", "maximum", "exclusiveMinimum"]): rng.choice([0, 2, 2.5])}],
        "integer": [lambda: {"maximum": 2}, lambda: {"exclusiveMinimum": -1}],
        "array": [
            lambda: {"items": inner()},
            lambda: {"prefixItems": [inner()]},
            lambda: {rng.choice(["minItems", "maxItems"]): rng.randint(1, 2)},
        ],
        "object": [
            lambda: {"properties": {key: inner() for key in some(KEYS)}},
            lambda: {"properties": {key: inner() for key in some(KEYS)}, "additionalProperties": False},
            lambda: {"required": some(KEYS)},
            lambda: {rng.choice(["minProperties", "maxProperties"]): 1},
            lambda: {"dependentRequired": {"a": ["b"]}},
        ],
    }.get(kind, [dict])
    if depth > 0:
        choices += [
            lambda: {rng.choice(["anyOf", "oneOf", "oneOf", "allOf"]): [inner(kind), inner(kind)]},
            lambda: rng.choice([{"not": inner(kind)}, {"if": inner(kind), "then": inner(kind)}]),
        ]
    schema = {"type": kind} | rng.choice(choices)() | rng.choice(choices)()
    if depth == 1 and kind != "object" and rng.random() < 0.5:
        return {rng.choice(["anyOf", "oneOf"]): [schema, rng.choice([inner(), {"enum": rng.sample(SCALARS, 4)}])]}
    return schema


@pytest.mark.parametrize("way", WAYS)
def test_every_valid_instance_can_be_written_and_no_other(way):
    counts = {True: 0, False: 0}
    for seed in range(30):
        rng = random.Random(f"{way} {seed}")
        schema = random_logic(rng, 2, "object")
        is_valid = Draft202012Validator(schema).is_valid
        values = [random_object(rng, rng.randint(1, 2)) for _ in range(25)]
        try:
            grammar = grammar_in(way, schema)
        except ValueError as error:
            assert "cannot be enforced" in str(error) or not any(map(is_valid, values)), schema
            continue
        for value in values:
            got = outcomes(way, schema, grammar, value)
            assert all(map(is_valid, got)), (schema, value)
            counts[is_valid(value)] += 1
            if is_valid(value) and same(read(way, schema, written(way, value)), value):
                assert any(same(one, value) for one in got), (schema, value)
            elif is_valid(value):  # only a text that is spelled the same can stand in a value's way
                assert way in UNMARKED and written(way, read(way, schema, written(way, value))) == written(way, value)
    assert min(counts.values()) > 150


STRING, NULL = {"type": "string"}, {"type": "null"}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
ENDS = "</function></tool_call></｜DSML｜invoke>"
CASES = [
    ({"oneOf": [STRING, NULL]}, ["Bonn", None], []),
    ({"allOf": [STRING, {"minLength": 2}, {"minLength": 3}]}, ["abc"], ["ab"]),
    ({"oneOf": [STRING | {"pattern": r"^\d+px$"}, {"type": "integer"}]}, ["12px", 12], ["px"]),
    ({"type": ["string", "array"], "items": {"type": "integer"}}, ["[a] b", [1]], [["a"]]),
    ({"anyOf": [STRING, {"required": ["a"]}]}, ["a", {"a": 1}], [{}]),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, [1.5], [1]),
    (STRING | {"pattern": "^a$|^b|c$"}, ["a", "bx", "xc"], ["ax", "xb"]),
    (STRING | {"pattern": ZOD_EMAIL}, ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
    (STRING | {"not": {"enum": ["a"]}}, ["ab", "", 'a"\n'], ["a"]),
    ({"enum": ["a", "1", [1], 2]}, ["a", "1", [1], 2], [[2], "b"]),
    (STRING | {"format": "colour"}, ["red"], []),
    (STRING | {"format": "date"}, ["2028-02-29"], ["2027-02-29", "today"]),
    (STRING | {"format": "date-time"}, ["2000-02-29T23:59:59.5+01:00"], ["2100-02-29T00:00:00Z"]),
    (STRING | {"format": "ipv6"}, ["::", "1::", "::ffff:1.2.3.4", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2:3:4:5:6:7"]),
    (STRING | {"format": "uri"}, ["https://a@[::1]:80/b?c=%20#d", "urn:x"], ["/b", "http://a b"]),
    ({"enum": [1234567890123456789, [{"a": 2**53 + 1}]]}, [1234567890123456789, [{"a": 2**53 + 1}]], [[{"a": 2**53}]]),
    (
        {"type": "object", "propertyNames": {"pattern": "^a", "maxLength": 2}},
        [{"a": 1, "ab": 2}],
        [{"abc": 1}, {"b": 1}],
    ),
    ({"type": "object", "patternProperties": {"^a": {"minimum": 1}, "b$": {"maximum": 2}}}, [{"ab": 2}], [{"ab": 3}]),
    (
        {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True, "maxItems": 2},
        [[], [3, 1]],
        [[1, 1], [1, 2, 3]],
    ),
    ({"type": "array", "contains": NULL}, [[1, None, 2]], [[], [1]]),
    ({"oneOf": [{"type": "array", "items": STRING}, {"type": "array"}]}, [["a", 1]], [[], ["a"]]),
    (
        {"$ref": "#tree", "$defs": {"t": {"$anchor": "tree", "type": "array", "items": {"$ref": "#tree"}}}},
        [[[], [[]]]],
        [[1]],
    ),
]


@pytest.mark.parametrize("way", WAYS)
def test_values_that_take_more_than_a_type(way):
    for inner, good, bad in CASES:
        schema = {"properties": {"v": inner}, "required": ["v"], "additionalProperties": False}
        grammar = grammar_in(way, schema)
        for value in good:
            assert {"v": value} in outcomes(way, schema, grammar, {"v": value}), (inner, value)
        for value in bad:
            assert not outcomes(way, schema, grammar, {"v": value}), (inner, value)


@pytest.mark.parametrize("way", WAYS)
def test_any_key_and_any_markup_but_a_values_own_end_can_be_written(way):
    schema, value = {"properties": {"$first name": STRING}}, {"$first name": ENDS}
    assert outcomes(way, schema, grammar_in(way, schema), value) == [value]


@pytest.mark.parametrize("form", [*UNMARKED, "deepseekv32"])
@pytest.mark.parametrize("demand", [{"minLength": 5}, {"pattern": "z$"}, {"not": {"const": "ab"}}])
def test_a_string_without_quotes_cannot_end_early_by_holding_its_end_tag(form, demand):
    grammar, tag = grammar_in(form, {"properties": {"v": STRING | demand}}), FORMS[form].syntax.parameters.end.strip()
    assert allows(grammar, written(form, {"v": "ab</z"})) and not allows(grammar, written(form, {"v": f"ab{tag}z"}))


@pytest.mark.parametrize("form", [*UNMARKED, "deepseekv32"])
@pytest.mark.parametrize("most", [64, 1024, 65535])
def test_a_long_limit_on_a_string_does_not_exhaust_the_lexer_with_a_real_vocabulary(form, most, smollm_text, real):
    schema = {"properties": {"v": STRING | {"minLength": 1, "maxLength": most}}}
    matcher = real.compile(grammar_in(form, schema)).start
    for token in smollm_text.tokenizer.encode(
        written(form, {"v": "The weather in Köln is <b>fine</b>."}), add_special_tokens=False
    ):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()
    assert matcher.is_accepting()


@pytest.fixture(scope="module")
def real(smollm_text):
    grammars, tokenizer = Grammars(samples=True), smollm_text.tokenizer
    grammars.take(
        Vocabulary(list(map(tokenizer.bytes_of, range(49152))), [*tokenizer.special_ids()], [tokenizer.eos_id])
    )
    return grammars


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = []


EVERYDAY = [
    (datetime.date, "2024-02-29"),
    (datetime.datetime, "2024-02-29T10:00:00Z"),
    (datetime.timedelta, "P1DT1H30S"),
    (decimal.Decimal, "1.50"),
    (pydantic.UUID4, uuid.UUID(int=5, version=4)),
    (pydantic.FilePath, __file__),
    (pydantic.SecretStr, "a"),
    (ipaddress.IPv4Network, "10.0.0.0/8"),
    (bytes, b"a"),
    (tuple[int, str], (1, "a")),
    (set[Literal["a", "b"]], {"a", "b"}),
    (dict[Literal["a", "b"], int], {"b": 1}),
    (dict[uuid.UUID, int], {uuid.UUID(int=5): 1}),
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")] | None, {"kind": "dog", "friends": [{"kind": "dog"}]}),
]


@pytest.mark.parametrize("way", ["format", "glm", "pythonic", "deepseekv32"])
def test_what_pydantic_writes_for_everyday_types(way):
    for annotation, value in EVERYDAY:
        model = pydantic.create_model("Model", v=annotation)
        schema, wanted = model.model_json_schema(), model(v=value)
        got = outcomes(way, schema, grammar_in(way, schema), wanted.model_dump(mode="json"))
        assert got and Draft202012Validator(schema).is_valid(got[0]), annotation


@pytest.mark.parametrize("step", [None, 1, 3, 0.25])
def test_a_number_is_held_to_its_bounds_exactly(step):
    rng, edges = random.Random(step or 0), [-100, -2.5, -2, -0.25, 0, 0.05, 2, 2.25, 2.5, 9, 10, 19.75, 100, 1200]
    for _ in range(20):
        low, high = sorted(rng.sample(edges, 2))
        bounds = {rng.choice(["minimum", "exclusiveMinimum"]): low, rng.choice(["maximum", "exclusiveMaximum"]): high}
        schema = {"type": ["number", "null"], **bounds} | ({"multipleOf": step} if step else {})
        grammar, is_valid = grammar_in("format", schema), Draft202012Validator(schema).is_valid
        for value in {edge + gap for edge in edges for gap in (-1, -0.25, 0, 0.125, 1)}:
            assert allows(grammar, f"{value:g}") == is_valid(value), (schema, value)


def test_a_price_has_at_most_two_decimals():
    grammar = grammar_in("format", {"type": "number", "multipleOf": 0.01, "exclusiveMinimum": 0})
    assert [text for text in ("2", "1.5", "0.07", "0.00", "1.005") if allows(grammar, text)] == ["2", "1.5", "0.07"]


def test_only_dates_that_exist_can_be_written():
    grammar = grammar_in("format", STRING | {"format": "date"})
    for year in range(1, 2500):
        assert allows(grammar, f'"{year:04}-02-29"') == calendar.isleap(year)
    for month, day in itertools.product(range(14), range(33)):
        exists = 1 <= month <= 12 and 1 <= day <= calendar.monthrange(2027, month)[1]
        assert allows(grammar, f'"2027-{month:02}-{day:02}"') == exists


@pytest.mark.parametrize(
    "pattern", ["a", "^a|b$", "(^|b)a($|b)", "^(?=.*a)(?!.*bb).{2}", "^a(?:(?=b).+|c)?$", "(?i)^A[|(]?b", "^$", ""]
)
def test_a_pattern_is_found_where_python_finds_it(pattern):
    for text in map("".join, itertools.chain(*(itertools.product("abc", repeat=count) for count in range(5)))):
        assert is_found(pattern, text) == bool(re.search(pattern, text)), text
