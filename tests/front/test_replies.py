"""Reasoning and tool calls, from raw text up to the client."""

import dataclasses
import json
import random

import pytest

from muster.front.replies.calls import Call
from muster.front.replies.forms import FORMS
from muster.front.replies.reader import ReplyReader
from muster.front.text.markers import Markers
from tests.front.harness import HELLO, MODEL, Front

PROPERTIES = {"city": {"type": "string"}, "code": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "days": {}}
SCHEMAS = {"get-weather": {"type": "object", "properties": PROPERTIES}, "f": {}, "g": {}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
TWO_CALLS = [("get-weather", {"city": "Köln", "code": "10115", "days": [1, 2]}), ("f", {})]
JSON = '{"city": "Köln", "code": "10115", "days": [1, 2]}'
AS_MODELS_WRITE = {
    "pythonic": "[get-weather(city='Köln', code=\"10115\", days=[1, 2]), f()]",
    "llama3": f'{{"name": "get-weather", "parameters": {JSON}}}; '
    '{"type": "function", "name": "f", "parameters": {}}',
    "qwen": f'<tool_call>\n{{"name": "get-weather", "arguments": {JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=get-weather>\n<parameter=city>\nKöln\n</parameter>\n<parameter=code>\n"
    "10115\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=f>\n</function>\n</tool_call>",
    "glm": "<tool_call>get-weather<arg_key>city</arg_key><arg_value>Köln</arg_value>\n<arg_key>code</arg_key>\n"
    "<arg_value>10115</arg_value><arg_key>days</arg_key><arg_value>[1, 2]</arg_value></tool_call>"
    "<tool_call>f\n</tool_call>",
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.get-weather:7<|tool_call_argument_begin|>"
    f"{JSON}<|tool_call_end|>\n<|tool_call_begin|> functions.f:8 <|tool_call_argument_begin|> {{}} <|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "deepseekv3": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get-weather\n```json\n{JSON}\n```"
    "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{}\n```<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>",
    "deepseekv31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get-weather<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>"
    "<｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseekv32": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="get-weather">\n'
    '<｜DSML｜parameter name="city" string="true">Köln</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="code" string="true">10115</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">[1, 2]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="f">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
}
AS_MODELS_WRITE["deepseekv4"] = AS_MODELS_WRITE["deepseekv32"].replace("function_calls", "tool_calls")


def read_pieces(form, pieces, cut_off=False, **options):
    reader = ReplyReader(FORMS[form], SCHEMAS, **options)
    parts = [*map(reader.read, pieces), reader.read("", final=True, cut_off=cut_off)]
    calls = [(call.name, call.values) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


def read(form, text, **options):
    """Reasoning, content and calls, having checked that they are the same however the text is cut."""
    whole, draw = read_pieces(form, [text], **options), random.Random(text)
    assert read_pieces(form, text, **options) == whole
    for _ in range(3):
        cuts = sorted(draw.choices(range(len(text) + 1), k=draw.randint(1, 8)))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read_pieces(form, pieces, **options) == whole, pieces
    return whole


@pytest.mark.parametrize("form", FORMS)
def test_calls_as_models_write_them(form):
    written = AS_MODELS_WRITE[form]
    assert read(form, written) == ("", "", TWO_CALLS)
    reply = f"<think>\nI could use {written}\n</think>\n\nLet me see.\n\n{written}\nDone.\n"
    assert read(form, reply, reasons=True) == (f"I could use {written}", "Let me see.\n\nDone.\n", TWO_CALLS)


@pytest.mark.parametrize("form", [name for name, form in FORMS.items() if not form.head])
def test_reasoning_that_is_never_closed_may_end_in_calls(form):
    written, options = AS_MODELS_WRITE[form], {"reasons": True, "begun": "<think>"}
    assert read(form, f"Hm.\n\n{written}\n", **options) == ("Hm.", "", TWO_CALLS)
    assert read(form, f"Hm. {written}", cut_off=True, **options) == (f"Hm. {written}", "", [])
    for thoughts in (f"Hm. {written} Or not.", f"Hm. {written.replace('get-weather', 'other')}", FORMS[form].opener):
        assert read(form, thoughts, **options) == (thoughts, "", [])
    assert read(form, " no.</think>Yes", reasons=True, begun=f"<think>{written}") == (" no.", "Yes", [])


@pytest.mark.parametrize("form", FORMS)
def test_values_may_hold_brackets_quotes_and_the_closer(form):
    city = f"a ]) }} [g(x=1)] \" ' ''' \\ \\\" \n 🦀 {FORMS[form].closer} \\"
    arguments = {"city": city, "days": {"a": [[1.5, None], {"b": True}]}, "from": -3}
    assert read(form, FORMS[form].write([Call.of("get-weather", arguments)])) == ("", "", [("get-weather", arguments)])


@pytest.mark.parametrize("form", FORMS)
def test_a_call_cut_short_comes_back_as_text(form):
    written = AS_MODELS_WRITE[form]
    for end in range(written.index("[1, 2]")):
        _, content, calls = read(form, f"Wait. {written[:end]}", cut_off=True)
        assert (content, calls) == (f"Wait. {written[:end]}", [])


@pytest.mark.parametrize("form", FORMS)
def test_damaged_replies_read_the_same_however_cut_and_lose_no_text(form):
    draw, written = random.Random(form), AS_MODELS_WRITE[form]
    scraps = [*FORMS[form].markers, *" \n\\\"'[]{}()<>;", "<think>", "</think>", "f(", '"name"', "word", written]
    with_calls = 0
    for _ in range(80):
        text = draw.choice(["", written, written * 3])
        for _ in range(draw.randint(1, 5)):
            at = draw.randint(0, len(text))
            text = text[:at] + draw.choice(scraps) + text[at + draw.choice([0, 0, 3]) :]
        read(form, text, reasons=True, begun=draw.choice(["", "<think>", "<think>a <", written[:30]]))
        _, content, calls = read(form, text)
        assert calls or content == text
        if calls:
            with_calls += 1
    assert 10 < with_calls < 70


def streamed(form, pieces, cut_off=False):
    """The content, and each call as a client joins it."""
    reader, calls = ReplyReader(FORMS[form], SCHEMAS), []
    parts = [reader.read(piece, streamed=True) for piece in pieces]
    parts.append(reader.read("", final=True, cut_off=cut_off, streamed=True))
    for name, arguments in (piece for part in parts for piece in part.calls):
        calls.append(Call(name, arguments) if name else Call(calls[-1].name, calls.pop().arguments + arguments))
    return "".join(part.content for part in parts), calls


@pytest.mark.parametrize("form", FORMS)
def test_a_strings_start_is_passed_on_before_its_end_is_written(form):
    first = Call.of("g", {"a": [1, {"b": None}]} if form != "pythonic" else {"a": [1, {"b": 2.5}]})
    written = FORMS[form].write([first, Call.of("get-weather", {"days": 3, "city": 'Köln\n"am" \\ Rhein 🦀 and on'})])
    sent = Call("get-weather", r'{"days": 3, "city": "Köln\n\"am\" \\ Rhein 🦀')
    assert streamed(form, written[: written.index(" and on")], cut_off=True)[1] == [first, sent]


@pytest.mark.parametrize("form", FORMS)
def test_streamed_arguments_join_to_whole_ones(form):
    draw, scraps = (
        random.Random(form),
        [*FORMS[form].markers, *" \n\\\"'[]{}(),:", "1.50", "\\u00e9", "\\/", "''", '""'],
    )
    odd = {"city": '\n a\t"\\ </ \n', "code": None, "days": {"a": [[], {}, "", -1e-7, True]}, "from": ""}
    sources, unharmed = [AS_MODELS_WRITE[form], FORMS[form].write([Call.of("get-weather", odd)] * 2)], 0
    for _ in range(300):
        text = draw.choice(sources)
        for _ in range(draw.randint(0, 2)):
            at = draw.randint(0, len(text))
            text = text[:at] + draw.choice(scraps) + text[at:]
        whole, size = ReplyReader(FORMS[form], SCHEMAS).read(text, final=True), draw.choice([1, 3, 20])
        content, calls = streamed(form, [text[at : at + size] for at in range(0, len(text), size)])
        assert content == whole.content
        if not content:
            assert [(call.name, call.values) for call in calls] == [(call.name, call.values) for call in whole.calls]
            if calls == whole.calls:
                unharmed += 1
    assert unharmed > 100


def test_a_repeated_key_is_streamed_as_written_or_else_its_call_is_sent_anew():
    text = '<tool_call>{"name": "f", "arguments": {"a": 1, "a": 2}}</tool_call>'
    assert streamed("qwen", text)[1] == [Call("f", '{"a": 1, "a": 2}')]
    assert streamed("qwen", text.replace("2", r'"\/"'))[1] == [Call("f", '{"a": 1, "a'), Call("f", '{"a": "/"}')]


def test_a_forgotten_closing_tag_is_forgiven():
    assert read("qwen", '<tool_call>{"name": "f", "arguments": {"a": 1}}')[2] == [("f", {"a": 1})]


def test_pythonic_literals():
    text = (
        r'''[ f(a=(1,), b=(2), c=(), d=1e3, e=-.5, f=true, g=None, h=r'\d', i="""x"y""", j='\u00e9\n\d', k={1: 2},) ]'''
    )
    values = {"a": [1], "b": 2, "c": [], "d": 1000.0, "e": -0.5, "f": True, "g": None, "h": "\\d", "i": 'x"y'}
    assert read("pythonic", text)[2] == [("f", values | {"j": "é\n\\d", "k": {"1": 2}})]
    assert read("pythonic", r"[f(a='\ud83e\udd80')]")[2] == [("f", {"a": "🦀"})]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        *[("pythonic", text) for text in ("See [1] and [it's](here).", "[]", "[unknown(a=1)]", "[f(1)]", "[f(a=b)]")],
        *[("pythonic", f"[f(a={value})]") for value in ("1+1", "g()", "1e999", "1, a=2", r"'\ud83e'", "{[]: 1}")],
        ("pythonic", "[f(a=__import__('sys').exit())]"),
        ("pythonic", f"[f(a={'[' * 2000}{']' * 2000})]"),
        ("llama3", '{"name": "Ada", "born": 1815}'),
        ("llama3", "if (x) { return; }"),
        ("qwen", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("qwen", '<tool_call>{"name": "f", "arguments": {"a": "\\ud83e"}}</tool_call>'),
        ("qwen", f"<tool_call>{'[' * 2000}</tool_call>"),
    ],
    ids=lambda value: value[:24],
)
def test_what_is_no_call_stays_text(form, text):
    assert read(form, text) == ("", text, [])
    assert streamed(form, text)[0] == text


def test_prose_with_brackets_is_not_held_back():
    assert ReplyReader(FORMS["pythonic"], SCHEMAS).read("See [it's here").content == "See [it's here"


@pytest.mark.parametrize(
    ("begun", "text", "reasoning", "content"),
    [
        ("<think>\n", "Hm. \n</think>\n\nYes. ", "Hm.", "Yes. "),
        ("<think>", "<think>Hm.</think>Yes.", "Hm.", "Yes."),
        ("<think>", "Out of tokens </th", "Out of tokens </th", ""),
        ("", "\n<think>\n\n</think>\n\nYes.", "", "Yes."),
        ("<think>3 x 4", " = 12.</think>\n12", " = 12.", "12"),
        ("<think>3 x ", "4</think>12", "4", "12"),
        ("<think>3 <", " 4</think>Yes.", " 4", "Yes."),
        ("<think>Hm.</th", "ink>Yes.", "", "Yes."),
        ("<think>Hm.</think>It is", " <think>", "", " <think>"),
        ("It is ", "<think>a</think>", "", "<think>a</think>"),
        ("<", "b>", "", "b>"),
        ("", " Tags like <think> and </think>.", "", " Tags like <think> and </think>."),
        ("", " <thi", "", " <thi"),
    ],
)
def test_reasoning(begun, text, reasoning, content):
    assert read("qwen", text, reasons=True, begun=begun) == (reasoning, content, [])


@pytest.mark.parametrize("form", FORMS)
def test_a_call_that_the_prompt_begins_is_read_whole_and_never_repeated_as_text(form):
    written = f"Wait. {AS_MODELS_WRITE[form]}"
    end = written.index("[1, 2]")
    for cut in range(len("Wait. "), end):
        assert read_pieces(form, [written[cut:]], begun=written[:cut]) == ("", "", TWO_CALLS)
        assert read_pieces(form, [written[cut:end]], True, begun=written[:cut]) == ("", written[cut:end], [])


STRING, VERSIONS = {"type": "string"}, {"enum": ["3.9", "3.10"]}


def argument(schema, **beside):
    return {"properties": {"v": schema}, **beside}


@pytest.mark.parametrize("form", ["glm", "qwen3_coder", "deepseekv32"])
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (argument({"$ref": "#/$defs/V"}, **{"$defs": {"V": VERSIONS | STRING}}), "3.10", "3.10"),
        (argument({"allOf": [{"$ref": "#/definitions/a~1b%20c"}]}, definitions={"a/b c": STRING}), "3.10", "3.10"),
        (argument({"$ref": "#/x/anyOf/1"}, x={"anyOf": [{}, STRING]}), "true", "true"),
        (argument({"anyOf": [{"$ref": "#/properties/v"}, {"$ref": "#"}, STRING]}), "7", "7"),
        (argument({"const": "3.10"}), "3.10", "3.10"),
        (argument(VERSIONS), "3.20", "3.20"),
        (argument({"pattern": r"^\d+$"}), "10115", "10115"),
        ({"$ref": "#/$defs/P", "$defs": {"P": argument(STRING)}}, "3.10", "3.10"),
        ({"allOf": [{"properties": {}}, argument(STRING)]}, "3.10", "3.10"),
        ({"additionalProperties": STRING}, "3.10", "3.10"),
        ({"patternProperties": {"^v": STRING}}, "3.10", "3.10"),
        (argument({"type": "number"}, additionalProperties=STRING), "3.10", 3.1),
        (argument({"$ref": "#/$defs/N"}, **{"$defs": {"N": {"type": "integer"}}}), "3", 3),
        (argument({"anyOf": [{"const": "auto"}, {"type": "integer"}]}), "3", 3),
        (argument({"enum": ["auto", 3, None]}), "3", 3),
        (argument({"type": ["string", "array"]}), '["a"]', ["a"]),
        (argument(STRING | {"nullable": True}), "null", None),
        (argument(STRING), "null", "null"),
        (argument({"$ref": "#/nowhere/3", "type": [{}], "anyOf": 1, "allOf": [{"$ref": 1}]}), "3", 3),
    ],
)
def test_an_unquoted_value_takes_the_type_that_the_schema_states_however_indirectly(form, schema, written, value):
    text = FORMS[form].write([Call.of("f", {"v": 4711})]).replace("4711", written)
    (call,) = ReplyReader(FORMS[form], {"f": schema}).read(text, final=True).calls
    assert call.arguments == json.dumps({"v": value})


