"""/v1/responses and /v1/messages, with the official clients. The chat route is the oracle for their prompts."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from muster.configs.server import ServerSettings
from muster.errors import RequestError
from muster.front.text.language import load_text
from tests.front.harness import HELLO, MODEL, Front, anthropic_for, error_of, geometry, smollm_folder

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Today's.", "parameters": SCHEMA}
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "weather", "description": "Today's.", "input_schema": SCHEMA}]
CITIES = [{"city": "Köln am Rhein"}, {"city": "Bonn"}]
CALLS = "\n".join(f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': one})}\n</tool_call>" for one in CITIES)
THOUGHT = "<think>Two cities.</think>"
REPLY = f"{THOUGHT}\n\nLet me look.\n{CALLS}"
TEMPLATE = """{{ tools | tojson }} think>{% for m in messages %}<{{ m.role }}>{{ m.reasoning_content }}|{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}
{{- '<assistant>' if add_generation_prompt }}{{ '<think></think>' if enable_thinking is false }}"""


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    (template := tmp_path_factory.mktemp("template") / "chat.jinja").write_text(TEMPLATE)
    text = load_text(smollm_folder(), geometry(), ServerSettings(chat_template=str(template)), "model")
    with Front(text, api_key="key") as front, anthropic_for(front.server.url, "key") as front.anthropic:
        front.http.headers["Authorization"] = "Bearer key"
        yield front


def prompt_of_the_same_chat(front):
    calls = [{"id": str(n), "function": {"name": "weather", "arguments": one}} for n, one in enumerate(CITIES)]
    turn = {"role": "assistant", "content": "Let me look.", "reasoning_content": "Two cities.", "tool_calls": calls}
    results = [{"role": "tool", "content": "Rain"}, {"role": "tool", "content": "Sun"}]
    messages = [{"role": "system", "content": "Be brief."}, *HELLO, turn, *results, *HELLO]
    front.chat(messages, tools=[{"type": "function", "function": FUNCTION}])
    assert all(word in front.last_prompt for word in ("Today", "Be brief", "Two cities", "Bonn", "Rain"))
    return front.last_prompt


def respond(front, stream, **options):
    """Checked against the client's own types, which it does not do itself."""
    asked = {"model": MODEL, "input": "Hello"} | options
    if not stream:
        return Response.model_validate(front.client.responses.create(**asked).to_dict())
    events = [event.to_dict() for event in front.client.responses.create(**asked, stream=True)]
    response = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)[-1].response
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for index, item in enumerate(response.output):
        first, *own, last = (event for event in events if event.get("output_index") == index)
        assert (first["item"]["id"], last["item"]) == (item.id, item.to_dict())
        field = {"function_call": "arguments", "custom_tool_call": "input"}.get(item.type)
        whole = getattr(item, field) if field else item.content[0].text
        assert "".join(event.get("delta", "") for event in own) == whole
    return response


def create_message(front, stream, **options):
    asked = {"model": MODEL, "messages": HELLO, "max_tokens": 500} | options
    if not stream:
        return anthropic.types.Message.model_validate(front.anthropic.messages.create(**asked).to_dict())
    with front.anthropic.messages.stream(**asked) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_has_reasoning_text_and_calls_and_can_be_sent_back(front, stream):
    front.say(REPLY)
    front.engine.batch = 3
    response = respond(front, stream, tools=RESPONSES_TOOLS, store=False)
    thought, _, *calls = response.output
    assert (response.status, thought.content[0].text, response.output_text) == (
        "completed",
        "Two cities.",
        "Let me look.",
    )
    assert [json.loads(call.arguments) for call in calls] == CITIES
    usage, encode = response.usage, front.text.tokenizer.encode
    assert (usage.input_tokens, usage.output_tokens) == (len(front.engine.requests[-1][0]), len(encode(REPLY)) + 1)
    assert usage.output_tokens_details.reasoning_tokens == len(encode(THOUGHT))

    said = zip(calls, ("Rain", [{"type": "input_text", "text": "Sun"}]), strict=True)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": text} for call, text in said]
    items = [*HELLO, *response.output, *reversed(results), *HELLO]
    respond(front, stream, instructions="Be brief.", input=items, tools=RESPONSES_TOOLS)
    assert front.last_prompt == prompt_of_the_same_chat(front)


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_has_thinking_text_and_calls_and_can_be_sent_back(front, stream):
    front.say(REPLY)
    message = create_message(front, stream, tools=ANTHROPIC_TOOLS, thinking={"type": "enabled", "budget_tokens": 1024})
    thought, text, *calls = message.content
    assert (message.stop_reason, thought.thinking, text.text) == ("tool_use", "Two cities.", "Let me look.")
    assert [call.input for call in calls] == CITIES
    assert message.usage.output_tokens == len(front.text.tokenizer.encode(REPLY)) + 1

    said = zip(calls, ("Rain", [{"type": "text", "text": "Sun"}]), strict=True)
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": text} for call, text in said]
    answer = {"role": "user", "content": [*reversed(results), {"type": "text", "text": "Hello"}]}
    asked = {"messages": [*HELLO, {"role": "assistant", "content": message.content}, answer], "tools": ANTHROPIC_TOOLS}
    asked["system"] = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    counted = front.anthropic.messages.count_tokens(model=MODEL, **asked).input_tokens
    assert create_message(front, stream, **asked).usage.input_tokens == counted == len(front.engine.requests[-1][0])
    assert front.last_prompt == prompt_of_the_same_chat(front)


