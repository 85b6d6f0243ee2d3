"""Requests in the shapes that Claude Code 2.1, Codex CLI 0.177 and opencode 1.19 send. real_agents.py runs those."""

import json
import uuid

import pytest

from muster.front.replies.calls import Call
from tests.front.agents import BUILT_IN, NOTE, QUESTION, calling, front_with
from tests.front.harness import HELLO, MODEL, anthropic_for, error_of
from tests.front.test_agent_routes import respond

RULES = "Work carefully, and say what you did. " * 400
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"name": "read", "description": "Reads a file."}
ARGUMENTS = {"path": "note.txt"}
PIXEL = "data:image/png;base64,AAAA"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture(scope="module")
def front():
    with front_with("deepseek-v3.2") as front:
        yield front


def text(words, kind="text"):
    return {"type": kind, "text": words}


def as_claude_code(front):
    messages = [{"role": "user", "content": [text(QUESTION)]}, {"role": "system", "content": [text("It is Monday.")]}]
    with anthropic_for(front.server.url) as client:
        while True:
            with client.messages.stream(
                model=MODEL,
                system=[text(f"x-anthropic-billing-header: cc_version=2.1; cch={uuid.uuid4().hex};"), text(RULES)],
                messages=messages,
                tools=[READ | {"input_schema": SCHEMA}, {"name": "later", "input_schema": {}, "defer_loading": True}],
                max_tokens=32000,
                extra_body={
                    "thinking": {"type": "adaptive", "display": "omitted"},
                    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
                    "output_config": {"effort": "high"},
                    "metadata": {"user_id": "1"},
                },
            ) as events:
                reply = events.get_final_message()
            if (last := reply.content[-1]).type == "text":
                return last.text, reply.usage.cache_read_input_tokens
            result = {"type": "tool_result", "tool_use_id": last.id, "content": [text(NOTE), IMAGE]}
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
            messages.append({"role": "system", "content": [text("Few tokens are left.")]})


def as_codex(front):
    said = [
        ("developer", RULES),
        ("developer", "Stay in this folder."),
        ("user", "The shell is sh."),
        ("user", QUESTION),
    ]
    items = [{"type": "message", "role": role, "content": [text(words, "input_text")]} for role, words in said]
    goals = {"type": "namespace", "name": "goals", "description": "", "tools": [{"type": "function", "name": "get"}]}
    while True:
        response = front.client.responses.create(
            model=MODEL,
            input=items,
            tools=[{"type": "function", **READ, "parameters": SCHEMA, "strict": False}, goals, {"type": "web_search"}],
            reasoning={"summary": "auto"},
            store=False,
            include=["reasoning.encrypted_content"],
            prompt_cache_key="1",
            extra_body={"client_metadata": {"turn_id": uuid.uuid4().hex}},
        )
        if (last := response.output[-1]).type == "message":
            return response.output_text, response.usage.input_tokens_details.cached_tokens
        output = [text(NOTE, "input_text"), {"type": "input_image", "image_url": PIXEL}]
        items += [*response.output, {"type": "function_call_output", "call_id": last.call_id, "output": output}]


def as_opencode(front):
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": QUESTION}]
    while True:
        tools = [{"type": "function", "function": READ | {"parameters": SCHEMA}}]
        reply = front.chat(messages, tools=tools, tool_choice="auto", max_tokens=32000)
        if not (message := reply.choices[0].message).tool_calls:
            return message.content, reply.usage.prompt_tokens_details.cached_tokens
        messages += [message.to_dict(), {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": NOTE}]
        messages.append({"role": "user", "content": [{"type": "image_url", "image_url": {"url": PIXEL}}]})


@pytest.mark.parametrize("template", BUILT_IN)
def test_each_agent_finishes_a_tool_loop_with_its_prompt_cached(template):
    with front_with(template) as front:
        for agent in (as_claude_code, as_codex, as_opencode):
            with calling(front, "read", ARGUMENTS) as model:
                answer, cached = agent(front)
            (first, _, _), (second, tokens, _) = model.turns
            assert answer == NOTE and cached > 0.9 * tokens
            assert second.startswith(first.removesuffix("<think>")) and "billing" not in second
            assert "[image left out: this model reads only text]" in second


def prompt_of(front, path, body):
    response = front.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return front.last_prompt


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/messages", {"speed": "fast", "diagnostics": {}, "output_config": {"task_budget": {"total": 9}}}),
        ("/v1/messages", {"output_config": {"effort": "high"}, "thinking": {"type": "between_tools"}}),
        ("/v1/messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        ("/v1/messages", {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": {}}]}}),
        ("/v1/responses", {"reasoning": {"effort": "high", "context": "all_turns"}, "text": {"verbosity": "low"}}),
        ("/v1/responses", {"tools": [{"type": "web_search"}], "include": ["web_search_call.action.sources"]}),
        ("/v1/chat/completions", {"reasoning_effort": "high", "verbosity": "low", "prediction": {"content": "a"}}),
    ],
)
def test_a_field_that_cannot_change_the_output_is_ignored(smollm_front, path, fields):
    plain = {"input" if path == "/v1/responses" else "messages": HELLO}
    assert prompt_of(smollm_front, path, plain | fields) == prompt_of(smollm_front, path, plain)


@pytest.fixture(scope="module")
def smollm_front():
    """Its template has no switch for thinking."""
    with front_with(None) as front:
        yield front


