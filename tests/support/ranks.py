"""One replica's real ranks with nothing around them. The test is their agent and their front."""

import contextlib
import os
import time

import msgspec
from msgspec.structs import replace

from muster.cluster.environment import network_environment
from muster.protocol.agent_link import Post
from muster.protocol.heartbeat import Heartbeat
from muster.protocol.inbox import FromLead, Returned
from muster.protocol.requests import Admitted, Refused, Tokens
from muster.protocol.wire import Connection, Listener
from muster.system.network import LOOPBACK
from muster.workers.process.rank import run_rank
from tests.support.deployments import FORKS
from tests.support.engines import worker_spec

_PATIENCE_S = 120


class Ranks:
    """For use in `with`. It takes the arguments of `LocalEngine`, and a layout. Its `nodes` keep a host tier.

    The stages are dealt out among those. Each rank calls `before(spec)` first.
    """

    def __init__(self, model, nodes=(), before=None, **options):
        options |= {"host_cache_gib": 1} if nodes else {}
        self._nodes, self._before, self.admitted = nodes, before, []
        self._spec, self._closers = worker_spec(model, **options), contextlib.ExitStack()

    def __enter__(self):
        with self._closers as closers:
            keys = [node.keys for node in self._nodes] or [None]
            self._agents = [closers.enter_context(contextlib.closing(Listener(LOOPBACK, Post, keys=k))) for k in keys]
            self._processes = []
            for place in self._spec.plan.ranks:
                agent = self._agents[place.pp_rank % len(self._agents)].endpoint
                spec = replace(self._spec, rank=place.rank, name=f"rank {place.rank}", agent=agent)
                (process := FORKS.Process(target=_run, args=(spec, self._before), daemon=True)).start()
                self._processes.append(process)
                closers.callback(process.join, _PATIENCE_S)
                closers.callback(process.kill)
            self._lead = closers.enter_context(contextlib.closing(Connection(self._meet().inbox, b"test", FromLead)))
            self._closers = closers.pop_all()
        return self

    def __exit__(self, *_):
        self._closers.close()

    def run(self, requests):
        """Each request's tokens, as far as they have come when it is returned or a rank dies."""
        outputs, deadline = {request.request: [] for request in requests}, time.monotonic() + _PATIENCE_S
        for request in requests:
            self._lead.send(request)
        returned = set()
        while not all(id in returned or (tokens and tokens[-1].finish) for id, tokens in outputs.items()):
            if self._before and self.has_lost_a_rank:
                break
            self._heartbeats(deadline, wait_s=0)
            for message in self._lead.receive(0.1):
                assert not isinstance(message, Refused), message.reason
                if isinstance(message, Admitted):
                    self.admitted.append(message)
                if isinstance(message, Returned):
                    returned.update(message.requests)
                for token in message.tokens if isinstance(message, Tokens) else ():
                    outputs[token.request].append(token)
        return list(outputs.values())

    @property
    def has_lost_a_rank(self):
        return not all(process.is_alive() for process in self._processes)

    def _meet(self):
        """Tells every rank where the lead listens, until all are ready."""
        meeting, unaware, ready, deadline = None, set(), set(), time.monotonic() + _PATIENCE_S
        while len(ready) < len(self._spec.plan.ranks):
            for rank, beat in self._heartbeats(deadline, wait_s=0.1):
                meeting = meeting or beat.rendezvous
                if beat.rendezvous is None:
                    unaware.add(rank)
                if beat.ready:
                    ready.add(rank)
            while meeting and unaware:
                rank = unaware.pop()
                for agent in self._agents:
                    agent.send(rank, meeting)
        return meeting

    def _heartbeats(self, deadline, wait_s):
        assert time.monotonic() < deadline, f"the ranks have not finished after {_PATIENCE_S} s"
        posts = [post for agent in self._agents for post in agent.receive(wait_s / len(self._agents))]
        beats = [(rank, msgspec.msgpack.decode(post.payload, type=Heartbeat)) for rank, post in posts]
        for _, beat in beats:  # a peer of one that was made to die may notice that before this process does
            assert beat.failure is None or (self._before and beat.vitals.collective), beat.failure.traceback
        return beats


def _run(spec, before):
    if before:
        before(spec)
    os.environ.update(network_environment("lo", LOOPBACK))
    run_rank(spec)