@pytest.mark.parametrize(("form", "value"), [("glm", "3.1"), ("qwen3_coder", "3.1"), ("deepseekv32", 3.1)])
def test_a_string_in_only_one_alternative_gives_way_to_the_models_own_mark(form, value):
    schema, text = {"anyOf": [{"properties": {}}, argument(STRING)]}, FORMS[form].write([Call.of("f", {"v": 3.1})])
    (call,) = ReplyReader(FORMS[form], {"f": schema}).read(text, final=True).calls
    assert call.values == {"v": value}


@pytest.mark.parametrize("form", FORMS)
def test_each_character_is_looked_at_a_bounded_number_of_times(form, monkeypatch):
    looked, find = [], Markers.next

    def counted(self, text, start, final):
        looked.append(len(text) - start)
        return find(self, text, start, final)

    monkeypatch.setattr(Markers, "next", counted)
    opener = FORMS[form].opener
    long_call = FORMS[form].write([Call.of("f", {"a": 'x[\\"' * 1000})])
    for text in (long_call, long_call[:-30], opener * 300, f"{opener}f(" * 300, "<think>" + " " * 3000):
        looked.clear()
        read_pieces(form, text, reasons=True)
        assert sum(looked) < 30 * len(text)


@pytest.fixture(scope="module")
def deepseek(smollm_text):
    with Front(dataclasses.replace(smollm_text, tool_form=FORMS["deepseekv32"], reasons=True)) as front:
        yield front


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_gets_calls_and_can_send_them_back(deepseek, stream):
    deepseek.say(f"<think>Hm.</think>\n\n{AS_MODELS_WRITE['deepseekv32']}")
    if stream:
        with deepseek.client.chat.completions.stream(model=MODEL, messages=HELLO, tools=TOOLS) as chunks:
            (choice,) = chunks.get_final_completion().choices
    else:
        (choice,) = deepseek.chat(tools=TOOLS).choices
    message = choice.message
    assert (choice.finish_reason, message.reasoning_content, message.content or None) == ("tool_calls", "Hm.", None)
    assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == TWO_CALLS
    assert len({call.id for call in message.tool_calls}) == 2
    assert '{"name": "get-weather", "parameters": {"type": "object"' in deepseek.last_prompt

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in message.tool_calls]
    deepseek.chat([*HELLO, message, *results], tools=TOOLS)
    assert 'name="city" string="true">Köln<' in deepseek.last_prompt
    assert deepseek.last_prompt.count("Sunny") == 2


