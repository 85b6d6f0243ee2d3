import json
import socket
import ssl
from collections import Counter

import pytest
from click.testing import CliRunner

from muster.bench.serve.client import parse_target
from muster.bench.serve.command import serve
from muster.bench.serve.load import summary
from muster.bench.serve.stream import RequestFailed, StreamReader
from muster.errors import ConfigError, DeploymentError
from tests.bench.odd_server import OddServer
from tests.support.certificates import self_signed
from tests.support.commands import muster
from tests.support.llama import llama

SMALL = {"concurrency": 1, "requests": 2, "prompt": 41, "new_tokens": 8}


def invoke(url, *flags, env=None, **options):
    words = [f"--{name.replace('_', '-')}={value}" for name, value in (SMALL | options).items() if value is not None]
    return CliRunner(env={"OPENAI_API_KEY": None} | (env or {})).invoke(serve, [url, *words, *flags])


def report_of(url, *flags, **options):
    result = invoke(url, "--json", *flags, **options)
    assert result.exception is None, result.exception
    return json.loads(result.stdout)


def error_of(url, *flags, kind=ConfigError, **options):
    error = invoke(url, *flags, **options).exception
    assert type(error) is kind, error
    return str(error)


def test_a_real_deployment_without_a_tokenizer_counts_what_was_reported(tmp_path):
    with llama(api_key="the real key") as deployment:
        flags = ["--concurrency", "4,1", "--prompt", 150, "--new-tokens", 5, "--save", tmp_path / "saved.json"]
        done = muster("bench", "serve", deployment.url, *flags, env={"OPENAI_API_KEY": "the real key"})
        assert done.returncode == 0, done.stderr
        assert "1024 tokens" in error_of(deployment.url, api_key="the real key", prompt=2000)
        assert "no tokenizer" in error_of(deployment.url, "--chat", api_key="the real key")
    report = json.loads((tmp_path / "saved.json").read_text())
    counts = ("concurrency", "requests", "failed", "prompt_tokens", "output_tokens")
    assert [[level[key] for key in counts] for level in report["levels"]] == [[n, 16, 0, 2400, 80] for n in (1, 4)]
    assert not [warning for warning in report["warnings"] if "whole core" not in warning]
    assert "between tokens" in done.stdout and "the real key" not in done.stdout + done.stderr + str(report)


@pytest.mark.parametrize("flags", [[], ["--chat"]])
def test_figures_follow_the_servers_delays_and_prompts_have_the_length_asked_for(flags):
    with OddServer(first_token_s=0.03, token_s=0.005, tokens_a_chunk=2, tokens_a_word=2, gathers=3) as server:
        (level,) = report_of(server.url, *flags, concurrency=3, requests=6, prompt=40 + len(flags))["levels"]
    assert (server.most_open, level["output_tokens"], level["prompt_tokens"]) == (3, 48, 6 * (40 + len(flags)))
    # A busy machine can only add to these.
    assert level["first_token_ms"]["p50"] >= 30 and level["latency_ms"]["p50"] >= 60 and level["duration_s"] >= 0.12
    assert level["output_tokens_per_s"] == 48 / level["duration_s"] == pytest.approx(8 * level["requests_per_s"])
    assert all(body["ignore_eos"] and body["temperature"] == 0 for body in server.bodies)


def test_at_a_rate_requests_are_sent_though_none_is_answered_and_no_sooner_than_they_are_due(tmp_path):
    with OddServer(gathers=40) as server:
        options = {"concurrency": None, "request_rate": "400,80", "requests": 40, "seed": 1}
        slow, fast = report_of(server.url, plot=tmp_path / "a.svg", **options)["levels"]
    assert [(each["request_rate"], each["concurrency"], each["failed"]) for each in (slow, fast)] == [
        (80, 40, 0),
        (400, 40, 0),
    ]
    assert slow["duration_s"] > 0.3 and "requests a second" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize("pace", [{"concurrency": 2}, {"concurrency": None, "request_rate": 10_000}])
def test_a_turn_has_its_conversation_before_it_but_for_a_turn_that_failed(pace):
    with OddServer(acts={0: "busy"}, first_token_s=0.02) as server:
        report = json.loads(invoke(server.url, "--chat", "--json", turns=3, requests=8, **pace).stdout)
    sent = [body["messages"] for body in server.bodies[1:]]
    assert (report["levels"][0]["failed"], len(sent), max(map(len, sent))) == (1, 8, 5)
    assert sum(len(messages) == 1 for messages in sent) == 4 and not any(each[:1] == sent[0] for each in sent[1:])
    for messages in (each for each in sent if len(each) > 1):
        assert messages[:-2] in sent and messages[-2] == {"role": "assistant", "content": "a" * 8}
    assert any("went late" in warning for warning in report["warnings"]) == ("request_rate" in pace)


