"""The official client against a real model on 2 x 2 ranks, with transformers as the oracle."""

import asyncio
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from tests.front.harness import SMOLLM, anthropic_for, client_for, complete, smollm_folder
from tests.support.deployments import deploy
from tests.support.streams import get

CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Write 'Grüße aus Köln 🎉' twice."}],
]
NEW_TOKENS = 16
GREEDY = {"model": SMOLLM, "temperature": 0, "max_completion_tokens": NEW_TOKENS}


@pytest.fixture(scope="module")
def client():
    with (
        deploy(smollm_folder(), served_model_name=SMOLLM, tp=2, pp=2, dtype="float32", max_total_tokens=2048) as served,
        client_for(served.url) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def expected():
    """For each chat: the prompt, the new ids, their text, and the log-probabilities behind each of them."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm_folder(), local_files_only=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        smollm_folder(), dtype=torch.float32, local_files_only=True
    )
    cases = []
    for chat in CHATS:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        prompt = inputs["input_ids"][0].tolist()
        out = model.generate(
            **inputs, do_sample=False, max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True
        )
        ids = out.sequences[0, len(prompt) :].tolist()
        cases.append(
            (prompt, ids, tokenizer.decode(ids, skip_special_tokens=True), torch.cat(out.logits).log_softmax(1))
        )
    return cases


def test_greedy_chats_at_once_equal_transformers(client, expected):
    def ask(chat):
        options = {"logprobs": True, "top_logprobs": 3, "extra_body": {"return_token_ids": True}}
        return client.chat.completions.create(messages=chat, **GREEDY, **options)

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(ask, CHATS))
    for result, (prompt, ids, text, logprobs) in zip(results, expected, strict=True):
        (choice,) = result.choices
        assert (choice.prompt_token_ids, choice.token_ids, choice.message.content) == (prompt, ids, text)
        assert choice.finish_reason == ("stop" if ids[-1] == 2 else "length")
        assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (len(prompt), len(ids))
        for entry, row in zip(choice.logprobs.content, logprobs, strict=True):
            assert entry.logprob == pytest.approx(row.max().item(), abs=1e-3)
            assert [one.logprob for one in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
    assert "Paris" in results[0].choices[0].message.content


def test_a_stream_gives_the_same_text(client, expected):
    chunks = client.chat.completions.create(messages=CHATS[1], stream=True, **GREEDY)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected[1][2]


def test_a_completion_stops_at_a_string_inside_a_token(client, expected):
    def outcomes():
        metrics = get(str(client.base_url.copy_with(path="/metrics"))).text
        return {name: float(count) for name, count in re.findall(r'requests_total{outcome="(\w+)"} (\S+)', metrics)}

    (prompt, _, text, _), before = expected[0], outcomes()
    (choice,) = complete(client, model=SMOLLM, prompt=prompt, temperature=0, stop="anc").choices
    assert (choice.text, choice.finish_reason) == (text[: text.index("anc")], "stop")
    assert outcomes() == before | {"finished": before["finished"] + 1}


def test_a_seed_repeats_and_its_choices_differ(client):
    def sample():
        result = complete(client, model=SMOLLM, prompt="Once", temperature=1.5, max_tokens=4, n=3, seed=-7)
        return [choice.text for choice in result.choices]

    texts = sample()
    assert len(set(texts)) == 3
    assert sample() == texts


def test_the_limit_is_the_deployments(client):
    with pytest.raises(openai.BadRequestError, match="2048 tokens"):
        complete(client, model=SMOLLM, prompt="Once", max_tokens=2048)


class City(pydantic.BaseModel):
    country: Literal["France", "Deutschland"]
    million_people: int = pydantic.Field(ge=0, le=99)


def test_parse_returns_objects_for_each_choice(client):
    result = client.chat.completions.parse(
        model=SMOLLM, messages=CHATS[0], response_format=City, n=2, seed=1, max_completion_tokens=60
    )
    assert [type(choice.message.parsed) for choice in result.choices] == [City, City]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "City"}}])
def test_a_forced_call_of_a_strict_tool_fits_its_schema(client, choice):
    options = {"tools": [openai.pydantic_function_tool(City)], "tool_choice": choice, "parallel_tool_calls": False}
    (choice,) = client.chat.completions.parse(model=SMOLLM, messages=CHATS[0], temperature=0, **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", City)


@pytest.mark.thorough
def test_responses_parses_a_streamed_format(client):
    with client.responses.stream(model=SMOLLM, input=CHATS[0], text_format=City, temperature=0) as stream:
        assert type(stream.get_final_response().output_parsed) is City


def test_anthropics_client_gets_the_chats_text_and_a_forced_call(client, expected):
    (prompt, _, text, _), asked = expected[0], {"model": SMOLLM, "messages": CHATS[0]}
    greedy = {"extra_body": {"temperature": 0}}
    with anthropic_for(str(client.base_url.copy_with(path="/"))) as other:
        assert other.messages.count_tokens(**asked).input_tokens == len(prompt)
        assert other.messages.create(**asked, **greedy, max_tokens=NEW_TOKENS).content[0].text == text
        forced = {"tools": [{"name": "City", "input_schema": City.model_json_schema()}]}
        forced["tool_choice"] = {"type": "tool", "name": "City"}
        with other.messages.stream(**asked, **greedy, **forced, max_tokens=60) as stream:
            message = stream.get_final_message()
    assert message.stop_reason == "tool_use"
    City.model_validate(message.content[0].input)


@pytest.mark.thorough
def test_an_agent_calls_its_tool_and_answers(client):
    import agents

    asked = []

    @agents.function_tool(is_enabled=lambda *_: not asked)  # or so small a model would call it for ever
    def capital_of(country: Literal["France", "Deutschland"]) -> str:
        """Names a country's capital."""
        asked.append(country)
        return "Paris"

    async def run():
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key="unused", http_client=direct) as own:
            settings = agents.ModelSettings(temperature=0, tool_choice="required", parallel_tool_calls=False)
            model = agents.OpenAIResponsesModel(SMOLLM, own)
            agent = agents.Agent("guide", model=model, model_settings=settings, tools=[capital_of], output_type=City)
            untraced = agents.RunConfig(tracing_disabled=True)
            result = agents.Runner.run_streamed(agent, CHATS[0][0]["content"], max_turns=3, run_config=untraced)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    assert (asked, type(result.final_output)) == (["France"], City)
    assert [item.type for item in result.new_items] == [
        "tool_call_item",
        "tool_call_output_item",
        "message_output_item",
    ]


