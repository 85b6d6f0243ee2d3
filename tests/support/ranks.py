"""One replica's real ranks with nothing around them. The test is their agent and their front."""

import contextlib
import os
import time

import msgspec
from msgspec.structs import replace

from muster.cluster.environment import network_environment
from muster.protocol.agent_link import Post
from muster.protocol.heartbeat import Heartbeat
from muster.protocol.inbox import FromLead
from muster.protocol.requests import Refused, Tokens
from muster.protocol.wire import Connection, Listener
from muster.system.network import LOOPBACK
from muster.workers.process.rank import run_rank
from tests.support.deployments import FORKS
from tests.support.engines import worker_spec

_PATIENCE_S = 120


class Ranks:
    """For use in `with`. It takes the arguments of `LocalEngine`, and a layout."""

    def __init__(self, model, **options):
        self._spec, self._closers = worker_spec(model, **options), contextlib.ExitStack()

    def __enter__(self):
        with self._closers as closers:
            self._agent = closers.enter_context(contextlib.closing(Listener(LOOPBACK, Post)))
            for place in self._spec.plan.ranks:
                spec = replace(self._spec, rank=place.rank, name=f"rank {place.rank}", agent=self._agent.endpoint)
                (process := FORKS.Process(target=_run, args=(spec,), daemon=True)).start()
                closers.callback(process.join, _PATIENCE_S)
                closers.callback(process.kill)
            self._lead = closers.enter_context(contextlib.closing(Connection(self._meet().inbox, b"test", FromLead)))
            self._closers = closers.pop_all()
        return self

    def __exit__(self, *_):
        self._closers.close()

    def run(self, requests):
        """Each request's tokens."""
        outputs, deadline = {request.request: [] for request in requests}, time.monotonic() + _PATIENCE_S
        for request in requests:
            self._lead.send(request)
        while not all(tokens and tokens[-1].finish for tokens in outputs.values()):
            self._heartbeats(deadline, wait_s=0)
            for message in self._lead.receive(0.1):
                assert not isinstance(message, Refused), message.reason
                for token in message.tokens if isinstance(message, Tokens) else ():
                    outputs[token.request].append(token)
        return list(outputs.values())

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
                self._agent.send(unaware.pop(), meeting)
        return meeting

    def _heartbeats(self, deadline, wait_s):
        assert time.monotonic() < deadline, f"the ranks have not finished after {_PATIENCE_S} s"
        posts = self._agent.receive(wait_s)
        beats = [(rank, msgspec.msgpack.decode(post.payload, type=Heartbeat)) for rank, post in posts]
        for _, beat in beats:
            assert beat.failure is None, beat.failure.traceback
        return beats


def _run(spec):
    os.environ.update(network_environment("lo", LOOPBACK))
    run_rank(spec)
