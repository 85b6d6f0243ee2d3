import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from muster.errors import ConfigError
from muster.system.network import Address, Interface, choose_interface, parse_address
from tests.support.checkpoints import NEW_TOKENS, golden, tiny_checkpoint
from tests.support.deployments import deploy

INTERFACES = [
    Interface("lo", "127.0.0.1"),
    Interface("docker0", "172.17.0.1"),
    Interface("eno1", "10.0.0.2"),
    Interface("ib0", "10.9.0.2"),
    Interface("eno1", "fd77::2"),
]


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("10.0.0.1:6379", Address("10.0.0.1", 6379)),
        ("[::1]:5000", Address("::1", 5000)),
        (" gpu-01.example:65535\n", Address("gpu-01.example", 65535)),
    ],
)
def test_an_address_is_parsed_and_written_back(text, address):
    assert parse_address(text, "--address") == address
    assert str(address) == text.strip()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("::1:5000", r"needs brackets, as in \[::1\]:5000"),
        ("head", "has no port"),
        ("[::1]", "has no port"),
        ("head:", "has no port"),
        (":5000", "has no valid host"),
        ("two words:5000", "has no valid host"),
        ("head:70000", "from 1 to 65535"),
        ("head:0", "from 1 to 65535"),
        ("head:５０００", "from 1 to 65535"),
        ("[head]:5000", "no IPv6 address"),
        ("tcp://user:secret@head:5000", "is a URL; write it as HOST:PORT$"),
    ],
)
def test_a_bad_address_is_refused_under_its_flag(text, message):
    with pytest.raises(ConfigError, match=f"^--dist-init-addr .*{message}") as caught:
        parse_address(text, "--dist-init-addr")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("ray_address", "wanted", "chosen"),
    [
        ("10.0.0.2", None, ("eno1", "10.0.0.2")),
        ("fd77:0::2", None, ("eno1", "fd77::2")),
        ("fd77::2", "eno1", ("eno1", "fd77::2")),
        ("10.0.0.2", "ib0", ("ib0", "10.9.0.2")),
        ("127.0.1.1", None, ("lo", "127.0.0.1")),
    ],
)
def test_the_interface_is_the_named_one_or_the_one_with_the_ray_address(ray_address, wanted, chosen):
    assert choose_interface("a", INTERFACES, ray_address, wanted) == chosen


def test_a_ray_address_that_no_interface_carries_asks_for_nic():
    with pytest.raises(ConfigError, match=r"node a carries its Ray address 192\.0\.2\.1; choose --nic from lo .*ib0"):
        choose_interface("a", INTERFACES, "192.0.2.1", None)


def test_eight_launches_at_once_all_come_up():
    model, (prompt, tokens) = tiny_checkpoint("qwen3"), golden("qwen3")[0]
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "return_token_ids": True}

    def launch(index):
        return deploy(model, tp=2, max_total_tokens=256, host="::1" if index % 2 else "127.0.0.1")

    with ThreadPoolExecutor(8) as pool:
        starts = [pool.submit(launch, index) for index in range(8)]
        try:
            urls = [start.result().url for start in starts]
            replies = [httpx.post(f"{url}/v1/completions", json=body, timeout=60, trust_env=False) for url in urls]
        finally:
            list(pool.map(lambda start: start.exception() or start.result().close(), starts))
    assert len(set(urls)) == 8 and urls[1].startswith("http://[::1]:")
    assert [reply.json()["choices"][0]["token_ids"] for reply in replies] == [tokens] * 8


def test_a_taken_port_is_refused_by_number():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigError, match=str(port)):
            deploy("demo", port=port)
