"""Node 0's part: it takes the roll call, starts the Ray head, and in the end sends the other nodes home."""

import contextlib
import errno
import ipaddress
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from muster.cluster.forming.channel import (
    Challenge,
    Channel,
    Dismiss,
    Dismissed,
    Hello,
    Join,
    Joined,
    Welcome,
    proof,
    proves,
)
from muster.cluster.forming.roster import Roster
from muster.configs.wording import listed, quoted
from muster.errors import ClusterError, ConfigError
from muster.system.network import LOOPBACK, Address, is_loopback, list_interfaces, local_interfaces
from muster.version import __version__

log = logging.getLogger(__name__)

_HELLO_S = 10
_RAY_START_S = 130
_FAREWELL_S = 10
_MAX_REASON_CHARS = 2000
_POLL_S = 0.2


@dataclass
class _Follower:
    channel: Channel
    name: str
    joined: bool = False


class RollCall:
    """Answers from the moment it is made. A follower that is started again may take its place back."""

    def __init__(self, roster: Roster, token: str, timeout_s: float, detached: str | None = None) -> None:
        self._detached = detached
        self._roster, self._token, self._timeout_s = roster, token, timeout_s
        self._listener = _listen(roster.address)
        self._changed = threading.Condition()  # guards all that follows
        self._followers: dict[int, _Follower] = {}
        self._order: Join | Dismiss | None = None  # the latest, for those that call late
        self._turned_away: dict[str, None] = {}
        self._failure: str | None = None
        threading.Thread(target=self._accept, name="muster-roll-call", daemon=True).start()

    def gather(self, announce: Callable[[str], None]) -> str:
        """Waits until every node has called. Returns this node's address, as they reach it."""
        remedy = f"Start the same command there, and check that it can reach {self._roster.address}"
        self._wait(lambda follower: True, f"join at {self._roster.address}", self._timeout_s, remedy, announce)
        with self._changed:
            hosts = [follower.channel.own_host for follower in self._followers.values()]
        return next((host for host in hosts if not is_loopback(host)), LOOPBACK)

    def assemble(self, head: str, announce: Callable[[str], None], *, wait: bool = True) -> None:
        """Has every node start Ray and join `head`."""
        self._tell_all(Join(head))
        if not wait:
            return
        remedy = f"Check that no firewall stands between the nodes: Ray uses many ports, {head} among them"
        self._wait(lambda follower: follower.joined, "start Ray", max(_RAY_START_S, self._timeout_s), remedy, announce)

    def dismiss(self, status: int, reason: str) -> None:
        """Gives the followers their exit status, and waits a little for them to take their nodes down."""
        self._tell_all(Dismiss(status, reason[:_MAX_REASON_CHARS]))
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes `accept`
        self._listener.close()
        with self._changed:
            self._changed.wait_for(lambda: not self._followers, _FAREWELL_S)
            for follower in self._followers.values():
                follower.channel.close()

    def _wait(
        self, done: Callable[[_Follower], bool], deed: str, timeout_s: float, remedy: str, say: Callable[[str], None]
    ) -> None:
        deadline, said = time.monotonic() + timeout_s, None
        while True:
            with self._changed:
                if self._failure is not None or isinstance(self._order, Dismiss):
                    raise ClusterError(self._failure or "the deployment is stopping")
                seats = ((rank, self._followers.get(rank)) for rank in range(1, self._roster.nnodes))
                late = [
                    one.name if one else self._roster.describe(rank) for rank, one in seats if not (one and done(one))
                ]
                if not late:
                    return
                if time.monotonic() > deadline:
                    lines = [f"{listed(late)} did not {deed} within {timeout_s:g} s. {remedy}", *self._turned_away]
                    raise ClusterError("\n".join(lines))
                if late == said:
                    self._changed.wait(_POLL_S)
                    continue
            say(f"waiting for {listed(said := late)} to {deed}")

    def _tell_all(self, order: Join | Dismiss) -> None:
        with self._changed:
            self._order = order
            for follower in self._followers.values():
                with contextlib.suppress(OSError):
                    follower.channel.send(order)

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                time.sleep(_POLL_S)
            else:
                threading.Thread(target=self._attend, args=(connection,), daemon=True).start()

    def _attend(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, Dismissed):
            channel, nonce = Channel(connection, self._timeout_s), secrets.token_hex(16)
            channel.send(Challenge(nonce))
            hello = channel.receive(Hello, _HELLO_S)
            follower = _Follower(channel, f"node {hello.node_rank} ({hello.hostname})")
            with self._changed:
                if objection := self._objection(hello, nonce):
                    self._turn_away(channel, objection)
                    return
                channel.send(Welcome(proof(self._token, "leader", hello.nonce), self._detached))
                if self._order is not None:
                    channel.send(self._order)
                self._followers[hello.node_rank] = follower
                self._changed.notify_all()
            try:
                self._watch(follower)
            finally:
                self._see_off(hello.node_rank)

    def _objection(self, hello: Hello, nonce: str) -> str | None:
        if not proves(hello.proof, self._token, "follower", nonce):
            return "its token is not node 0's; give every node the same RAY_AUTH_TOKEN or token file"
        if hello.version != __version__:
            return f"it has muster {quoted(hello.version)}, and node 0 has {__version__}"
        if hello.nnodes != self._roster.nnodes or not 0 < hello.node_rank < hello.nnodes:
            return f"it has --nnodes {hello.nnodes}, and node 0 has {self._roster.nnodes}"
        if seated := self._followers.get(hello.node_rank):
            return f"--node-rank {hello.node_rank} is taken by {seated.name}; give each node its own"
        return None

    def _turn_away(self, channel: Channel, objection: str) -> None:
        note = f"The node at {channel.peer_host} was turned away: {objection}"
        if note not in self._turned_away and len(self._turned_away) < 16:
            self._turned_away[note] = None
            log.warning("%s", note)
        channel.send(Dismiss(ConfigError.exit_status, objection))

    def _watch(self, follower: _Follower) -> None:
        """Until it hangs up."""
        while True:
            report = follower.channel.receive(Joined, None)
            with self._changed:
                follower.joined = report.failure is None
                self._failure = self._failure or (report.failure and f"{follower.name}: {report.failure}")
                self._changed.notify_all()

    def _see_off(self, node_rank: int) -> None:
        with self._changed:
            follower = self._followers.pop(node_rank)
            if isinstance(self._order, Join):
                self._failure = self._failure or f"{follower.name} left while the cluster was forming"
            if not isinstance(self._order, Dismiss):
                log.warning("%s has left", follower.name)
            self._changed.notify_all()


def _listen(address: Address) -> socket.socket:
    """A host name may mean 127.0.1.1 here and a real address elsewhere, so for a name this listens everywhere."""
    host = LOOPBACK if address.host == "localhost" else address.host
    try:
        family, both = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET, False
    except ValueError:
        host, both = "", socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
    try:
        return socket.create_server((host, address.port), family=family, backlog=4096, dualstack_ipv6=both)
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL:
            raise ConfigError(
                f"--dist-init-addr {address} must be an address of node 0, but this node has "
                f"{list_interfaces(local_interfaces())}. Run --node-rank 0 on the node that has it"
            ) from None
        taken = error.errno == errno.EADDRINUSE
        cause = f"port {address.port} is taken, perhaps by another node 0" if taken else error.strerror
        raise ConfigError(f"--dist-init-addr {address}: {cause}; choose another port on every node") from None
