"""One start of a replica of muster's own ranks."""

import functools
import re
import signal

import msgspec

from muster.cluster.environment import visible_devices
from muster.configs.geometry import Geometry
from muster.configs.settings import Settings
from muster.configs.wording import listed
from muster.diagnostics.rdma import socket_fallback
from muster.errors import ConfigError, DeploymentError, MusterError
from muster.launcher.workloads.base import Attempt, Member, Service, Setup, Surroundings, Suspicion, Usage, Verdict
from muster.launcher.workloads.native.comparison import Checksums, Stragglers
from muster.launcher.workloads.native.diagnosis import Diagnosis, laggard
from muster.launcher.workloads.native.watch import RankWatch
from muster.protocol.agents import Output, Process, as_variables
from muster.protocol.heartbeat import Heartbeat, beat_interval_s
from muster.protocol.rank import WorkerSpec
from muster.protocol.status import Fault, RankStatus, Speculation
from muster.protocol.vitals import Answer
from muster.system.printable import printable
from muster.topology.plan import RankPlan

# CUDA's words for what a program cannot cause, unlike an illegal address or a lack of memory.
_HARDWARE_ERROR = re.compile(
    r"uncorrectable|launch timed out|hardware stack|busy or unavailable|CUDA error: unknown error|GPU is lost"
)
_OWN_DOING = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGILL, -signal.SIGFPE}
_decode = msgspec.msgpack.Decoder(Heartbeat).decode


