import json
import lzma

import pytest

from muster.bench.serve.replay import Replay
from tests.bench.odd_server import OddServer
from tests.bench.test_serve import SMALL, error_of, report_of

ONLY = dict.fromkeys(SMALL)  # leaves out the other tests' flags
LINES = [
    {"timestamp": 0, "input_length": 1100, "output_length": 48, "hash_ids": [0, 1, 2], "session": "a"},
    {"timestamp": 0, "input_length": 1600, "output_length": 64, "hash_ids": [0, 1, 3], "session": "a"},
    {"timestamp": 3000, "input_length": 1024, "output_length": 80, "hash_ids": [0, 4], "model": "ignored"},
]
TEXT = "".join(f"{json.dumps(line)}\n" for line in LINES)


def shared(one, other):
    return next(place for place, pair in enumerate(zip(one, other, strict=False)) if len(set(pair)) > 1)


def test_prompts_share_what_the_traces_did_at_its_scale_and_speed(tmp_path):
    (path := tmp_path / "trace.jsonl.xz").write_bytes(lzma.compress(TEXT.encode()))
    with OddServer() as server:
        report = report_of(server.url, **ONLY, trace=path, scale=1 / 16, speed=10, seed=1)
    (level,), bodies = report["levels"], sorted(server.bodies[1:], key=lambda body: body["max_tokens"])
    first, second, third = (body["prompt"].split() for body in bodies)
    assert [len(first), len(second), len(third), *(body["max_tokens"] for body in bodies)] == [69, 100, 64, 3, 4, 5]
    assert (shared(first, second), shared(first, third)) == (64, 32)
    assert (level["requests"], level["output_tokens"], level["request_rate"]) == (3, 12, 10)
    assert level["duration_s"] >= 0.3 and report["trace"] == {"name": path.name, "speed": 10, "scale": 1 / 16}


def test_with_a_concurrency_times_are_ignored_and_a_sessions_turns_wait_for_each_other(tmp_path):
    late = TEXT.replace("3000", "3000000000")
    (path := tmp_path / "trace.jsonl").write_bytes(b"\xef\xbb\xbf" + f"\n{late}\n".replace("\n", "\r\n").encode())
    with OddServer() as server:
        levels = report_of(server.url, **ONLY | {"concurrency": "1,3"}, trace=path, scale=1 / 16)["levels"]
    assert [level["output_tokens"] for level in levels] == [12, 12]
    limits = [body["max_tokens"] for body in server.bodies[1:]]
    assert limits[:3] == [3, 4, 5] and limits.index(3, 3) < limits.index(4, 3)
    assert len({body["prompt"][:100] for body in server.bodies[1:]}) == 2


def test_the_first_prompts_are_made_before_the_clock_starts(tmp_path, monkeypatch):
    events, prompt, load = [], Replay._prompt, Replay._load
    monkeypatch.setattr(Replay, "_prompt", lambda replay, place: events.append(place) or prompt(replay, place))
    monkeypatch.setattr(Replay, "_load", lambda replay, pace: events.append("timed") or load(replay, pace))
    (path := tmp_path / "trace.jsonl").write_text(TEXT)
    with OddServer() as server:
        report_of(server.url, **ONLY | {"concurrency": 2}, trace=path, scale=1 / 16)
    assert events == [0, 2, "timed", 1]


def test_a_request_that_is_too_long_for_the_server_is_told_to_scale(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text(TEXT)
    with OddServer(most_words=1000) as server:
        assert "--scale shrinks them" in error_of(server.url, **ONLY | {"trace": path})


@pytest.mark.parametrize(
    ("content", "options", "said"),
    [
        ("", {}, "has no requests"),
        (TEXT + '{"timestamp": 1}', {}, "line 4, is no request in Mooncake's form: Object missing required field"),
        (TEXT.replace("1100", "48"), {}, "line 1, has 3 hash_ids for 48 tokens"),
        (TEXT, {"scale": "nan"}, "--scale takes a number from 0.01 to 16"),
        (TEXT, {"concurrency": 4}, "3 requests of the trace cannot keep 4 open"),
        (TEXT, {"turns": 2}, "--turns and --trace exclude each other"),
        (TEXT, {"speed": 2, "concurrency": 1}, "--speed and --concurrency exclude each other"),
        (TEXT, {"trace": "missing.xz"}, "missing.xz cannot be read as a trace"),
        (TEXT, {"trace": None, "speed": 2}, "--speed needs --trace"),
    ],
)
def test_bad_input_is_named_before_anything_is_sent(tmp_path, content, options, said):
    (path := tmp_path / "trace.jsonl").write_text(content)
    assert said in error_of("http://127.0.0.1:1", **ONLY | {"trace": path} | options)
