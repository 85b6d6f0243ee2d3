"""A rank's reports on itself, sent by a thread and over a socket that its computing does not touch."""

import faulthandler
import logging
import os
import sys
import threading
import time
import traceback

import msgspec
import zmq

from muster.configs.health import HealthSettings
from muster.protocol.agent_link import AgentLink
from muster.protocol.directives import Directive, DirectiveAck
from muster.protocol.rank import WorkerSpec
from muster.protocol.requests import Message, Ready
from muster.protocol.vitals import Phase, Vitals
from muster.protocol.wire import Endpoint
from muster.system.gauges import LatestGauges, Reading
from muster.version import __version__

log = logging.getLogger(__name__)

_POLL_S = 0.1  # how long news of a new phase may wait


class Rendezvous(Message, frozen=True):
    """Where a lead listens. The controller passes it to the replica's other ranks until they say that they have it."""

    host: str
    store_port: int  # torch.distributed's store
    steps: Endpoint
    inbox: Endpoint


class Failure(Message, frozen=True):
    """The exception that ended a rank's compute thread."""

    summary: str
    traceback: str
    bad_input: bool  # a ConfigError, which no restart can mend


class Heartbeat(Message, frozen=True):
    """Each one is whole, so that a new controller learns all from the first."""

    pid: int
    vitals: Vitals
    step_age_s: float | None  # clocks differ between nodes, so an age is sent and not a time
    reading: Reading
    rendezvous: Rendezvous | None = None
    ready: Ready | None = None
    stack: str | None = None  # of the compute thread, once that stands still, and again only if it changes
    failure: Failure | None = None
    acked: DirectiveAck = DirectiveAck()
    version: str = __version__


def beat_interval_s(health: HealthSettings) -> float:
    return min(1.0, health.heartbeat_timeout / 4, health.orphan_timeout / 4, health.step_timeout / 4)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class Heart(threading.Thread):
    """Beats for the thread that made it, and at once when that has news."""

    def __init__(self, spec: WorkerSpec, vitals: Vitals) -> None:
        super().__init__(name="heartbeat", daemon=True)
        self._spec, self._vitals = spec, vitals
        self._watched = threading.get_ident()
        self._news = os.eventfd(0)
        self._arrived = threading.Event()
        self._rendezvous: Rendezvous | None = None
        self._ready: Ready | None = None
        self._failure: Failure | None = None
        self._phase: Phase = vitals.phase
        self._progress: tuple[object, ...] = ()
        self._progressed_at = time.monotonic()
        self._sent_stack: str | None = None
        self.directive = Directive(weights=spec.weights)  # the latest
        self.acked = DirectiveAck(self.directive.goal)
        self.directed = os.eventfd(0)

    def publish(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        os.eventfd_write(self._news, 1)

    def await_rendezvous(self, timeout_s: float) -> Rendezvous | None:
        self._arrived.wait(timeout_s)
        return self._rendezvous

    def report_ready(self, ready: Ready) -> None:
        self._ready = ready
        os.eventfd_write(self._news, 1)

    def report_ack(self, acked: DirectiveAck) -> None:
        self.acked = msgspec.structs.replace(acked, refusal=acked.refusal and _encodable(acked.refusal))
        os.eventfd_write(self._news, 1)

    def report_failure(self, summary: str, trace: str, *, bad_input: bool) -> None:
        self._failure = Failure(_encodable(summary), _encodable(trace), bad_input)
        os.eventfd_write(self._news, 1)

    def run(self) -> None:
        try:
            self._beat()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)  # the compute thread may sit in a collective, where nothing gentler reaches it

    def _beat(self) -> None:
        spec, interval_s = self._spec, beat_interval_s(self._spec.health)
        link: AgentLink[Rendezvous | Directive] = AgentLink(spec.agent, spec.name, Rendezvous | Directive)
        gauges, poller = LatestGauges(spec.plan.ranks[spec.rank].gpu_device, interval_s), zmq.Poller()
        poller.register(link.socket, zmq.POLLIN)
        poller.register(self._news, zmq.POLLIN)
        dump_after_s = max(0.75 * min(spec.health.step_timeout, spec.health.load_timeout), 2 * interval_s)
        while True:
            link.send(self._heartbeat(gauges.read()))
            # Needs no interpreter lock, so it leaves a stack in the log even if the compute thread keeps that.
            faulthandler.dump_traceback_later(dump_after_s, file=sys.stderr)
            self._wait(poller, interval_s)
            for message in link.receive():
                if isinstance(message, Rendezvous):
                    self._rendezvous = self._rendezvous or message
                    self._arrived.set()
                elif message != self.directive:
                    self.directive = message
                    os.eventfd_write(self.directed, 1)

    def _wait(self, poller: zmq.Poller, interval_s: float) -> None:
        until, look_s = time.monotonic() + interval_s, interval_s if self._ready else _POLL_S
        while (left_s := until - time.monotonic()) > 0 and self._vitals.phase == self._phase:
            if ready := dict(poller.poll(round(1000 * min(left_s, look_s)))):
                if self._news in ready:
                    os.eventfd_read(self._news)
                return

    def _heartbeat(self, reading: Reading) -> Heartbeat:
        vitals, began = self._vitals, self._vitals.step_began
        if vitals.phase != self._phase:
            self._phase = vitals.phase
            log.info("%s", self._phase.capitalize())
        step_age_s = None if began is None else max(0.0, time.monotonic() - began)
        known = self._rendezvous, self._ready, self._new_stack(), self._failure, self.acked
        return Heartbeat(os.getpid(), vitals, step_age_s, reading, *known)

    def _new_stack(self) -> str | None:
        """Also that of a rank outside any step, since that may be the one that the others are waiting for."""
        vitals, health, now = self._vitals, self._spec.health, time.monotonic()
        if (progress := (vitals.phase, vitals.done, vitals.steps)) != self._progress:
            self._progress, self._progressed_at, self._sent_stack = progress, now, None
        if now - self._progressed_at < (health.step_timeout if vitals.phase == "serving" else health.load_timeout) / 4:
            return None
        stack = _encodable("".join(traceback.format_stack(sys._current_frames()[self._watched])))
        if stack == self._sent_stack:
            return None
        self._sent_stack = stack
        return stack