@pytest.mark.parametrize("stream", [False, True])
def test_each_tells_how_the_reply_ended(front, stream):
    front.say("One two three")
    response = respond(front, stream, max_output_tokens=2)
    assert (response.output_text, response.incomplete_details.reason) == ("One two", "max_output_tokens")
    assert response.status == response.output[0].status == "incomplete"
    for options, expected in (
        ({}, ("One two three", "end_turn", None)),
        ({"max_tokens": 2}, ("One two", "max_tokens", None)),
        ({"stop_sequences": ["wo"]}, ("One t", "stop_sequence", "wo")),
    ):
        message = create_message(front, stream, **options)
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected
    front.say("")
    assert respond(front, stream).output == create_message(front, stream).content == []


def test_a_streamed_call_that_is_cut_off_is_incomplete_and_one_that_text_follows_is_whole(front):
    front.say(CALLS)
    cut = len(front.text.tokenizer.encode(CALLS[: CALLS.index(" Rhein")]))
    call = respond(front, True, tools=RESPONSES_TOOLS, max_output_tokens=cut).output[0]
    assert (call.status, call.arguments) == ("incomplete", '{"city": "Köln am')
    for batch in range(1, 40, 3):
        front.say(CALLS.replace("\n<tool_call>", " Done.<tool_call>"))
        front.engine.batch = batch
        call, text = respond(front, True, tools=RESPONSES_TOOLS, parallel_tool_calls=False).output
        assert (call.status, json.loads(call.arguments), text.content[0].text) == ("completed", CITIES[0], "Done.")


def test_settings_reach_the_engine_as_those_of_a_chat_do(front):
    def last():
        return front.engine.requests[-1]

    front.say("x")
    shared = {"extra_body": {"temperature": 0.5, "top_k": 3, "seed": 1, "priority": 2}}
    chat = {"max_tokens": 9, "tools": [{"type": "function", "function": FUNCTION}], **shared}
    responses = {"max_output_tokens": 9, "tools": RESPONSES_TOOLS, **shared}
    messages = {"max_tokens": 9, "tools": ANTHROPIC_TOOLS, **shared}
    for in_chat, in_responses, in_messages in (
        ({"reasoning_effort": "none"}, {"reasoning": {"effort": "none"}}, {"thinking": {"type": "disabled"}}),
        ({"tool_choice": "none"}, {"tool_choice": "none"}, {"tool_choice": {"type": "none"}}),
        (
            {"tool_choice": "required", "parallel_tool_calls": False},
            {"tool_choice": "required", "parallel_tool_calls": False},
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        ),
        (
            {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
            {"tool_choice": {"type": "function", "name": "weather"}},
            {"tool_choice": {"type": "tool", "name": "weather"}},
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}},
            {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}}},
            {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        ),
    ):
        front.chat(**chat, **in_chat)
        wanted = last()
        respond(front, False, **responses, **in_responses)
        assert last() == wanted
        create_message(front, False, **messages, **in_messages)
        assert last() == wanted


def test_a_last_message_of_the_assistant_is_continued(front):
    front.say(" blue.")
    message = create_message(front, False, messages=[*HELLO, {"role": "assistant", "content": "It is"}])
    assert (front.last_prompt[-6:], message.content[0].text) == ("|It is", " blue.")


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"store": True}, "stores no responses"),
        ({"previous_response_id": "resp_1"}, "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"content": "Hello"}]}, "input[0] has no role"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"tools": [{"type": "local_shell"}]}, "local_shell"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "asks for a call"),
        ({"include": ["message.output_text.logprobs"]}, "log-probabilities"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "needs a name at its top"),
        ({"truncation": "auto"}, "truncation"),
        ({"n": 2}, "parameter n"),
        ({"max_tokens": 2}, "max_output_tokens"),
    ],
)
def test_what_responses_refuses(front, body, said):
    assert said in error_of(front.http.post("/v1/responses", json={"input": "Hello"} | body))["message"]


def test_anthropics_errors_have_its_shape(front):
    image = {"role": "user", "content": [{"type": "image", "source": {}}]}
    for options, kind, said in (
        ({"messages": [image]}, "invalid_request_error", "reads only text"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "invalid_request_error", "bash_20250124"),
        ({"model": "other"}, "not_found_error", "'other'"),
    ):
        with pytest.raises(anthropic.APIStatusError, match=said) as caught:
            create_message(front, True, **options)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)
    with anthropic_for(front.server.url, "wrong") as stranger, pytest.raises(anthropic.AuthenticationError):
        stranger.messages.count_tokens(model=MODEL, messages=HELLO)


def test_a_failure_in_a_stream_is_raised_by_each_client(front):
    front.engine.reset([100, RequestError("the replica is gone", status=503)])
    with pytest.raises(openai.APIError, match="replica is gone"):
        respond(front, True)
    with pytest.raises(anthropic.APIError, match="replica is gone"):
        create_message(front, True)
    assert not front.engine.open_streams