def test_shared_prefixes_have_the_length_and_number_asked_for():
    with OddServer(tokens_a_word=2) as server:
        report = report_of(server.url, requests=9, prompt=40, shared_prefix=100, prefixes=3)
    prompts = [tuple(body["prompt"].split()) for body in server.bodies[1:]]
    assert list(Counter(prompt[:50] for prompt in prompts).values()) == [3, 3, 3]
    assert len({prompt[50:] for prompt in prompts}) == 9 and report["levels"][0]["prompt_tokens"] == 9 * 140


def test_no_prompt_comes_twice_unless_the_seed_is_given_twice():
    def prompts(**options):
        with OddServer() as server:
            seed = report_of(server.url, concurrency="1,2", **options)["seed"]
        return seed, {" ".join(body["prompt"].split()[:6]) for body in server.bodies}

    seed, first = prompts()
    assert len(first) == 5 and first.isdisjoint(prompts()[1]) and prompts(seed=seed) == (seed, first)


@pytest.mark.parametrize(
    ("habits", "output_tokens", "warned"),
    [
        (
            {"refuses": ("ignore_eos", "temperature"), "ends_after": 3},
            6,
            ["ignore_eos", "temperature", "2 of 2 replies"],
        ),
        ({"refuses": ("continuous_usage_stats",), "tokens_a_chunk": 4}, 16, ["spread evenly"]),
        ({"refuses": ("stream_options",), "tokens_a_chunk": 4}, 16, ["stream_options", "spread evenly", "41 words"]),
        ({"refuses": ("stream_options", "ignore_eos"), "ends_after": 3}, 6, ["stream_", "eos", "for one", "3.0", "41"]),
        ({"refuses": ("max_tokens",)}, 16, []),
    ],
)
def test_what_a_server_refuses_is_left_out_and_told(habits, output_tokens, warned):
    with OddServer(token_s=0.001, **habits) as server:
        report = report_of(f"{server.url}/v1/chat/completions")
    assert (report["levels"][0]["failed"], report["levels"][0]["output_tokens"]) == (0, output_tokens)
    warnings = [warning for warning in report["warnings"] if "whole core" not in warning]
    assert all(words in warning for words, warning in zip(warned, warnings, strict=True))


def test_failures_are_counted_and_explained_and_are_in_no_figure(tmp_path):
    with OddServer(acts={0: "busy", 1: "errs", 3: "breaks", 4: "busy"}) as server:
        result = invoke(server.url, requests=6, save=tmp_path / "saved.json")
    assert isinstance(result.exception, DeploymentError) and "4 of 6 requests failed" in str(result.exception)
    (level,) = json.loads((tmp_path / "saved.json").read_text())["levels"]
    assert (level["requests"], level["failed"], level["output_tokens"], level["prompt_tokens"]) == (6, 4, 16, 82)
    assert level["requests_per_s"] == 2 / level["duration_s"]
    for line in (r"2 of 6 failed: HTTP 429: \x1b[2JBusy", "1 of 6 failed: an error in the stream: out of memory"):
        assert line in result.stdout
    assert "1 of 6 failed: the stream ended before" in result.stdout


def test_a_server_that_stops_answering_ends_the_run():
    with OddServer(acts=dict.fromkeys(range(99), "hangs")) as server:
        result = invoke(server.url, "--json", concurrency="2,3", requests=30, timeout=2)
    first, second = json.loads(result.stdout)["levels"]
    assert len(server.bodies) <= 6 and (first["failed"], second["failed"], first["latency_ms"]) == (30, 30, None)
    assert [failure["reason"][:23] for failure in first["failures"]] == [
        "not sent, as requests k",
        "no whole reply within 2",
    ]


def test_a_server_that_stops_answering_ends_a_run_at_a_rate_too():
    with OddServer(acts=dict.fromkeys(range(999), "hangs")) as server:
        result = invoke(server.url, "--json", concurrency=None, request_rate=5, requests=900, timeout=1)
    assert json.loads(result.stdout)["levels"][0]["failed"] == 900 and len(server.bodies) < 200


def test_a_plot_shows_failures_and_takes_a_models_name_as_text(tmp_path):
    with OddServer(models=("$\\nonsense$",), acts={0: "busy", 1: "busy"}) as server:
        assert isinstance(invoke(server.url, concurrency="1,2", plot=tmp_path / "a.svg").exception, DeploymentError)
    assert all(text in (tmp_path / "a.svg").read_text() for text in ("2 failed", "nonsense", "Between tokens", "p99"))


