"""`Deployment.generate` and `stream`, over real ranks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import muster
from tests.support.checkpoints import NEW_TOKENS, golden, tiny_checkpoint
from tests.support.deployments import deploy, wait_for

MODEL = "deepseek_v32"
GREEDY = {"max_tokens": NEW_TOKENS, "temperature": 0}


@pytest.fixture(scope="module")
def deployment():
    with deploy(tiny_checkpoint(MODEL)) as running:
        yield running


def test_one_prompt_gives_one_completion_and_a_list_gives_a_list(deployment):
    prompts, tokens = map(list, zip(*golden(MODEL), strict=True))
    assert deployment.generate(prompts[0], **GREEDY) == muster.Completion(
        text="", token_ids=tokens[0], finish_reason="length"
    )
    assert [each.token_ids for each in deployment.generate(prompts, **GREEDY)] == tokens


def test_a_stream_adds_up_to_the_completion_from_any_thread(deployment):
    def streamed(prompt):
        pieces = list(deployment.stream(prompt, **GREEDY))
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
        return [token for piece in pieces for token in piece.token_ids]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(streamed, [prompt for prompt, _ in golden(MODEL)])) == [ids for _, ids in golden(MODEL)]


def test_leaving_a_stream_gives_the_request_up(deployment):
    before = deployment.status().generated_tokens
    for _ in deployment.stream([1, 2, 3], max_tokens=4000):
        assert deployment.status().running == 1
        break
    status = wait_for(lambda: (now := deployment.status()).running == now.waiting == 0 and now)
    assert status.generated_tokens - before < 4000


@pytest.mark.parametrize(
    ("prompt", "sampling", "complaint"),
    [
        ("text", {}, "no tokenizer"),
        ([], {}, "empty"),
        (None, {}, "not NoneType"),
        ([1, 10**6], {}, "token ids are 0 to"),
        ([1], {"max_token": 3}, "max_tokens"),
        ([1], {"temperature": -1}, "temperature"),
    ],
)
def test_a_bad_request_raises_our_error(deployment, prompt, sampling, complaint):
    with pytest.raises(muster.RequestError, match=complaint):
        deployment.generate(prompt, **sampling)


def test_closing_fails_what_is_open_and_keeps_the_status_readable():
    with ThreadPoolExecutor(1) as thread:
        with deploy(tiny_checkpoint(MODEL)) as deployment:
            open_request = thread.submit(deployment.generate, [1, 2, 3], max_tokens=4000)
            wait_for(lambda: deployment.status().running)
        assert isinstance(open_request.exception(10), muster.RequestError)
    assert deployment.status().state == "stopped"
    with pytest.raises(muster.DeploymentError, match="closed"):
        deployment.generate([1])
