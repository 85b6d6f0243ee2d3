"""Strangers and malformed messages, on the sockets of a deployment that the test itself has started."""

import contextlib
import random
import socket

import msgspec
import psutil
import zmq

from muster.launcher.controller.state import HOME
from muster.launcher.registry.local import LocalRegistry
from muster.protocol.agent_link import AgentLink
from muster.protocol.agents import End
from muster.protocol.commands import AskToStop
from muster.protocol.requests import Abort, Refused, Token, Tokens
from muster.protocol.wire import Connection, Listener
from tests.support.checkpoints import NEW_TOKENS
from tests.support.deployments import wait_for
from tests.support.llama import EXPECTED, PROMPT, llama
from tests.support.sabotage import slow_steps
from tests.support.streams import Stream

encode = msgspec.msgpack.encode
NOISE = [b"", b"\xc1", b"\x91" * 100_000, encode(["Tokens", "x"]), encode(["Nobody"]), encode(["Tokens", [[1]]])]
NOISE += [random.Random(size).randbytes(size) for size in (1, 64, 4096)]


@contextlib.contextmanager
def strangers(url, name, message):
    """Peers that claim a name and lack the key: one in the clear, and one with a key of its own."""
    with contextlib.ExitStack() as closers:
        for encrypted in (False, True):
            stranger = zmq.Context.instance().socket(zmq.DEALER)
            stranger.routing_id = name
            if encrypted:
                stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
                stranger.curve_serverkey = zmq.curve_keypair()[0]
            refusal = stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED)
            closers.callback(refusal.close, linger=0)
            closers.callback(stranger.close, linger=0)
            closers.callback(stranger.disable_monitor)
            stranger.connect(url)
            with contextlib.suppress(zmq.Again):  # it has been turned away already
                stranger.send(encode(message), zmq.NOBLOCK)
            assert refusal.poll(30_000)
        yield


def test_only_well_formed_messages_from_holders_of_the_key_arrive():
    listener = Listener("127.0.0.1", Refused | Tokens)
    host, port = listener.endpoint.url.removeprefix("tcp://").split(":")
    body = encode(Tokens([]))
    # Noise, and a whole message in each of ZeroMQ's two old protocols, which know no encryption.
    raw = [
        *NOISE,
        b"\x02\x00a%c\x00%b" % (len(body) + 1, body),
        b"\xff%b\x7f\x01\x05\x00\x01a\x00%c%b" % (bytes(8), len(body), body),
    ]
    for data in raw:
        with socket.create_connection((host, int(port)), 5) as stranger, contextlib.suppress(ConnectionError):
            stranger.sendall(data)
    with strangers(listener.endpoint.url, b"peer", Tokens([])):
        peer = Connection(listener.endpoint, b"peer", Abort)
        for noise in NOISE:
            peer.socket.send(noise)
        peer.socket.send_multipart([body, body])
        peer.send(Abort(1))
        peer.send(Refused(1, ""))
        assert wait_for(lambda: listener.receive(0.1)) == [(b"peer", Refused(1, ""))]
    peer.close()
    listener.close()


def test_a_deployment_under_load_is_not_harmed(tmp_path):
    with llama(pp=2, before=slow_steps(0.5, until=tmp_path / "go")) as deployment, contextlib.ExitStack() as open_ones:
        stream, forged = Stream(deployment.url, PROMPT, NEW_TOKENS).under_way(1), Tokens([Token(1, 0, "stop")])
        agent = deployment._attached.controller.state.agents[HOME].address.endpoint
        open_ones.enter_context(strangers(agent.url, b"replica 0.0/0", End(None)))
        open_ones.enter_context(strangers(LocalRegistry().find(deployment.name).record.control.url, b"a", AskToStop()))
        lead = psutil.Process(deployment.status().ranks[0].pid)
        ports = [each.laddr.port for each in lead.net_connections() if each.status == "LISTEN"]
        for port in filter(speaks_zeromq, ports):
            open_ones.enter_context(strangers(f"tcp://127.0.0.1:{port}", b"rank 1", forged))

        survivor = AgentLink(agent, "replica 0.7/0", Tokens)  # has the key, but belongs to no running start
        open_ones.callback(survivor.close)
        survivor.send(forged)
        for noise in NOISE:
            survivor.socket.send(noise)
        (tmp_path / "go").touch()
        assert stream.result() == EXPECTED
        assert (deployment.status().state, deployment.status().faults) == ("serving", ())


def speaks_zeromq(port):
    """Only ZeroMQ speaks first, of the things that listen in a lead."""
    with socket.create_connection(("127.0.0.1", port), 0.5) as probe, contextlib.suppress(TimeoutError):
        return probe.recv(1) == b"\xff"
    return False