class NativeAttempt(Attempt):
    def __init__(self, setup: Setup, settings: Settings, geometry: Geometry, origin: str) -> None:
        super().__init__(setup)
        self._origin = origin
        self._settings, self._geometry, now = settings, geometry, setup.clock.monotonic()
        self._ranks: dict[Member, RankWatch] = {}
        for index, place in enumerate(setup.places):
            self.members.append(member := Member(f"{setup.name}/{index}", place.node))
            place_now = functools.partial(self._place, index)
            self._ranks[member] = RankWatch(member, place_now, settings.health, setup.journal.mask, setup.clock)
            self._ranks[member].serves = setup.served
        self._all = list(self._ranks.values())
        self._diagnosis = Diagnosis(self._all, settings.health, now)
        self._stragglers, self._checksums = Stragglers(self._all, now), Checksums(self._all)
        self._suspicions: list[Suspicion] = []
        self._wrong: Fault | None = None  # that its results were found to be
        self._culprit = self._all[0]
        self._told_transports = setup.served

    def process(self, member: Member, around: Surroundings) -> Process:
        setup, health = self.setup, self._settings.health
        place, shard = setup.places[index := self.members.index(member)], setup.shards[index]
        site, devices = setup.sites[place.node], visible_devices(setup.plan, place)
        spec = WorkerSpec(
            rank=place.rank,
            attempt=setup.number,
            plan=setup.plan,
            geometry=self._geometry,
            checkpoint=site.checkpoint,
            engine=self._settings.engine,
            health=health,
            host=site.address,
            agent=around.endpoint,
            name=member.name,
            cuda_device=devices.index(place.gpu_device) if place.gpu_device else 0,
            shard=shard,
            weights=self.directive.weights,
            origin=self._origin,
        )
        return Process(
            name=member.name,
            module="muster.workers.process.rank",
            environment=as_variables({"PYTHONUNBUFFERED": "1"} | setup.environment(place, devices)),
            spec=msgspec.msgpack.encode(spec),
            beat_s=beat_interval_s(health),
            lease_s=health.orphan_timeout,
            shard=shard,
        )

    def hear(self, member: Member, payload: bytes, now: float) -> bool:
        news = self._ranks[member].hear(_decode(payload), now)
        if differing := self._checksums.compare(self._ranks[member]):
            peers = (
                "its peers'"
                if len(differing) == 1
                else f"those of {listed([f'rank {each.place.rank}' for each in differing[1:]])}"
            )
            self._distrust(differing, f"its hidden states have come to differ from {peers}")
        if news and not self._told_transports and self.is_up:
            self._told_transports = True
            transports: dict[str, set[str]] = {}
            for rank in self._all:
                transports.setdefault(rank.place.node, set()).update(rank.ready.transports if rank.ready else ())
            own = (each for rank in self._all if rank.ready and not self.setup.number for each in rank.ready.warnings)
            for warning in dict.fromkeys(filter(None, [*own, socket_fallback(transports)])):
                if all(event.message != warning for event in self.setup.journal.events):  # as of another replica
                    self.setup.journal.note(warning, "warning")
        return news

    def mail(self, now: float) -> list[tuple[Member, msgspec.Struct]]:
        lead, *others = self._all
        if lead.beat is None or lead.beat.rendezvous is None:
            return []
        if lead.ready and lead.acked.held != self.directive.goal:
            return [(lead.member, self.directive)]
        return [(rank.member, lead.beat.rendezvous) for rank in others if rank.beat and rank.beat.rendezvous is None]

    def printed(self, member: Member, output: Output) -> None:
        rank = self._ranks[member]
        self.setup.journal.printed(rank.place.rank, rank.output.add(output.data))

    @property
    def is_up(self) -> bool:
        return all(rank.ready for rank in self._all) and self.has_obeyed

    @property
    def has_obeyed(self) -> bool:
        goal = self.directive.goal
        return all(rank.ready and rank.acked.held == goal for rank in self._all)

    @property
    def files(self) -> list[dict[str, str]]:
        return [rank.acked.files for rank in self._all]

    @property
    def checked(self) -> list[dict[str, str]]:
        return [rank.acked.checked for rank in self._all]

    @property
    def refusal(self) -> MusterError | None:
        for rank in self._all:
            if (acked := rank.acked).refusal is not None:
                kind, place = ConfigError if acked.bad_input else DeploymentError, rank.place
                return kind(f"{self.setup.journal.mask(acked.refusal)} (rank {place.rank} on {place.node})")
        if unknown := sorted(set.intersection(*(set(rank.acked.unread) for rank in self._all))):
            return ConfigError(f"the model has no tensor {listed(unknown, 4)}, or it is a scale without its matrix")
        return None

    @property
    def service(self) -> Service | None:
        lead = self._all[0].beat
        if lead is None or lead.rendezvous is None or lead.ready is None:
            return None
        kv_tokens, plan = lead.ready.kv_tokens, self.setup.plan
        return Service(
            lead.rendezvous.inbox, kv_tokens * plan.attn_dp_size, min(kv_tokens, plan.context_length or kv_tokens)
        )

    @property
    def usage(self) -> Usage:
        vitals = self._all[0].vitals
        return Usage(vitals.waiting, vitals.kv_tokens_used, Speculation(vitals.drafted, vitals.accepted))

    @property
    def slowdown(self) -> float:
        return max((round(rank.slowdown or 1, 1) for rank in self._all if rank.straggles), default=1.0)

    @property
    def answer(self) -> Answer | None:
        return self._all[0].vitals.answer

    def doubt(self, detail: str) -> None:
        self._distrust(self._all, detail)

    def fault(self, now: float, *, has_requests: bool) -> Fault | None:
        for rank in self._stragglers.observe(now):
            place, times = rank.place, f"takes {rank.slowdown:.1f} times as long as its peers to compute"
            self.setup.journal.note(f"Rank {place.rank} on {place.node} is slow: it {times}", "warning")
            self._suspicions.append(Suspicion(place, "slow", times))
        fault = self._diagnosis.fault(now, self.directive, has_requests=has_requests) or self._wrong
        return fault and self._judge(fault)

    def take_suspicions(self) -> list[Suspicion]:
        suspicions, self._suspicions = self._suspicions, []
        return suspicions

    def suspects_requests(self, fault: Fault) -> bool:
        """No request can stop a process, cut a link, send a signal or wear out memory."""
        if self._wrong or any(rank.new_ecc_errors or rank.vitals.is_corrupt for rank in self._all):
            return False
        if fault.kind == "dead":
            exit = self._culprit.member.exit
            return bool(
                exit and not exit.trouble and (exit.out_of_memory or exit.status > 0 or exit.status in _OWN_DOING)
            )
        return fault.kind in ("crashed", "stuck")

    def conclude(self, fault: Fault | None) -> Verdict | None:
        for rank in self._all:
            self.setup.journal.printed(rank.place.rank, rank.output.finish())
            rank.verdict = rank.verdict or "stopped"
        if fault is None:
            return None
        fault, culprit = self._reconsider(fault), self._culprit
        fault, failure = culprit.with_evidence(fault), culprit.failure
        error: MusterError = DeploymentError(fault.describe())
        if failure is not None and failure.bad_input:
            summary = self.setup.journal.mask(failure.summary)
            error = ConfigError(printable(f"{summary} (rank {fault.rank} on {fault.node})"))
        evidence = 2 if culprit.ecc_errors else bool(failure and _HARDWARE_ERROR.search(failure.summary))
        if culprit.vitals.is_corrupt:
            evidence = max(evidence, 1)
            self._suspicions.append(Suspicion(culprit.place, "wrong_answer", "held weights that changed in its memory"))
        miscomputed = self._wrong is not None or any(rank.vitals.is_corrupt for rank in self._all)
        return Verdict(fault, error, 0 if fault.kind == "unreachable" else evidence, miscomputed)

    def awaited(self, now: float) -> tuple[RankPlan, str] | None:
        if (last := laggard(self._all)) is None:
            return None
        return last.place, f"{last.state()}, {now - last.progressed_at:.0f} s since its last progress"

    def ranks(self, now: float) -> list[RankStatus]:
        return [rank.status(now) for rank in self._all]

    def _place(self, index: int) -> RankPlan:
        return self.places[index]

    def _distrust(self, ranks: list[RankWatch], detail: str) -> None:
        """The first of the ranks is named."""
        fault = ranks[0].blame("crashed", detail)
        self._suspicions += [
            Suspicion(rank.place, "wrong_answer", "took part in a result that disagrees") for rank in ranks
        ]
        if self._settings.health.wrong_answers == "stop":
            self._wrong = fault
        else:
            self.setup.journal.note(f"Rank {fault.rank} on {fault.node} may compute wrongly: {detail}", "error")

    def _reconsider(self, fault: Fault) -> Fault:
        """Blames a lost node, if the culprit went down in the middle of an exchange with it."""
        lost, culprit = [rank for rank in self._all if rank.member.lost], self._culprit
        if not lost or fault.kind not in ("dead", "crashed") or not (culprit in lost or culprit.vitals.collective):
            return fault
        first = (culprit if culprit in lost else lost[0]).blame("unreachable", "its node is lost")
        return self._judge(msgspec.structs.replace(first, time=fault.time))

    def _judge(self, fault: Fault) -> Fault:
        """Gives each rank its verdict, and the fault its list of those that only waited."""
        self._culprit = next(rank for rank in self._all if rank.place.rank == fault.rank)
        for rank in self._all:
            exit = rank.member.exit
            if rank is self._culprit or (fault.kind == "unreachable" and rank.place.node == fault.node):
                rank.verdict = fault.kind
            elif rank.failure and rank.vitals.collective is None:
                rank.verdict = "crashed"
            else:
                rank.verdict = "waiting" if exit is None or exit.told_to_stop else "dead"
        waiting = tuple(rank.place.rank for rank in self._all if rank.verdict == "waiting")
        return msgspec.structs.replace(fault, waiting_ranks=waiting)