def test_the_model_the_key_and_the_route_are_asked_for_where_they_cannot_be_known():
    with OddServer(models=("a", "b"), key="the right key", routes=("/v1/chat/completions",)) as server:
        wrong = error_of(server.url, api_key="the wrong key")
        assert "Incorrect key: Bearer ***" in wrong and "--api-key" in wrong
        keyed = {"env": {"OPENAI_API_KEY": "the right key\n"}}
        assert "2 models: a, b; name one with --model" in error_of(server.url, **keyed)
        assert "add --chat" in error_of(server.url, model="b", **keyed)
        server.models = None
        assert "--model" in error_of(server.url, **keyed)
        assert report_of(server.url, "--chat", model="b", **keyed)["model"] == server.bodies[0]["model"] == "b"


def test_https_checks_the_certificate(tmp_path):
    certificate, key = self_signed(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with OddServer(tls=tls) as server, OddServer() as plain:
        assert "not trusted" in error_of(server.url, kind=DeploymentError)
        assert report_of(server.url, env={"SSL_CERT_FILE": str(certificate)})["levels"][0]["output_tokens"] == 16
        assert "use http://" in error_of(plain.url.replace("http", "https"), kind=DeploymentError)


def test_mistakes_get_one_message():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "Connection refused" in error_of(url, kind=DeploymentError)
        for bad in ("0", "1,", "x", "5000", "²"):
            assert "--concurrency takes" in error_of(url, concurrency=bad)
        assert "cannot keep 8 open" in error_of(url, concurrency=8)
        assert "in 2 turns cannot keep 2 open" in error_of(url, concurrency=2, turns=2)
        for bad in ("0", "inf", "nan", "-1", "1e9", "2,"):
            assert "--request-rate takes" in error_of(url, concurrency=None, request_rate=bad)
        assert "exclude each other" in error_of(url, request_rate=1)
        assert "add --shared-prefix" in error_of(url, prefixes=2)
        assert "100,000,000 tokens" in error_of(url, prompt=10**9)
        assert "header" in error_of(url, api_key="a\nb")


def test_urls():
    for given, route in {
        "[::1]:80": "http://[::1]:80/v1/completions",
        "https://host/v1/": "https://host/v1/completions",
        "http://host/team/a": "http://host/team/a/v1/completions",
        "http://host/v1beta/openai": "http://host/v1beta/openai/completions",
        "http://host/chat/completions": "http://host/chat/completions",
    }.items():
        target = parse_target(given, chat=False)
        assert target.base_url + target.route == route
    for bad in (
        "",
        "ftp://host",
        "http://host:70000",
        "http://a b",
        "::1:80",
        "http://me:secret@host",
        "host?key=secret",
    ):
        with pytest.raises(ConfigError) as refusal:
            parse_target(bad, chat=False)
        assert "secret" not in str(refusal.value)


def test_percentiles_are_in_milliseconds():
    assert summary([1.011, *(ms / 1000 for ms in range(100))]) == pytest.approx(
        {"mean": 5961 / 101, "p50": 50, "p90": 90, "p99": 99}
    )


def chunk(text="a", tokens=None, finish=None):
    usage = None if tokens is None else {"prompt_tokens": 5, "completion_tokens": tokens}
    return {"choices": [] if text is None else [{"delta": {"content": text}, "finish_reason": finish}], "usage": usage}


def read(*timed):
    """Each event comes a byte at a time."""
    reader = StreamReader(max_tokens=7)
    for after_s, event in timed:
        for byte in b"data: %b\n\n" % (event if isinstance(event, bytes) else json.dumps(event).encode()):
            reader.feed(bytes([byte]), after_s)
    return reader.reply()


@pytest.mark.parametrize(
    ("timed", "gaps_s"),
    [
        ([(1, chunk("", 0)), (2, chunk("a", 1)), (3, chunk("", 3)), (9, chunk("b", 7))], [0.5] * 2 + [1.5] * 4),
        ([(1, chunk("")), (2, chunk()), (5, chunk()), (8, chunk("", 6, "stop"))], [1] * 3),
        ([(2, chunk()), (4, chunk()), (4, chunk()), (9, chunk()), (9, chunk(None, 4))], [1, 1, 5]),
        ([(2, chunk("")), (3, chunk(""))], [1]),
        ([(2, chunk("all", 7, "length"))], []),
    ],
)
def test_tokens_that_come_together_share_their_wait(timed, gaps_s):
    reply = read(*timed, (10, b"[DONE]"))
    assert (reply.arrivals[0].after_s, reply.gaps_s, reply.latency_s) == (2, gaps_s, 10)


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (b"[DONE]", "no streamed choice"),
        (b"<html>", "not in OpenAI's form: <html>"),
        (chunk(), "ended before"),
        (chunk(finish="abort"), "'abort'"),
        (chunk(tokens=10**12, finish="stop"), "limit of 7"),
        ({"object": "error", "message": "too long"}, "too long"),
    ],
)
def test_a_reply_that_did_not_end_well_has_failed(event, reason):
    with pytest.raises(RequestFailed, match=reason):
        read((1, event))
