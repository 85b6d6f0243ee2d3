"""From a request to its grammar: what that allows, and what is refused."""

import dataclasses
import json
import random

import jsonschema
import pytest

from muster.front.constraints.build import build
from muster.front.constraints.constraint import Constraint, Format, Offer
from muster.front.replies.calls import Call
from muster.front.replies.forms import FORMS
from muster.front.replies.reader import ReplyReader
from tests.front.grammars import allows, calls_in, walk
from tests.front.harness import HELLO, Front, error_of
from tests.support.schemas import random_schema

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "array", "items": {"type": "integer"}}},
    "required": ["city"],
}
OFFERS = [Offer("get", {}, True), Offer("get.weather", WEATHER, True), Offer("loose", {"not": {}}, False)]
GOOD, BAD = Call.of("get.weather", {"city": 'Köln "1"', "days": [1, 2]}), Call.of("get.weather", {"days": [1]})


def written(form, *calls):
    return FORMS[form].write(calls).replace("""'Köln "1"'""", r'"Köln \"1\""')  # Python's quotes, as JSON's


@pytest.mark.parametrize("form", FORMS)
def test_whatever_a_forced_call_may_be_is_read_as_valid_arguments(form):
    syntax, ended = FORMS[form].syntax, 0
    ends = [*'"]},', "null", "12", syntax.end, syntax.parameters.end if syntax.parameters else ""]
    for seed in range(40):
        schemas = {name: random_schema(f"{name} {seed}", ["a", "b-c", "größe", "name"]) for name in ("f", "f2")}
        offers = [Offer(name, schema, True) for name, schema in schemas.items()]
        if text := walk(build(Constraint(calls=calls_in(form, offers, forced=True))), random.Random(seed), ends):
            parts, ended = ReplyReader(FORMS[form], schemas).read(text, final=True), ended + 1
            assert parts.calls and not parts.content, text
            for call in parts.calls:
                jsonschema.validate(call.values, schemas[call.name])
    assert ended > 30


@pytest.mark.parametrize("form", FORMS)
def test_a_model_may_write_prose_and_calls_as_it_was_trained_to_but_no_invalid_call(form):
    auto, forced = (build(Constraint(calls=calls_in(form, OFFERS, forced=forced))) for forced in (False, True))
    several = written(form, GOOD, Call.of("get", {}), Call.of("loose", {"any": 1, "other": [2]}))
    for text in (written(form, GOOD), several):
        assert allows(auto, text) and allows(auto, f"Let me look.\n\n{text}") and allows(forced, text)
        assert not allows(forced, f"Let me look.\n\n{text}")
    for text in ("", 'No [1], <b> or {"name": "Ann"} is a call.'):
        assert allows(auto, text) and not allows(forced, text)
    for text in (written(form, BAD), "So: " + written(form, GOOD, BAD), written(form, Call.of("get", {"a": 1}))):
        assert not allows(auto, text)
    assert not allows(build(Constraint(calls=calls_in(form, OFFERS, several=False))), several)


@pytest.mark.parametrize("form", FORMS)
def test_with_tools_and_a_format_the_reply_is_either(form):
    grammar = build(Constraint(Format("json", WEATHER, "format"), calls_in(form, OFFERS)))
    assert allows(grammar, written(form, GOOD)) and allows(grammar, '{\n  "city": "Bonn"\n}')
    assert not allows(grammar, "Bonn")


GLM_46 = "\n<tool_call>get.weather\n<arg_key>city</arg_key>\n<arg_value>Bonn</arg_value>\n</tool_call>"


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("glm", GLM_46 + "\n<tool_call>get\n</tool_call>"),
        ("deepseekv32", written("deepseekv32", Call.of("get", {})).replace('">\n', '">\n\n')),
        ("qwen3_coder", written("qwen3_coder", Call.of("loose", {"on": True})).replace("true", "True")),
        ("glm", written("glm", Call.of("loose", {"code": '"""A."""', "file": '{\n  "a": 1,\n'}))),
        ("pythonic", "[loose(on=True, off=[False, None])]"),
    ],
)
def test_a_call_may_be_spelled_as_the_models_own_template_spells_it(form, text):
    assert allows(build(Constraint(calls=calls_in(form, OFFERS, forced=True))), text)


def test_a_call_with_line_ends_is_streamed_before_it_closes():
    parts = ReplyReader(FORMS["glm"], {"get.weather": WEATHER}).read(GLM_46[:-24], streamed=True)
    assert parts.calls == [Call("get.weather", '{"city": "Bonn')]


def grammar_for(front, path="/v1/chat/completions", **body):
    front.say("x")
    prompt = {"/generate": {"text": "a"}, "/v1/completions": {"prompt": "a"}}.get(path, {"messages": HELLO})
    response = front.http.post(path, json=prompt | body)
    assert response.status_code == 200, response.text
    return front.engine.requests[-1][1].grammar


