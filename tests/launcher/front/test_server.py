import asyncio
import signal
import socket

import pytest
from fastapi import FastAPI

from muster.errors import ConfigError
from muster.launcher.front.server import HttpServer
from muster.launcher.front.text import Text
from muster.launcher.network import bind
from tests.launcher.front.harness import HANG, Front
from tests.support.deployments import wait_for


def test_a_port_is_taken_from_the_moment_it_is_bound():
    with bind("localhost", 0) as first:
        host, port = first.getsockname()
        assert (host, first.proto) == ("127.0.0.1", socket.IPPROTO_TCP)
        with pytest.raises(ConfigError, match=f"port {port} on 127.0.0.1 is already in use"):
            bind("127.0.0.1", port)


@pytest.mark.parametrize("host", ["192.0.2.1", "a..b"])  # neither is looked up or contacted
def test_a_bad_host_is_named(host):
    with pytest.raises(ConfigError, match=host):
        bind(host, 0)


def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with Front(Text(), host="[::1]") as front:
        assert front.server.url.startswith("http://[::1]:")
        assert front.client.models.list().data


def test_stopping_cuts_what_does_not_finish_and_frees_the_port(caplog):
    with Front(Text()) as front:
        front.engine.reset([HANG])
        with front.posted("/generate", {"input_ids": [1]}) as connection:
            wait_for(lambda: front.engine.open_streams, 10)
            front.run(front.server.stop(0.05))
            assert (front.engine.open_streams, connection.recv(100)) == (0, b"")
        bind(*front.address).close()
    assert not caplog.records


def test_signals_are_left_alone():
    def state():
        return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    async def serve():
        before, server = state(), HttpServer(FastAPI(), bind("127.0.0.1", 0))
        await server.start()
        during = state()
        await server.stop(1)
        return before, during

    before, during = asyncio.run(serve())
    assert before == during
