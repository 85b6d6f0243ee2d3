import asyncio
import signal
import socket
import ssl

import httpx
import pytest
from starlette.applications import Starlette

from muster.errors import ConfigError
from muster.front.http.server import HttpServer
from muster.front.text.language import Text
from muster.system.network import bind
from tests.front.harness import HANG, Front, events
from tests.support.certificates import self_signed
from tests.support.deployments import deploy, wait_for
from tests.support.needs import lacking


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
        lacking("this machine has no IPv6 loopback")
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


def test_a_deployment_serves_https_to_clients_and_to_python(tmp_path, monkeypatch):
    certificate, key = self_signed(tmp_path)
    monkeypatch.chdir(tmp_path)
    with deploy("demo", ssl_certfile=certificate.name, ssl_keyfile=key.name, max_total_tokens=256) as served:
        assert served.url.startswith("https://") and served.status().fronts[0].url == served.url
        asked = {"prompt": [1, 2], "max_tokens": 3, "temperature": 0, "stream": True}
        trusting = ssl.create_default_context(cafile=certificate)
        chunks = events(
            httpx.post(f"{served.url}/v1/completions", json=asked, verify=trusting, timeout=120, trust_env=False)
        )
        ids = [id for chunk in chunks for id in chunk["choices"][0]["token_ids"]]
        assert len(ids) == 3 and served.generate([1, 2], max_tokens=3, temperature=0).token_ids == ids
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{served.url}/live".replace("https", "http"), trust_env=False)


def test_a_certificate_that_cannot_be_used_is_refused_before_the_start(tmp_path):
    certificate, key = map(str, self_signed(tmp_path))
    for files, said in (
        ({"ssl_keyfile": key}, "--ssl-certfile must name a file"),
        ({"ssl_certfile": certificate}, "certificate.pem cannot be used"),
        ({"ssl_certfile": certificate, "ssl_keyfile": "absent.pem"}, "absent.pem cannot be used: No such file"),
    ):
        with pytest.raises(ConfigError, match=said):
            deploy("demo", **files)


def test_signals_are_left_alone():
    def state():
        return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    async def serve():
        before, server = state(), HttpServer(Starlette(), bind("127.0.0.1", 0))
        await server.start()
        during = state()
        await server.stop(1)
        return before, during

    before, during = asyncio.run(serve())
    assert before == during