def test_a_model_that_always_thinks_answers_claude_codes_small_requests(tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[-1].content }}<think>")
    with front_with(str(template)) as front:
        assert prompt_of(front, "/v1/messages", {"messages": HELLO, "thinking": {"type": "disabled"}}) == "Hello<think>"


def test_nothing_in_a_history_fails_a_later_turn(front):
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    notes = {"type": "document", "source": {"type": "text", "data": "Plain notes"}}
    search = {"type": "web_search_tool_result", "content": {"type": "web_search_tool_result_error"}}
    turns = [("user", [IMAGE, pdf, notes]), ("assistant", [search, text("Done")]), ("user", "Go on")]
    messages = [{"role": role, "content": content} for role, content in turns]
    prompt = prompt_of(front, "/v1/messages", {"messages": messages})
    assert all(words in prompt for words in ("[image left out", "[document left out", "Plain notes", "Done"))
    assert "reads only text" in error_of(front.http.post("/v1/messages", json={"messages": messages[:1]}))["message"]

    foreign = [
        {"type": "web_search_call", "action": {"type": "search"}},
        {"type": "computer_call_output", "output": {"type": "computer_screenshot"}},
        {"type": "mcp_list_tools", "tools": [{"name": "a", "input_schema": {}}]},
        {"type": "compaction", "encrypted_content": "AAAA"},
    ]
    plain = prompt_of(front, "/v1/responses", {"input": HELLO})
    assert prompt_of(front, "/v1/responses", {"input": [*foreign, *HELLO]}) == plain
    assert "compaction" in error_of(front.http.post("/v1/responses", json={"input": [*HELLO, *foreign]}))["message"]


def test_a_tool_that_is_loaded_later_is_described_there_and_can_be_called(front):
    tools = [READ | {"input_schema": SCHEMA}]
    first = prompt_of(front, "/v1/messages", {"messages": HELLO, "tools": tools})
    tools.append({"name": "fetch", "description": "Gets a page.", "input_schema": SCHEMA, "defer_loading": True})
    call = {"type": "tool_use", "id": "1", "name": "read", "input": {}}
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "fetch"}]}
    inline = {"type": "tool_definition", "definition": {"name": "new", "description": "Is new.", "input_schema": {}}}
    changes = [{"type": "tool_addition", "tool": inline}, {"type": "tool_removal", "tool": {"name": "read"}}]
    turns = [("assistant", [call]), ("user", [found]), ("system", changes)]
    body = {"messages": [*HELLO, *({"role": role, "content": content} for role, content in turns)], "tools": tools}
    front.say(front.text.tool_form.write([Call.of("fetch", ARGUMENTS)]))
    (called,) = front.http.post("/v1/messages", json=body).json()["content"]
    assert (called["name"], called["input"]) == ("fetch", ARGUMENTS)
    added = front.last_prompt.removeprefix(first)
    assert added != front.last_prompt and all(words in added for words in ("Gets a page", "Is new", "no longer"))

    tools.append({"type": "tool_search_tool_regex_20251119", "name": "search"})  # which is not run, so loads none
    assert "Gets a page" in prompt_of(front, "/v1/messages", {"messages": HELLO, "tools": tools})


def test_a_system_message_is_cleared_when_it_says(front):
    messages = [*HELLO, {"role": "system", "content": "Hurry", "clear_at": "next_user_message"}]
    assert "Hurry" in prompt_of(front, "/v1/messages", {"messages": messages})
    messages += [{"role": "assistant", "content": "Hi"}, *HELLO, {"role": "system", "output_config": {"effort": "low"}}]
    assert "Hurry" not in prompt_of(front, "/v1/messages", {"messages": messages})


def test_messages_fits_its_reply_to_the_context_and_says_when_the_prompt_does_not_fit(front, monkeypatch):
    monkeypatch.setattr(front.engine, "max_request_tokens", 100)
    prompt_of(front, "/v1/messages", {"messages": HELLO, "max_tokens": 32000})
    ids, sampling = front.engine.requests[-1]
    assert len(ids) + sampling.max_tokens == 100
    refused = front.http.post("/v1/messages", json={"messages": HELLO, "system": RULES, "max_tokens": 32000})
    assert error_of(refused)["message"].startswith("prompt is too long")


@pytest.mark.parametrize("stream", [False, True])
def test_tools_in_a_namespace_and_custom_tools_are_called_as_such_and_can_be_sent_back(front, stream):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "patch"'}
    inside = [{"type": "function", **READ, "parameters": SCHEMA, "strict": False}]
    tools = [
        {"type": "namespace", "name": "files", "description": "On disk.", "tools": inside},
        {"type": "custom", "name": "apply", "format": grammar},
    ]
    reply = front.text.tool_form.write([Call.of("files.read", ARGUMENTS), Call.of("apply", {"input": 'a "b"\n'})])
    front.say(reply)
    read, apply = respond(front, stream, tools=tools).output
    assert (read.type, read.namespace, read.name) == ("function_call", "files", "read")
    assert (json.loads(read.arguments), apply.type, apply.input) == (ARGUMENTS, "custom_tool_call", 'a "b"\n')
    assert all(words in front.last_prompt for words in ('"files.read"', "On disk.", "lark grammar"))
    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": call.name} for call in (apply, read)]
    respond(front, stream, tools=tools, input=[*HELLO, read, apply, *results])
    assert reply in front.last_prompt and "<result>read</result>\n<result>apply</result>" in front.last_prompt
