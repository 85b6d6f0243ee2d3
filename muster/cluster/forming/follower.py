"""The part of every node but node 0: it lends its hardware to the cluster until node 0 is done."""

import contextlib
import logging
import secrets
import select
import socket
import time
from collections.abc import Callable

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
from muster.cluster.private import OwnNode
from muster.cluster.ray_node import NodeSpec
from muster.errors import ClusterError, ConfigError
from muster.system.network import is_loopback, parse_address
from muster.topology.probe import local_node
from muster.version import __version__

log = logging.getLogger(__name__)

_DIAL_S = 5
_ANSWER_S = 30
_POLL_S = 0.2


class Follower:
    """`runs_here` says whether a detached deployment of that name has processes on this node."""

    def __init__(
        self,
        roster: Roster,
        token: str,
        timeout_s: float,
        runs_here: Callable[[str], bool] = lambda name: False,
        on_joined: Callable[[str], None] = lambda host: None,
    ) -> None:
        self._runs_here, self._on_joined = runs_here, on_joined
        self._detached: str | None = None
        self._roster, self._token, self._timeout_s = roster, token, timeout_s
        self._in_cluster = self._has_processes = False
        self._leave_at: float | None = None

    def leave_within(self, grace_s: float) -> None:
        """Node 0 may be finishing requests that need this node, so it gets time to end first. Safe in a handler."""
        self._leave_at = time.monotonic() + (grace_s if self._in_cluster else 0)

    def run(self) -> int:
        """Returns node 0's exit status, or 0 after `leave_within`. This node's Ray is down by then."""
        while True:
            try:
                return self._lend()
            except ClusterError as error:
                # Its ranks serve on. Node 0 forms the cluster anew when it is back, and takes them back.
                if self._detached is None or not (self._in_cluster or self._runs_here(self._detached)):
                    raise
                log.warning("Calling node 0 again: %s", error)
                self._in_cluster, self._has_processes = False, self._runs_here(self._detached)

    def _lend(self) -> int:
        with contextlib.ExitStack() as closers:
            node = OwnNode(self._token)
            try:
                if (channel := self._call()) is not None:
                    closers.callback(channel.close)  # last, as it tells node 0 that this node is down
                    self._serve(channel, node)
            except Dismissed as end:
                if end.status:
                    log.error("node 0 ended with status %d%s", end.status, end.reason and f": {end.reason}")
                else:
                    log.info("Node 0 has finished.")
                return end.status
            except OSError as error:
                raise ClusterError(
                    f"node 0 at {self._roster.address} is gone ({error.strerror or error}); see its output"
                ) from None
            finally:
                node.close()
        return 0

    def _call(self) -> Channel | None:
        """Node 0 may be started later, and its name may not resolve until then."""
        address, deadline = self._roster.address, time.monotonic() + self._timeout_s
        log.info("Node %d of %d: calling node 0 at %s", self._roster.node_rank, self._roster.nnodes, address)
        while not self._is_due():
            if self._has_processes and not self._runs_here(str(self._detached)):  # it was stopped without node 0
                break
            with contextlib.ExitStack() as closers:
                try:
                    dial_s = min(_DIAL_S, self._timeout_s)
                    channel = Channel(closers.enter_context(socket.create_connection(address, dial_s)), self._timeout_s)
                    self._introduce(channel)
                except (OSError, UnicodeError) as error:
                    if time.monotonic() > deadline:
                        raise ClusterError(
                            f"node 0 did not answer at {address} within {self._timeout_s:g} s "
                            f"({getattr(error, 'strerror', None) or error}). Start the same command there with "
                            "--node-rank 0, or raise --cluster-timeout"
                        ) from None
                else:
                    closers.pop_all()
                    return channel
            time.sleep(_POLL_S)
        return None

    def _introduce(self, channel: Channel) -> None:
        roster, nonce, answer_s = self._roster, secrets.token_hex(16), min(_ANSWER_S, self._timeout_s)
        try:
            answer = proof(self._token, "follower", channel.receive(Challenge, answer_s).nonce)
            channel.send(Hello(answer, nonce, roster.node_rank, roster.nnodes, socket.gethostname(), __version__))
            welcome = channel.receive(Welcome, answer_s)
        except Dismissed as refusal:
            raise ConfigError(f"node 0 turned this node away: {refusal.reason}") from None
        if not proves(welcome.proof, self._token, "leader", nonce):
            raise ClusterError(f"what answers at {roster.address} does not have this node's token")
        self._detached = welcome.detached

    def _serve(self, channel: Channel, node: OwnNode) -> None:
        """Node 0 keeps the deadlines from here on, and the channel breaks if it is lost."""
        log.info("Node 0 answered, and is gathering the others.")
        if self._next(channel) is None:
            return
        head = channel.receive(Join, _ANSWER_S).head
        host = parse_address(head, "the head's address").host if is_loopback(channel.own_host) else channel.own_host
        node.start(NodeSpec(gpus=len(local_node().gpus), host=host, head=head, node_rank=self._roster.node_rank))
        if (first := self._next(channel, node)) is node:
            try:
                node.address()
            except ClusterError as error:
                with contextlib.suppress(OSError):
                    channel.send(Joined(failure=str(error)))
                raise
            channel.send(Joined())
            self._in_cluster = True
            self._on_joined(host)
            if (first := self._next(channel, node)) is node:
                raise ClusterError(f"Ray on this node has ended: {node.last_words()}")
        if first is channel:
            channel.receive(Dismiss, _ANSWER_S)

    def _next(self, *sources: Channel | OwnNode) -> Channel | OwnNode | None:
        """The first that has news, or None when it is time to leave."""
        told = False
        while not self._is_due():
            if self._leave_at is not None and not told:
                told = True
                log.info("Leaving when node 0 has finished its requests; Ctrl-C leaves now.")
            if ready := select.select(sources, [], [], _POLL_S)[0]:
                return ready[0]
        return None

    def _is_due(self) -> bool:
        return self._leave_at is not None and time.monotonic() >= self._leave_at
