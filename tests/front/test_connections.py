"""Connections that say nothing, say too much, or speak an unusual HTTP."""

import contextlib
import http.client
import json
import socket

import psutil
import pytest

from muster.front.http import connections
from muster.front.http.server import MAX_HEAD_BYTES
from muster.front.text.language import Text
from muster.system.processes import raise_descriptor_limit
from tests.front.harness import EOS, HANG, Front, request_bytes
from tests.support.commands import Background
from tests.support.deployments import wait_for
from tests.support.llama import EXPECTED, MODEL, PROMPT


def connect(address):
    return socket.create_connection(address, timeout=30)


def read_to_the_end(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while data := connection.recv(1 << 16):
            received += data
    return received


@pytest.mark.parametrize("said", [b"", b"POST /generate HTTP/1.1\r\nHost: lo"])
def test_a_connection_without_a_whole_head_is_dropped(front, monkeypatch, said):
    monkeypatch.setattr(connections, "REQUEST_TIMEOUT_S", 0.1)
    with connect(front.address) as connection:
        connection.sendall(said)
        assert read_to_the_end(connection) == b""


def test_a_request_that_waits_for_tokens_is_not_idle(front, monkeypatch):
    monkeypatch.setattr(connections, "REQUEST_TIMEOUT_S", 1)
    front.engine.reset([HANG])
    with front.posted("/generate", {"text": "a"}):
        wait_for(lambda: front.engine.open_streams)
        with connect(front.address) as later:
            assert read_to_the_end(later) == b""
        assert front.engine.open_streams == 1


def test_at_the_limit_the_longest_idle_gives_way_and_never_a_request(monkeypatch, caplog):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 3)
    with Front(Text()) as front, contextlib.ExitStack() as closers:
        front.engine.reset([HANG])

        def post():
            count = front.engine.open_streams
            closers.enter_context(front.posted("/generate", {"input_ids": [1]}))
            wait_for(lambda: front.engine.open_streams == count + 1)

        post()
        older, newer = (closers.enter_context(connect(front.address)) for _ in range(2))
        for idle in (older, newer):
            post()
            assert read_to_the_end(idle) == b""
        assert read_to_the_end(closers.enter_context(connect(front.address))) == b""
        assert front.engine.open_streams == 3
    assert caplog.messages == ["A front has its limit of 3 connections, and drops those that are idle"]


def test_more_silent_connections_than_descriptors_hinder_neither_requests_nor_recovery():
    raise_descriptor_limit()
    flags = ["--device", "cpu", "--port", 0, "--max-total-tokens", 1024]
    few_descriptors = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh"]
    with Background("launch", MODEL, *flags, wrapper=few_descriptors) as launch, contextlib.ExitStack() as closers:
        before = launch.serving().status()
        for _ in range(1100):
            closers.enter_context(connect(("127.0.0.1", int(launch.url.rpartition(":")[2]))))
        launch.wait_for_line("limit of 768 connections")
        assert launch.request("GET", "/health").status_code == 200
        psutil.Process(before["ranks"][0]["pid"]).kill()
        assert launch.greedy(PROMPT, len(EXPECTED)) == EXPECTED
        assert [launch.status()[key] for key in ("restarts", "fronts")] == [1, before["fronts"]]
        assert launch.output.count("limit of 768 connections") == 1 and "Traceback" not in launch.output


def test_the_limit_of_a_head(front):
    assert front.http.get("/v1/models", headers={"Cookie": "a" * (MAX_HEAD_BYTES - 1000)}).status_code == 200
    with connect(front.address) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.1\r\nCookie: ".ljust(MAX_HEAD_BYTES + 1, b"a"))
        assert read_to_the_end(connection).startswith(b"HTTP/1.1 400")


def test_a_body_in_chunks_of_one_byte_is_read_whole(front):
    body = json.dumps({"prompt": "word " * 4000}).encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    with connect(front.address) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks)
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
    assert front.last_prompt == "word " * 4000


@pytest.mark.parametrize("version", [b"HTTP/1.0", b"HTTP/1.1"])  # nginx speaks the first to what is behind it
def test_a_stream_is_framed_for_the_clients_version(front, version):
    front.engine.reset([900, 901, EOS])
    request = request_bytes("/v1/completions", b'{"prompt": "a", "stream": true}').replace(b"HTTP/1.1", version)
    with connect(front.address) as connection, http.client.HTTPResponse(connection) as reply:
        connection.sendall(request)
        reply.begin()
        assert reply.chunked == (version == b"HTTP/1.1")
        assert [event[:7] for event in reply.read().split(b"\n\n")] == [b"data: {"] * 3 + [b"data: [", b""]
