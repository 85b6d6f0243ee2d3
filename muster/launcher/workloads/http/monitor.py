"""The process that looks at another engine on its node: `python -m muster.launcher.workloads.http.monitor`.

It reports what it sees, and leaves the verdict to the controller.
"""

import contextlib
import http.client
import os
import threading
import time

import msgspec
import psutil

from muster.configs.workload import EngineName
from muster.protocol.agent_link import AgentLink, read_spec
from muster.protocol.requests import Message
from muster.protocol.wire import Endpoint
from muster.system.network import Address
from muster.system.processes import Activity, ActivityMeter, ProcessId, name_this_process

_STARTING_S = 0.1  # between looks at the health route, until it first answers
_MOST_BYTES = 8 << 20
_COUNTERS = (b"vllm:generation_tokens_total", b"vllm:prompt_tokens_total")
_PROBES: dict[str, dict[str, object]] = {
    "completions": {"prompt": "Hi"},
    "chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
}


class MonitorSpec(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    agent: Endpoint
    engine: EngineName
    address: Address | None  # on the node that serves
    health_path: str
    model: str | None
    beat_s: float
    patience_s: float  # for one answer


class Watch(Message, frozen=True):
    pid: int
    probe: int  # a new number asks whether the engine can still generate


class ProbeResult(Message, frozen=True, kw_only=True):
    address: Address | None
    watch: Watch | None = None
    activity: Activity | None = None  # of the engine's processes together: stopped if any is, idle if all are
    activity_s: float = 0.0  # for which that has held
    stopped_pid: int | None = None
    memory_bytes: int = 0
    has_answered: bool = False  # with 200, at its health route
    unwell_s: float = 0.0  # since the first look at that route that has had no 200
    complaint: str | None = None  # the last answer, if that was another
    probed: int = 0  # the last probe that has ended
    proofs: int = 0  # probes that showed it generating


class Monitor:
    def __init__(self, spec: MonitorSpec) -> None:
        self._spec, self._link = spec, AgentLink[Watch](spec.agent, spec.name, Watch)
        self._watch: Watch | None = None
        self._meters: dict[ProcessId, ActivityMeter] = {}
        self._activity: tuple[Activity | None, float] = (None, 0.0)
        self._unwell_since: float | None = None
        self._complaint: str | None = None
        self._has_answered = False
        self._probed = self._proofs = 0
        self._counters: list[bytes] = []

    def run(self) -> None:
        if self._spec.address is not None:
            for task in (self._ask_health, self._probe):
                threading.Thread(target=task, daemon=True).start()
        while True:
            self._link.send(self._look())
            starting = self._spec.address is not None and not self._has_answered
            for watch in self._link.receive(min(self._spec.beat_s, 0.25) if starting else self._spec.beat_s):
                self._watch = watch

    def _look(self) -> ProbeResult:
        has_answered, unwell_since = self._has_answered, self._unwell_since
        doing, memory_bytes = {}, 0
        with contextlib.suppress(psutil.Error):
            tree = [root := psutil.Process(self._watch.pid), *root.children(recursive=True)] if self._watch else []
            for process in tree:
                with contextlib.suppress(psutil.Error):
                    identity = ProcessId.of(process.pid)
                    doing[identity] = self._meters.setdefault(identity, ActivityMeter()).read(identity)
                    memory_bytes += process.memory_info().rss
        self._meters = {identity: self._meters[identity] for identity in doing}
        order: tuple[Activity, ...] = ("stopped", "busy", "idle")
        activity, now = next((each for each in order if each in doing.values()), None), time.monotonic()
        if activity != self._activity[0]:
            self._activity = activity, now
        return ProbeResult(
            address=self._spec.address,
            watch=self._watch,
            activity=activity,
            activity_s=now - self._activity[1],
            stopped_pid=next((identity.pid for identity in doing if doing[identity] == "stopped"), None),
            memory_bytes=memory_bytes,
            has_answered=has_answered,
            unwell_s=0.0 if unwell_since is None else now - unwell_since,
            complaint=self._complaint,
            probed=self._probed,
            proofs=self._proofs,
        )

    def _ask_health(self) -> None:
        while True:
            self._unwell_since = self._unwell_since or time.monotonic()
            try:
                status = self._ask(self._spec.health_path)[0]
                self._complaint = None if status == http.client.OK else f"status {status}"
            except TimeoutError:
                continue
            except (OSError, http.client.HTTPException) as error:
                self._complaint = getattr(error, "strerror", None) or "a broken reply"
            if self._complaint is None:
                self._has_answered, self._unwell_since = True, None
            time.sleep(self._spec.beat_s if self._has_answered else _STARTING_S)

    def _probe(self) -> None:
        while True:
            time.sleep(self._spec.beat_s / 2)
            if (watch := self._watch) is not None and watch.probe != self._probed:
                with contextlib.suppress(OSError, http.client.HTTPException):
                    self._proofs += self._generates()
                self._probed = watch.probe

    def _generates(self) -> bool:
        """A request of our own would wait in a full queue, so the engines' own signs of work come first."""
        if self._spec.engine == "sglang":
            return self._ask("/health_generate")[0] == http.client.OK
        if self._spec.engine == "vllm":
            before = self._counters
            self._counters = [line for line in self._ask("/metrics")[1].splitlines() if line.startswith(_COUNTERS)]
            if self._counters != before:
                return True
        names = [self._spec.model]
        with contextlib.suppress(msgspec.DecodeError, LookupError, TypeError):
            names.append(msgspec.json.decode(self._ask("/v1/models")[1])["data"][0]["id"])
        return any(
            self._ask(f"/v1/{route}", {"model": name or "default", "max_tokens": 1, **body})[0] == http.client.OK
            for name in names
            for route, body in _PROBES.items()
        )

    def _ask(self, path: str, body: object = None) -> tuple[int, bytes]:
        spec, key = self._spec, os.environ.get("VLLM_API_KEY")
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        with contextlib.closing(http.client.HTTPConnection(str(spec.address), timeout=spec.patience_s)) as connection:
            connection.request("POST" if body else "GET", path, msgspec.json.encode(body) if body else None, headers)
            reply = connection.getresponse()
            return reply.status, reply.read(_MOST_BYTES)


def run_monitor(spec: MonitorSpec) -> None:
    name_this_process("muster-monitor")
    Monitor(spec).run()


if __name__ == "__main__":
    run_monitor(read_spec(MonitorSpec))
