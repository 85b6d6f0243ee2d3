"""Runs on its node what the controller has assigned, reports how that does, and passes messages between the two."""

import contextlib
import errno
import os
import random
import signal
import socket
import time
from collections.abc import Collection
from pathlib import Path

import msgspec
import zmq

from muster.errors import MusterError
from muster.launcher.agent import store
from muster.launcher.agent.gpu_watch import GpuWatch
from muster.launcher.agent.lending import Lender, borrow_or_bind
from muster.launcher.agent.shards import Shards
from muster.launcher.agent.spares import Spares
from muster.launcher.agent.standby import Standby
from muster.launcher.agent.supervised import Supervised
from muster.launcher.agent.tier import Door, HostTier
from muster.protocol import blocks
from muster.protocol.agent_link import Post, in_memory, read_file
from muster.protocol.agents import (
    AGENT,
    ANOTHER_IS_IN_CHARGE,
    CONTROLLER,
    AgentReport,
    Assignment,
    End,
    Ended,
    Keep,
    Mail,
    Orders,
    Output,
    Port,
    Posts,
    Process,
    Renew,
    Start,
    ToAgent,
)
from muster.protocol.wire import Listener
from muster.system.network import hold_port
from muster.system.paths import write_private
from muster.system.processes import installed_version, name_this_process
from muster.version import __version__

_BATCH_BYTES = 256 << 10
_GATHER_S = 0.02  # after a little output, so that a chatty process does not cost a report for each line
_OWNERLESS_S = 1.0  # of silence once the owner is gone; a Ray worker may go while its controller lives
_BORROW_S = 0.2
_END_S = 35  # a process that holds much GPU memory takes a while to go