def test_each_route_scores_a_prompt_as_transformers_does(client, expected):
    prompt, ids, _, logprobs = expected[0]
    text, best, scores = prompt + ids, logprobs.amax(1).tolist(), []
    asked = {"model": SMOLLM, "prompt": text, "max_tokens": 0}

    (choice,) = complete(client, **asked, echo=True, logprobs=1, extra_body={"prompt_logprobs": 2}).choices
    echoed = choice.logprobs
    assert len(echoed.tokens) == len(text) and "".join(echoed.tokens) == choice.text
    assert echoed.text_offset == [len("".join(echoed.tokens[:place])) for place in range(len(text))]
    assert echoed.token_logprobs[0] is echoed.top_logprobs[0] is choice.prompt_logprobs[0] is None
    ranked = [entry[str(id)] for entry, id in zip(choice.prompt_logprobs[len(prompt) :], ids, strict=True)]
    assert {entry["rank"] for entry in ranked} == {1} and len(choice.prompt_logprobs[-1]) == 2
    scores += [echoed.token_logprobs[len(prompt) :], [entry["logprob"] for entry in ranked]]

    chunks = complete(client, **asked, echo=True, logprobs=0, stream=True)
    scores.append([one for chunk in chunks for one in chunk.choices[0].logprobs.token_logprobs][len(prompt) :])

    body = {"input_ids": text, "return_logprob": True, "logprob_start_len": len(prompt) - 1}
    url = str(client.base_url.copy_with(path="/generate"))
    meta = client.post(url, cast_to=object, body=body | {"sampling_params": {"max_new_tokens": 1}})["meta_info"]
    first, *rest = meta["input_token_logprobs"]
    assert (first[:2], [id for _, id, _ in rest], meta["completion_tokens"]) == ([None, prompt[-1]], ids, 1)
    assert [*scores, [logprob for logprob, _, _ in rest]] == [pytest.approx(best, abs=1e-3)] * 4

    options = {"max_tokens": 1, "logprobs": True, "extra_body": {"prompt_logprobs": 0}}
    chat = client.chat.completions.create(model=SMOLLM, messages=CHATS[0], **options)
    assert [int(*entry) for entry in chat.prompt_logprobs[1:]] == prompt[1:]
    assert len(chat.choices[0].logprobs.content) == 1


@pytest.mark.thorough
def test_a_constrained_stream_stays_valid_through_a_restart_with_drafts():
    options = {"served_model_name": SMOLLM, "speculative_algorithm": "ngram", "max_total_tokens": 1024, "pp": 2}
    pattern, text = r"(item \d, ){20}done", ""
    with deploy(smollm_folder(), **options) as served, client_for(served.url) as client:
        asked = {"model": SMOLLM, "prompt": "List:", "max_tokens": 300, "temperature": 0, "stream": True}
        victims = [served.status().ranks[-1].pid]
        for chunk in complete(client, **asked, extra_body={"regex": pattern}):
            text += chunk.choices[0].text
            if len(text) > 12 and victims:
                os.kill(victims.pop(), signal.SIGKILL)
        assert re.fullmatch(pattern, text) and served.status().restarts == 1
