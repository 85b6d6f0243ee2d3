"""Forming a cluster, up to the point where Ray would start."""

import contextlib
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from muster.cluster.forming import follower
from muster.cluster.forming.follower import Follower
from muster.cluster.forming.leader import RollCall
from muster.cluster.forming.roster import Roster
from muster.errors import ClusterError, ConfigError
from muster.system.network import Address
from tests.support.deployments import wait_for


class PretendNode:
    """Stands for a Ray node that is up at once, or fails at once."""

    failure = None

    def __init__(self, token):
        self._news, self._teller = socket.socketpair()

    def start(self, spec):
        self._teller.send(b"!")

    def address(self):
        self._news.recv(1)
        if self.failure:
            raise ClusterError(self.failure)

    def fileno(self):
        return self._news.fileno()

    def close(self):
        self._news.close()
        self._teller.close()


class Meeting:
    def __init__(self, address, closers):
        self.address, self._closers, self.joined = address, closers, []
        self._pool = closers.enter_context(ThreadPoolExecutor(8))

    def lead(self, nnodes, timeout_s=20, hosts=()):
        roll_call = RollCall(Roster(nnodes, 0, self.address, hosts), "token", timeout_s)
        self._closers.callback(roll_call.dismiss, 0, "")
        return roll_call

    def follow(self, nnodes, node_rank, token="token", timeout_s=20):
        self.latest = Follower(Roster(nnodes, node_rank, self.address), token, timeout_s, on_joined=self.joined.append)
        return self._pool.submit(self.latest.run)


@pytest.fixture
def meeting(monkeypatch, caplog):
    monkeypatch.setattr(follower, "OwnNode", PretendNode)
    monkeypatch.setattr(logging.getLogger("muster"), "propagate", True)
    caplog.set_level(logging.INFO, "muster")
    with socket.socket() as placeholder, contextlib.ExitStack() as closers:
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(("127.0.0.1", 0))  # keeps the port from others, yet lets node 0 listen on it
        yield Meeting(Address(*placeholder.getsockname()), closers)


def test_nodes_start_in_any_order_and_end_with_the_status_of_node_0(meeting, caplog):
    early = meeting.follow(3, 2)
    wait_for(lambda: "calling node 0" in caplog.text)
    roll_call = meeting.lead(3)
    late = meeting.follow(3, 1)
    assert roll_call.gather(print) == "127.0.0.1"
    roll_call.assemble("127.0.0.1:1", print)
    roll_call.dismiss(7, "the program failed")
    assert (early.result(10), late.result(10)) == (7, 7)
    assert "node 0 ended with status 7: the program failed" in caplog.text


def test_wrong_callers_are_turned_away_and_the_missing_node_is_named(meeting, caplog):
    roll_call = meeting.lead(3, timeout_s=0.1, hosts=["a", "b", "c"])
    seated = meeting.follow(3, 1)
    wait_for(lambda: "Node 0 answered" in caplog.text)
    with socket.create_connection(meeting.address) as health_probe:
        health_probe.sendall(b"GET / HTTP/1.1\r\n\r\n")
    for caller, objection in (
        (meeting.follow(3, 2, token="other"), "its token is not node 0's"),
        (meeting.follow(4, 2), "it has --nnodes 4, and node 0 has 3"),
        (meeting.follow(3, 1), "--node-rank 1 is taken"),
    ):
        with pytest.raises(ConfigError, match=objection):
            caller.result(10)
    with pytest.raises(ClusterError, match=r"(?s)^node 2 \(c\) did not join .* within 0\.1 s.*its token is not"):
        roll_call.gather(print)
    assert not seated.done()


def test_a_node_whose_ray_fails_is_named_with_the_reason(meeting, monkeypatch):
    monkeypatch.setattr(PretendNode, "failure", "Version mismatch")
    roll_call, failing = meeting.lead(2), meeting.follow(2, 1)
    roll_call.gather(print)
    with pytest.raises(ClusterError, match=r"node 1 \(.*\): Version mismatch"):
        roll_call.assemble("127.0.0.1:1", print)
    assert isinstance(failing.exception(10), ClusterError)


def test_a_stopped_follower_stays_for_its_grace_and_may_come_back(meeting, caplog):
    roll_call, first = meeting.lead(2), meeting.follow(2, 1)
    roll_call.gather(print)
    roll_call.assemble("127.0.0.1:1", print)
    wait_for(lambda: meeting.joined)
    meeting.latest.leave_within(60)
    wait_for(lambda: "Leaving when node 0 has finished" in caplog.text)
    assert not first.done()
    meeting.latest.leave_within(0)
    assert first.result(10) == 0
    wait_for(lambda: "has left" in caplog.text)
    meeting.follow(2, 1)
    wait_for(lambda: len(meeting.joined) == 2)


def test_a_follower_gives_up_on_an_absent_node_0_or_a_stranger(meeting):
    with pytest.raises(ClusterError, match=rf"did not answer at {meeting.address} within 0\.1 s \(Connection refused"):
        meeting.follow(2, 1, timeout_s=0.1).result(10)

    def greet(server):
        with server.accept()[0] as connection:
            connection.sendall(b"SSH-2.0-OpenSSH\r\n")

    with socket.create_server(meeting.address) as server:
        threading.Thread(target=greet, args=(server,), daemon=True).start()
        with pytest.raises(ClusterError, match="did not answer"):
            meeting.follow(2, 1, timeout_s=0.3).result(10)
        with pytest.raises(ConfigError, match=f"port {meeting.address.port} is taken"):
            meeting.lead(2)


def test_node_0_must_have_the_address():
    with pytest.raises(ConfigError, match=r"must be an address of node 0, but this node has .*lo \(127\.0\.0\.1\)"):
        RollCall(Roster(2, 0, Address("192.0.2.1", 5000)), "token", 1)