def test_every_spelling(front):
    schema, ebnf, lark = {"enum": [1, 2]}, 'root ::= "1" | two\ntwo ::= [2]', 'start: "1" | "2"'
    sglang = [{"json_schema": json.dumps(schema)}, {"regex": "[12]"}, {"ebnf": ebnf}]
    vllm = [{"json": schema}, {"regex": "1|2"}, {"choice": ["1", "2"]}, {"grammar": ebnf}, {"grammar": lark}]
    bodies = [*sglang, *({"structured_outputs": one} for one in vllm)]
    bodies += [{f"guided_{key}": value} for one in vllm for key, value in one.items()]
    bodies += [{"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}]
    grammars = [
        grammar_for(front, path, **one) for one in bodies for path in ("/v1/chat/completions", "/v1/completions")
    ]
    for grammar in grammars + [grammar_for(front, "/generate", sampling_params=one) for one in sglang]:
        assert [allows(grammar, text) for text in ("1", "2", "3", "12", "")] == [True, True, False, False, False]
    anything = grammar_for(front, response_format={"type": "json_object"})
    assert (
        allows(anything, '{"a": [1, {}]}') and not allows(anything, "[1]") and not allows(anything, "{" + " " * 9 + "}")
    )


def test_a_grammar_begins_after_the_reasoning(smollm_text):
    with Front(dataclasses.replace(smollm_text, reasons=True)) as front:
        grammar = grammar_for(front, regex="1+")
        assert allows(grammar, "11") and allows(grammar, "<think>\n2 or <b>?</think>\n\n11")
        assert not allows(grammar, "<think>11") and not allows(grammar, "<think></think>2</think>1")
        for begun, good, bad in (("<think>So", " 2.</think>1", "1"), ("<think></think>", "1", "<think></think>1")):
            messages = [*HELLO, {"role": "assistant", "content": begun}]
            grammar = grammar_for(front, regex="1+", messages=messages, continue_final_message=True)
            assert allows(grammar, good) and not allows(grammar, bad)


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize(
    ("bounds", "good", "bad"),
    [
        ({"minimum": -(2**63), "maximum": 2**63 - 1}, -1234567890123456789, 2**63),
        ({"minimum": 0, "maximum": 2**64 - 1}, 1234567890123456789, 2**64),
        ({"minimum": -1.7e308, "maximum": 1.7e308}, 2**63, 2 * 10**308),
        ({"minimum": 2**53 + 1}, 2**53 + 9, 2**53),
        ({"exclusiveMinimum": 2**53}, 2**53 + 9, 2**53),
        ({"minimum": 0, "maximum": 2**60 - 1}, 2**59 + 1, 2**60),
        ({"exclusiveMaximum": -(2**58)}, -(2**61) - 1, -(2**58)),
    ],
)
def test_a_bound_that_a_double_cannot_hold_is_kept(kind, bounds, good, bad):
    schema = {"properties": {"const": {"type": kind, **bounds}}}
    grammar = build(Constraint(Format("json", schema, "json_schema")))
    assert allows(grammar, json.dumps({"const": good})) and not allows(grammar, json.dumps({"const": bad}))


def chain(length, link):
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {}}}


def test_what_cannot_be_enforced_gets_a_400_that_says_why_and_the_server_goes_on(front):
    cases = [
        ("json_schema", {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ("json_schema", {"type": "integer", "not": {"multipleOf": 3}}, "negation of multipleOf"),
        ("json_schema", {"type": "object", "unevaluatedProperties": False}, "unevaluatedProperties"),
        ("json_schema", {"type": "text"}, 'type cannot be "text"'),
        ("json_schema", {"properties": ["a"]}, "properties cannot be"),
        ("json_schema", {"pattern": "(a$)+"}, "a$"),
        ("json_schema", {"$ref": "#/$defs/absent"}, "absent"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 2}, "no value fits"),
        ("json_schema", {"multipleOf": 3, "minimum": 2**64}, "beyond 2^53"),
        ("json_schema", "{", "line 1"),
        ("json_schema", {"description": "x" * 600_000}, "over the limit"),
        ("json_schema", chain(4000, lambda inner: {"allOf": [inner, {"type": "object"}]}), "nested too deeply"),
        ("regex", "(?<=a)b", "look"),
        ("ebnf", "root ::= absent", "absent"),
        ("guided_choice", [], "length"),
        ("response_format", {"type": "json_schema"}, "json_schema"),
    ]
    for name, value, said in cases:
        error = error_of(front.http.post("/v1/completions", json={"prompt": "a", "stream": True, name: value}))
        assert (error["param"], said in error["message"]) == (name, True), error
    for name, value in (("guided_regex", "b"), ("ignore_eos", True)):
        assert (
            error_of(front.http.post("/v1/completions", json={"prompt": "a", "regex": "a", name: value}))["param"]
            == name
        )
    assert not front.engine.requests
    wide = {"properties": {f"k{n}": {"type": "null"} for n in range(1500)}}
    assert allows(grammar_for(front, json_schema=wide), '{"k7": null, "k1400": null}')
