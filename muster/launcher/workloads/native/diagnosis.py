"""Telling which rank of a replica failed first, and how.

Ranks that share collectives fail together: one dies, and the others hang or raise. So evidence is weighed in order. A
process that is gone or stopped outranks an exception of a rank's own, which outranks one raised inside a collective.
"""

from collections.abc import Sequence

from muster.configs.health import HealthSettings
from muster.configs.wording import counted, listed
from muster.launcher.workloads.base import ending
from muster.launcher.workloads.native.watch import RankWatch
from muster.protocol.directives import Directive
from muster.protocol.heartbeat import beat_interval_s
from muster.protocol.status import Fault
from muster.system.nccl import FIRST_ALL_REDUCE, NVLS_ADVICE

_IDLE_S_TO_FROZEN = 1.0
_CONNECT_S = 20


class Diagnosis:
    """Of one start of one replica. It reads what ranks and agents have said, and asks nothing."""

    def __init__(self, ranks: Sequence[RankWatch], health: HealthSettings, now: float) -> None:
        self._ranks, self._health = ranks, health
        self._idle_since: dict[RankWatch, float] = {}
        self._beat_s = beat_interval_s(health)
        self._lead_steps, self._lead_sound_at = 0, now
        self._obeyed_at = now  # when all last had
        self._blind_at = now  # when an agent was last silent, so that nothing was known of its ranks

    def fault(self, now: float, directive: Directive, *, has_requests: bool) -> Fault | None:
        if fault := self._plain_fault():
            return fault
        if not all(rank.member.current for rank in self._ranks):
            self._lead_sound_at = self._blind_at = now
            return None
        victim = self._victim()
        goal = directive.goal
        late = [rank for rank in self._ranks if rank.ready and rank.acked.held != goal]
        has_requests &= not (late or directive.is_prepare or directive.mode.is_asleep)  # or else they are held back
        stuck = self._stuck_in_step() or self._stuck_between_steps(now, has_requests) or self._stuck_in_start(now)
        stuck = stuck or self._stuck_in_directive(now, late)
        # A deadline shorter than --heartbeat-timeout must not make a frozen rank pass for a stuck one.
        hurried = stuck is not None or any(rank.failure for rank in self._ranks)
        return self._frozen(now, 2 * self._beat_s if hurried else self._health.heartbeat_timeout) or victim or stuck

    def _plain_fault(self) -> Fault | None:
        for rank in self._ranks:
            if (exit := rank.member.exit) is not None and rank.failure is None:
                return rank.blame("dead", f"its process (pid {rank.member.pid}) {ending(exit)}")
        for rank in self._ranks:
            if rank.failure and rank.vitals.collective is None:
                return rank.blame("crashed", rank.failure.summary)
            if rank.new_ecc_errors:
                return rank.blame("crashed", f"its GPU reports {counted(rank.ecc_errors, 'uncorrectable ECC error')}")
        return next((rank.blame("unreachable", rank.member.lost) for rank in self._ranks if rank.member.lost), None)

    def _victim(self) -> Fault | None:
        """An error inside a collective counts once every peer has been heard since, and so does not explain it."""
        failed = [(rank.failed_at, rank) for rank in self._ranks if rank.failed_at is not None]
        if not failed:
            return None
        since, victim = min(failed, key=lambda pair: pair[0])
        mute_s = 2 * self._health.heartbeat_timeout
        if not all(rank.failure or rank.heard_at > since or rank.member.silence_s > mute_s for rank in self._ranks):
            return None
        assert victim.failure is not None
        return victim.blame("crashed", f"{victim.failure.summary} (in {victim.vitals.collective})")

    def _frozen(self, now: float, silence_s: float) -> Fault | None:
        activity = {rank: rank.member.report.activity for rank in self._silent_for(silence_s) if rank.member.report}
        self._idle_since = {rank: self._idle_since.get(rank, now) for rank in activity if activity[rank] == "idle"}
        for rank, doing in activity.items():
            silence = f"no heartbeat for {rank.member.silence_s:.1f} s"
            if doing == "stopped":
                return rank.blame("frozen", f"{silence}, and its process is stopped")
            # One that holds the interpreter lock, as in a long compile, is silent but busy. Deadlines judge that.
            if rank.serves and now - self._idle_since.get(rank, now) >= _IDLE_S_TO_FROZEN:
                return rank.blame("frozen", f"{silence}, and its process does nothing")
        return None

    def _silent_for(self, seconds: float) -> list[RankWatch]:
        return [rank for rank in self._ranks if rank.member.silence_s > seconds]

    def _stuck_in_step(self) -> Fault | None:
        limit_s = self._health.step_timeout
        if not all(rank.serves for rank in self._ranks):
            return None
        if mute := self._silent_for(max(limit_s, 2 * self._health.heartbeat_timeout)):
            return mute[0].blame("stuck", f"busy without a heartbeat for over {limit_s:g} s (--step-timeout)")
        if not any((rank.step_age_s or 0) > limit_s for rank in self._ranks):
            return None
        held_up = [rank for rank in self._ranks if (rank.step_age_s or 0) > limit_s / 2]
        detail = f"one step has taken over {limit_s:g} s (--step-timeout)"
        if mute := self._silent_for(max(limit_s / 2, 2 * self._beat_s)):  # what it last said of itself is out of date
            return mute[0].blame("stuck", f"{detail}, and it is busy without a heartbeat")
        if computing := [rank for rank in held_up if rank.vitals.collective is None]:
            return min(computing, key=lambda rank: rank.vitals.steps).blame("stuck", detail)
        # All that are in the step wait for a peer. The one furthest behind, or not in the step at all, is that peer.
        last = min(self._ranks, key=lambda rank: (rank.vitals.steps, rank in held_up))
        collectives = {rank.vitals.collective for rank in self._ranks}
        if len(collectives) == 1:
            return last.blame("stuck", f"{detail}, and every rank waits in {last.vitals.collective}")
        where = f"it waits in {last.vitals.collective}" if last in held_up else "it has not begun that step"
        return last.blame("stuck", f"{detail}, and {where}")

    def _stuck_between_steps(self, now: float, has_requests: bool) -> Fault | None:
        """A lead that hangs in its scheduler leaves every rank looking idle."""
        lead, limit_s = self._ranks[0], self._health.step_timeout
        in_step = any(rank.step_age_s is not None for rank in self._ranks)
        if not has_requests or in_step or lead.vitals.steps != self._lead_steps:
            self._lead_steps, self._lead_sound_at = lead.vitals.steps, now
        if lead.heard_at - self._lead_sound_at <= limit_s:
            return None
        return lead.blame("stuck", f"it has requests, and has begun no step for over {limit_s:g} s (--step-timeout)")

    def _stuck_in_directive(self, now: float, late: Sequence[RankWatch]) -> Fault | None:
        limit_s = self._health.load_timeout
        if not late:
            self._obeyed_at = now
        elif now - max(self._obeyed_at, self._blind_at, *(rank.progressed_at for rank in self._ranks)) > limit_s:
            doing = "in sleeping, waking or taking new weights"
            return late[0].blame("stuck", f"no progress {doing} for {limit_s:g} s (--load-timeout)")
        return None

    def _stuck_in_start(self, now: float) -> Fault | None:
        limit_s = self._health.load_timeout
        if (last := laggard(self._ranks)) is None:
            return None
        # Any rank's progress counts, since the others may be waiting for it.
        still_s = now - max(self._blind_at, *(rank.progressed_at for rank in self._ranks))
        if still_s > limit_s:
            return last.blame("stuck", f"no progress for {limit_s:g} s (--load-timeout)")
        # NCCL may need over a minute to connect many GPUs.
        connect_s = _CONNECT_S if last.place.gpu_id is None else max(_CONNECT_S, limit_s / 5)
        if still_s > connect_s and all(
            each.vitals.phase == "connecting" and each.vitals.collective for each in self._ranks
        ):
            first = min(self._ranks, key=lambda rank: rank.vitals.done)
            nodes = list(
                dict.fromkeys(each.place.node for each in self._ranks if each.vitals.done == first.vitals.done)
            )
            detail = (
                f"{first.vitals.collective} has not ended in {connect_s:g} s, with ranks waiting on {listed(nodes)}"
            )
            detail += "; `muster check-env --network` narrows it down"
            if first.place.gpu_id is not None and first.vitals.collective == FIRST_ALL_REDUCE:
                detail += f"; {NVLS_ADVICE}"
            return first.blame("stuck", detail)
        return None


def laggard(ranks: Sequence[RankWatch]) -> RankWatch | None:
    """The rank that a start is waiting for: not ready, not itself waiting for a peer, and still for longest."""
    starting = [rank for rank in ranks if not rank.serves]
    return min(starting, key=lambda rank: (rank.vitals.collective is not None, rank.progressed_at), default=None)