class Agent:
    def __init__(self, orders: Orders, watchdog: socket.socket, held: store.Store, log: int) -> None:
        name_this_process("muster-agent")
        self._orders, self._watchdog, self._log = orders, watchdog, log
        os.set_blocking(log, False)
        self._listener: Listener[ToAgent | Post] = Listener(Path(orders.socket), ToAgent | Post, keys=orders.keys)
        self._processes = {name: Supervised(kept) for (kind, name), kept in held.items() if kind == "process"}
        self._shards, self._spares = Shards(watchdog, held, orders.keys.public), Spares(watchdog)
        self._gpus = GpuWatch()
        self._tier = HostTier(watchdog, held, orders.keys.public)
        self._ports: dict[str, socket.socket | str] = {}
        self._lenders: dict[str, Lender] = {}
        for (kind, key), kept in held.items():
            if kind == "port":
                self._open(key, socket.socket(fileno=kept[0]))
        self._controller: bytes | None = None
        self._term = read_file(stored[0], int) if (stored := held.get(("term", ""))) else 0
        self._silence_s, self._installed = 0.0, installed_version()
        self._assigned: Collection[str] = ()
        self._batch = self._received = 0
        self._sent: list[Output] = []  # the latest batch
        self._unheard: list[Output] = []  # the same, if the controller that it went to is gone without an answer
        self._output_at = self._report_at = 0.0
        self._standby = Standby(time.monotonic(), first=orders.first and not self._processes, jitter_s=random.random())
        self._kept = b""  # the record that a controller elsewhere last sent
        self._latest = read_file(last[0], bytes) if (last := held.get(("record", ""))) else b""  # of any controller
        self._end: tuple[bytes | None, End] | None = None  # with who asked

    def run(self) -> None:
        """Returns when the deployment has ended on this node."""
        ticked_at, tick_s = time.monotonic(), self._orders.tick_s
        while self._end is None:
            self._wait(min(ticked_at + tick_s, self._report_at) - time.monotonic())
            self._receive()
            for giver in self._givers:
                giver.answer()
            if any([process.listen() for process in self._processes.values()]):  # noqa: C419
                self._report_at = 0
                self._stand_by()
            if (now := time.monotonic()) >= ticked_at + tick_s:
                self._tick(min(now - ticked_at, 2 * tick_s))  # a pause of this process is not held against others
                ticked_at = now
            self._report()
        self._finish(*self._end)

    @property
    def _may_send(self) -> bool:
        return self._controller is not None and self._received == self._batch

    @property
    def _givers(self) -> list[Shards | Lender | Door]:
        return [self._shards, *self._tier.doors, *self._lenders.values()]

    def _wait(self, timeout_s: float) -> None:
        poller, may_send = zmq.Poller(), self._may_send
        if may_send and (gather_s := self._output_at - time.monotonic()) > 0:
            may_send, timeout_s = False, min(timeout_s, gather_s)
        for waiting in (self._listener.socket, *(giver.socket for giver in self._givers)):
            poller.register(waiting, zmq.POLLIN)
        for process in self._processes.values():
            timeout_s = 0 if may_send and process.has_output else timeout_s
            for descriptor in process.watched(may_send=may_send):
                poller.register(descriptor, zmq.POLLIN)
        poller.poll(max(0, round(timeout_s * 1000) + 1))

    def _receive(self) -> None:
        posts = []
        for peer, message in self._listener.receive():
            if isinstance(message, Post):
                if process := self._processes.get(name := peer.decode(errors="replace")):
                    process.heard_at = time.monotonic()
                    posts.append((name, message.payload))
            elif message.term is None or message.term >= self._term:
                self._obey(peer, message)
            elif isinstance(message, Assignment):  # the term tells it that it has been replaced
                self._listener.send(peer, AgentReport(self._term, os.getpid(), time.monotonic(), {}, {}, 0, []))
        if posts and self._controller is not None:
            self._listener.send(self._controller, Posts(posts))

    def _obey(self, peer: bytes, message: ToAgent) -> None:
        match message:
            case Assignment():
                if peer != self._controller:
                    self._unheard = self._unheard or (self._sent if self._received != self._batch else [])
                    self._controller, self._batch, self._report_at = peer, message.received, 0
                if message.term != self._term:
                    self._term = message.term
                    self._pass_on("term", message.term)
                self._received, self._silence_s = message.received, 0.0
                self._standby.hear(time.monotonic())
                self._assign(message)
            case Start() if message.process.name in self._assigned and message.process.name not in self._processes:
                self._start(message.process)
            case Mail():
                self._listener.send(message.process.encode(), msgspec.Raw(message.payload))
            case Keep():
                self._latest = message.record
                self._pass_on("record", message.record)
                if not message.is_on_disk:
                    self._kept = message.record
                    self._keep(message.record)
            case Renew() if self._installed not in (None, __version__):
                store.ask(self._watchdog, store.Request("renew"))
            case End():
                self._end = peer, message

    def _pass_on(self, kind: store.Kind, value: int | bytes) -> None:
        """To the next agent, by way of the watchdog."""
        descriptor = in_memory(msgspec.msgpack.encode(value))
        with contextlib.suppress(OSError):  # the next tick finds that it is gone
            store.ask(self._watchdog, store.Request("keep", kind, "", 1), [descriptor])
        os.close(descriptor)

    def _assign(self, assignment: Assignment) -> None:
        self._assigned = assignment.signals.keys()
        for name in self._processes.keys() - {*assignment.signals, CONTROLLER}:
            self._processes.pop(name).drop(self._watchdog)
        self._keep_shards(assignment.shards)
        for name, number in assignment.signals.items():
            if number and name in self._processes:
                self._processes[name].signal(number)
        for name in assignment.warnings.keys() & self._processes.keys():
            self._processes[name].warn(assignment.warnings[name])
        wanted = {port.key: port for port in assignment.ports}
        for key in self._ports.keys() - {*wanted, AGENT}:
            if lender := self._lenders.pop(key, None):
                lender.socket.close()
            if isinstance(held := self._ports.pop(key), socket.socket):
                store.ask(self._watchdog, store.Request("drop", "port", key))
                held.close()
        for key in wanted.keys() - self._ports.keys():
            self._take(wanted[key])
        for key, port in wanted.items():
            if port.shared_in and key not in self._lenders and isinstance(held := self._ports[key], socket.socket):
                with contextlib.suppress(OSError):
                    self._lenders[key] = Lender(port, held)
        for_peers = self._ports.get(blocks.PORT)
        self._tier.keep(assignment.cache, for_peers if isinstance(for_peers, socket.socket) else None)

    def _keep_shards(self, shards: dict[str, bool]) -> None:
        self._shards.keep_only(shards)
        self._spares.keep_only(shards)
        for each in reversed(self._processes.values()):  # the newest is most like the next
            if shards.get(each.process.shard or ""):
                self._spares.provide(each.process)

    def _take(self, port: Port) -> None:
        try:
            held = borrow_or_bind(port, _BORROW_S) if port.listen else hold_port(port.host)
        except (MusterError, OSError) as error:
            self._ports[port.key] = str(error)
        else:
            store.ask(self._watchdog, store.Request("keep", "port", port.key, 1), [held.fileno()])
            self._open(port.key, held)
        self._report_at = 0

    def _open(self, key: str, held: socket.socket) -> None:
        self._ports[key] = held
        if key == AGENT:
            self._listener.bind(*held.getsockname()[:2])

    def _start(self, process: Process) -> None:
        held = self._ports.get(process.listener or "")
        listener = held.fileno() if isinstance(held, socket.socket) else None
        self._processes[process.name] = self._spares.claim(process) or Supervised.start(
            self._watchdog, process, listener
        )

    def _tick(self, elapsed_s: float) -> None:
        try:
            store.ask(self._watchdog, store.Request("alive"))
        except OSError:  # it was killed, and without it nothing can be started
            self._end = None, End(None)
            return
        self._silence_s, self._installed = self._silence_s + elapsed_s, installed_version()
        self._gpus.tick(elapsed_s, has_gpu_work=any(each.devices for each in self._processes.values()))
        for process in self._processes.values():
            process.follow_progress(self._gpus.are_idle)
        if (owner := self._orders.owner) is None:
            self._stand_by()
            return
        for process in self._processes.values():
            if (lease_s := process.process.lease_s) is not None and self._silence_s > lease_s:
                process.signal(signal.SIGKILL, f"was killed, as its node heard nothing from muster for {lease_s:g} s")
                self._keep_shards({})  # Ray may give their GPUs to others
        if self._silence_s > _OWNERLESS_S and not owner.find():
            self._end = None, End(None)

    def _stand_by(self) -> None:
        if (template := self._orders.controller) is None or self._end is not None:
            return
        own = self._processes.get(CONTROLLER)
        status = own.life.exit.status if own and own.life.exit and own.life.cleared else None
        if status == ANOTHER_IS_IN_CHARGE and self._kept:  # it may have written over that before it knew
            self._keep(self._kept)
            self._kept = b""
        match self._standby.decide(
            time.monotonic(), present=bool(own), status=status, activity=own.activity() if own else None
        ):
            case "end":
                self._end = None, End(None)
            case "kill" if own:
                own.kill_alone()
            case "start":
                for output in own.take_output(_BATCH_BYTES // 8) if own else ():
                    with contextlib.suppress(OSError):
                        os.write(2, output.data)  # for the next one to hear
                if own:
                    self._processes.pop(CONTROLLER).drop(self._watchdog)
                self._standby.lacks_record = not self._restore_record()
                self._start(template)

    def _report(self) -> None:
        now, output = time.monotonic(), []
        if self._may_send and now >= self._output_at:
            was_gone = [process.gone for process in self._processes.values()]
            share = _BATCH_BYTES // max(1, len(self._processes))  # so that one's flood hides nothing of the others
            output, self._unheard = self._unheard, []
            output += [each for process in self._processes.values() for each in process.take_output(share)]
            with contextlib.suppress(BlockingIOError):
                output.append(Output(AGENT, "stdout", os.read(self._log, share)))
            if was_gone != [process.gone for process in self._processes.values()]:
                self._report_at = 0
        if output:
            self._batch, self._sent = time.monotonic_ns(), output
            is_little = sum(len(each.data) for each in output) < _BATCH_BYTES // 64
            self._output_at = now + _GATHER_S if is_little else now
        elif now < self._report_at:
            return
        self._report_at = now + self._orders.tick_s
        if self._controller is not None:
            processes = {
                name: each.report(self._spares.pid(each.process.shard)) for name, each in self._processes.items()
            }
            ports = {key: held if isinstance(held, str) else held.getsockname()[1] for key, held in self._ports.items()}
            report = AgentReport(
                self._term,
                os.getpid(),
                now,
                processes,
                ports,
                self._batch,
                output,
                installed=self._installed,
                watch=self._gpus.seen,
            )
            self._listener.send(self._controller, report)

    def _keep(self, record: bytes) -> bool:
        """False if the disk is full, which must not end the deployment."""
        if self._orders.record is not None:
            path = Path(self._orders.record)
            try:
                if record:
                    write_private(path, record)
                else:
                    path.unlink()
            except OSError as error:
                return error.errno not in (errno.ENOSPC, errno.EDQUOT)
        return True

    def _restore_record(self) -> bool:
        """One that was lost just before its controller. False if the disk is full."""
        if self._latest and self._orders.record is not None:
            path = Path(self._orders.record)
            if not (path.is_file() and path.stat().st_size):
                return self._keep(self._latest)
        return True

    def _finish(self, asker: bytes | None, end: End) -> None:
        """A front is given a moment to end its streams with an error."""
        with contextlib.suppress(OSError):
            self._keep_shards({})
            self._tier.keep(None, None)
        for name, process in self._processes.items():
            if name == CONTROLLER:
                process.kill_alone()
            else:
                process.signal(signal.SIGINT if process.process.listener else signal.SIGKILL)
        deadline = time.monotonic() + _END_S
        while time.monotonic() < deadline and not all(process.life.cleared for process in self._processes.values()):
            time.sleep(0.01)
            for process in self._processes.values():
                process.listen()
            with contextlib.suppress(OSError):
                store.ask(self._watchdog, store.Request("alive"))
        if end.record is not None:
            self._keep(end.record)
        if asker is not None:
            self._listener.send(asker, Ended())
        self._listener.close()
        zmq.Context.instance().term()  # which sends that