def test_the_client_gets_arguments_in_pieces_and_can_tell_a_call_that_was_cut_off(deepseek):
    def pieces(**options):
        choices = [chunk.choices[0] for chunk in deepseek.chat(tools=TOOLS, stream=True, **options)]
        return [call for choice in choices for call in choice.delta.tool_calls or ()], choices[-1].finish_reason

    deepseek.say(written := AS_MODELS_WRITE["deepseekv32"])
    (first, *rest), finish = pieces(parallel_tool_calls=False)
    assert (first.function.name, finish, len(rest) > 5) == ("get-weather", "tool_calls", True)
    assert {(call.index, call.id, call.function.name) for call in rest} == {(0, None, None)}
    assert "".join(call.function.arguments for call in (first, *rest)) == JSON
    calls, finish = pieces(max_tokens=len(deepseek.text.tokenizer.encode(written[: written.index("15<")])))
    assert ("".join(call.function.arguments for call in calls), finish) == ('{"city": "Köln", "code": "101', "length")


def test_tool_options(deepseek):
    written = AS_MODELS_WRITE["deepseekv32"]
    deepseek.say(written)
    assert len(deepseek.chat(tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    (choice,) = deepseek.chat(tools=TOOLS, tool_choice="none").choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (written, None, "stop")
    assert "get-weather" not in deepseek.last_prompt
    (choice,) = deepseek.chat(tools=TOOLS, max_tokens=30).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content and written.startswith(choice.message.content)


def test_every_choice_goes_on_from_the_continued_message(deepseek):
    deepseek.say(" = 12</think>It is 12.")
    messages = [*HELLO, {"role": "assistant", "content": "<think>3 x 4"}]
    choices = deepseek.chat(messages, n=2, extra_body={"continue_final_message": True}).choices
    assert [(one.message.reasoning_content, one.message.content) for one in choices] == [(" = 12", "It is 12.")] * 2


def test_a_broken_call_in_the_history_does_not_end_the_conversation(deepseek):
    deepseek.say("Sorry.")
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"text": "cut of'}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": None}]
    assert deepseek.chat([*HELLO, *history], tools=TOOLS).choices[0].message.content == "Sorry."
    assert '{"text": "cut of' in deepseek.last_prompt
