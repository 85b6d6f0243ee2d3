"""`muster bench compare`, and the checkpoint that it is meant for."""

import json

import pytest

from benchmarks.slice_checkpoint import MODELS, write_checkpoint, write_tokenizer
from muster.bench.compare.client import Arrival, Client, full_batch_step_ms
from muster.bench.shapes import LOAD_KINDS, Conversations, Load
from muster.errors import DeploymentError
from muster.system.network import parse_address
from tests.bench.test_serve import error_of, report_of
from tests.support.commands import muster
from tests.support.deployments import deploy

SMALL = {"num_hidden_layers": 2, "hidden_size": 256, "vocab_size": 512, "intermediate_size": 256, "q_lora_rank": 128}
SMALL |= {"num_attention_heads": 2, "n_routed_experts": 16, "index_n_heads": 16, "max_position_embeddings": 2048}


def test_only_the_stretch_in_which_all_streams_decode_counts():
    def stream(start_s, slow_until_s):
        """10 ms a token, but 50 ms while another request's prefill runs."""
        now, arrivals = start_s, []
        for count in range(1, 101):
            arrivals.append(Arrival(now, count))
            now += 0.05 if now < slow_until_s else 0.01
        return arrivals

    assert full_batch_step_ms([stream(0, 1), stream(1, 0)]) == pytest.approx(10)
    with pytest.raises(DeploymentError, match="never decoded all at once"):
        full_batch_step_ms([stream(0, 0), stream(5, 0)])


def test_the_client_drives_a_deployment_of_the_written_checkpoint(tmp_path):
    write_checkpoint(json.loads((MODELS / "deepseek-v3.2-rank/config.json").read_text()) | SMALL, tmp_path)
    write_tokenizer(512, tmp_path)
    with deploy(tmp_path) as deployment:
        client = Client(parse_address(deployment.url.removeprefix("http://"), "url"), 512)
        assert client.first_token_ms(40) > 0 and client.step_ms(2, 40, 32) > 0
        assert deployment.status().generated_tokens == 1 + 2 * 32
        for kind in LOAD_KINDS:
            before = deployment.status().generated_tokens
            assert client.throughput(Load(1, 10, 4, kind)).tokens_per_s > 0
            assert 6 * 2 <= deployment.status().generated_tokens - before <= 6 * 6
        assert client.throughput(Conversations(1, 200, 10, 4)).tokens_per_s > 0
        assert report_of(deployment.url, "--token-ids", prompt=1)["levels"][0]["prompt_tokens"] == 2  # a word has more
        assert "a chat is text" in error_of(deployment.url, "--token-ids", "--chat")
        with pytest.raises(DeploymentError, match=r"400.*context"):
            client.first_token_ms(2100)


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["muster launch demo"], 2, "NAME=COMMAND"),
        (["a=true", "--decode", "8"], 2, "BATCHxCONTEXT"),
        (["a=true", "--load", "16x200"], 2, "CLIENTSxPROMPT+REPLY"),
        (["a=true", "--load", "16x200+64:json"], 2, "tools, schema"),
        (["a=true", "--conversations", "8x200+64"], 2, "CLIENTSxCONTEXT+TURN+REPLY"),
        (["a=no-such-program"], 2, "cannot start no-such-program"),
        (["a=sh -c 'echo no GPU; exit 3'"], 1, "no GPU"),
    ],
)
def test_a_server_that_cannot_be_measured_is_named(arguments, status, said):
    done = muster("bench", "compare", "--port", 30911, *arguments)
    assert (done.returncode, said in done.stderr, "Traceback" in done.stderr) == (status, True, False), done.stderr
