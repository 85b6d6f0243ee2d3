"""What is known of one start of one rank."""

from collections.abc import Callable
from typing import Any

import msgspec

from muster.configs.health import HealthSettings
from muster.launcher.workloads.base import Member, fault_at, rank_status
from muster.launcher.workloads.output import LastLines
from muster.protocol.directives import DirectiveAck
from muster.protocol.heartbeat import Failure, Heartbeat
from muster.protocol.requests import Ready
from muster.protocol.status import Fault, FaultKind, RankState, RankStatus
from muster.protocol.vitals import Vitals
from muster.system.clock import Clock
from muster.topology.plan import RankPlan

_SLOW_STEP_S = 30
_NO_VITALS, _NO_ACK = Vitals(), DirectiveAck()


class RankWatch:
    def __init__(
        self,
        member: Member,
        place: Callable[[], RankPlan],
        health: HealthSettings,
        mask: Callable[[str], str],
        clock: Clock,
    ) -> None:
        self.member, self._place, self._health, self._mask = member, place, health, mask
        self.beat: Heartbeat | None = None
        self.serves = False
        self.verdict: RankState | None = None  # overrides what it says of itself
        self._clock = clock
        self.heard_at = self.progressed_at = clock.monotonic()
        self.failed_at: float | None = None
        self.output = LastLines()
        self.stack: str | None = None  # of its compute thread, when that last stood still
        self.slowdown: float | None = None  # as in `RankStatus`
        self.straggles = False
        self._first_ecc_errors: int | None = None

    @property
    def place(self) -> RankPlan:
        return self._place()

    @property
    def vitals(self) -> Vitals:
        return self.beat.vitals if self.beat else _NO_VITALS

    @property
    def ready(self) -> Ready | None:
        return self.beat.ready if self.beat else None

    @property
    def failure(self) -> Failure | None:
        return self.beat.failure if self.beat else None

    @property
    def acked(self) -> DirectiveAck:
        return self.beat.acked if self.beat else _NO_ACK

    @property
    def step_age_s(self) -> float | None:
        """As of its last heartbeat."""
        return self.beat.step_age_s if self.beat else None

    @property
    def ecc_errors(self) -> int:
        gpu = self.beat.reading.gpu if self.beat else None
        return (gpu.uncorrected_ecc_errors or 0) if gpu else 0

    @property
    def new_ecc_errors(self) -> int:
        """Those that its GPU had before this start are no reason to end it."""
        return max(0, self.ecc_errors - (self._first_ecc_errors or 0))

    def hear(self, beat: Heartbeat, now: float) -> bool:
        """Returns whether the controller should act on it at once."""
        before, self.heard_at = self.beat, now
        if before is None or (beat.vitals.phase, beat.vitals.done) != (before.vitals.phase, before.vitals.done):
            self.progressed_at = now
        self.beat, self.stack, self.serves = beat, beat.stack or self.stack, self.serves or beat.ready is not None
        if self._first_ecc_errors is None and beat.reading.gpu is not None:
            self._first_ecc_errors = self.ecc_errors
        if beat.failure and self.failed_at is None:
            self.failed_at = now
        said = beat.rendezvous, beat.ready, beat.acked
        changed = before is None or (before.rendezvous, before.ready, before.acked) != said
        return changed or self.failed_at == now or self.new_ecc_errors > 0

    def blame(self, kind: FaultKind, detail: str) -> Fault:
        phase = "serving" if self.serves else self.vitals.phase
        return self.with_evidence(fault_at(self.place, kind, self._mask(detail), self._clock.time(), phase=phase))

    def with_evidence(self, fault: Fault) -> Fault:
        """With its last lines and its stack, as far as they are known by now."""
        lines, dumped = self.output.last_words()
        stack = self.failure.traceback if self.failure else dumped or (self.stack if fault.kind == "stuck" else None)
        return msgspec.structs.replace(fault, log=tuple(map(self._mask, lines)), stack=stack and self._mask(stack))

    def state(self) -> RankState:
        if self.verdict:
            return self.verdict
        if self.serves and not self.member.current:  # its node's agent is silent, so nothing is known
            return "unreachable"
        if not self.serves or self.vitals.phase in ("loading", "sleeping"):
            return self.vitals.phase
        long_step = (self.step_age_s or 0) > min(_SLOW_STEP_S, self._health.step_timeout / 2)
        is_silent = self.member.silence_s > self._health.heartbeat_timeout
        return "slow" if long_step or is_silent or self.straggles else "serving"

    def status(self, now: float) -> RankStatus:
        fields: dict[str, Any] = {
            "pid": self.member.pid,
            "spare_pid": (report := self.member.report) and report.spare_pid,
        }
        if beat := self.beat:
            vitals = beat.vitals
            if self.member.exit is None:
                fields |= msgspec.structs.asdict(beat.reading)
            fields |= {
                "pid": beat.pid,
                "version": beat.version,
                "heartbeat_age_s": round(now - self.heard_at, 3),
                "progress": min(1.0, vitals.done / vitals.total)
                if vitals.total and vitals.phase != "serving"
                else None,
                "steps": vitals.steps,
                "graph_steps": vitals.graph_steps,
                "step_s": round(vitals.step_s, 6),
                "slowdown": self.slowdown and round(self.slowdown, 2),
                "step_age_s": beat.step_age_s,
                "collective": vitals.collective,
            }
        if ready := self.ready:
            fields |= {
                "weight_bytes": ready.weight_bytes,
                "kv_bytes": ready.kv_bytes,
                "attention_backend": ready.attention_backend,
                "graph_batch_sizes": ready.graph_batch_sizes,
                "transports": ready.transports,
                "mapped": ready.mapped,
            }
        return rank_status(self.place, self.state(), **fields)
