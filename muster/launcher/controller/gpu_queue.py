"""A deployment's place among those that share a cluster: it tells them its share, and waits for its turn."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

from muster.cluster.placement import Busy, GpuKey, Placement, gpu_keys
from muster.configs.wording import counted, listed, quoted
from muster.errors import ClusterError
from muster.launcher.controller.hosting import Hosting
from muster.launcher.controller.recorder import Recorder
from muster.launcher.controller.sharing import WANT_S, Standing, Tenant, is_preemptible, offers_of
from muster.launcher.controller.state import State
from muster.launcher.controller.work import Work
from muster.launcher.registry.journal import Journal
from muster.protocol.shares import Offer, Share, Want
from muster.protocol.spec import Spec
from muster.system.clock import Clock

_LOOK_S, _FOLLOW_S, _QUOTAS_S = 0.5, 1, 5
_ANSWER_S = 60
_RETRY_S = 5  # with no change in the records or in Ray's counts, memory may still have been freed
_NOTICE_S = 30  # for a holder to see that it must leave, and for its processes to go
_RELEASE_S = 10  # for Ray to offer a GPU that nobody holds any more


class Hopeless(ClusterError):
    """Not even --queue waits for this."""


class GpuQueue:
    def __init__(
        self,
        state: State,
        spec: Callable[[], Spec],
        recorder: Recorder,
        hosting: Hosting,
        work: Work,
        clock: Clock,
        journal: Journal,
        wake: Callable[[], None],
    ) -> None:
        self._state, self._spec, self._recorder, self._hosting = state, spec, recorder, hosting
        self._work, self._clock, self._journal, self._wake = work, clock, journal, wake
        self._want: Want | None = None
        self._takes_until = 0.0
        self._silent: list[Tenant] = []  # they did not give up what was taken
        self._described: object = None
        self._told = ""
        self.takers: dict[GpuKey, str] = {}  # the GPUs that it must give up, each with who takes it

    @property
    def is_waiting(self) -> bool:
        return self._want is not None

    def taker(self, placement: Placement) -> str | None:
        """Who takes some of its GPUs."""
        if not self.takers or not is_preemptible(self._spec()):
            return None
        return next((self.takers[gpu] for gpu in sorted(gpu_keys(placement.plan.ranks)) if gpu in self.takers), None)

    def describe(self, in_use: Sequence[Placement]) -> None:
        """Puts its share into its record."""
        if self._recorder.cluster is None:
            return
        spec, replicas = self._spec(), self._state.replicas
        is_offered = self._state.has_served and is_preemptible(spec)
        leaving = [each.leaving_since for each in replicas] if is_offered else None
        if (about := (in_use, leaving, self._want, spec.wanted.settings)) == self._described:
            return
        self._described, held = about, gpu_keys(place for each in in_use for place in each.plan.ranks)
        offers = offers_of(spec, replicas) if is_offered else ()
        share = self._share(tuple(sorted(held)), offers) if held or self._want else None
        if share != self._recorder.record.share:
            self._recorder.update(share=share)

    def leave(self) -> None:
        """For when it lacks no GPUs."""
        self._want = None

    async def follow(self) -> None:
        """While the records cannot be read, it gives nothing up. Each look also renews its copy of the quotas."""
        looked_at = self._clock.monotonic()
        while True:
            await asyncio.sleep(_FOLLOW_S)
            takers, share = {}, self._recorder.record.share
            with contextlib.suppress(ClusterError):
                if share is not None and share.offers:
                    takers = (await self.look()).takers
                elif self._clock.monotonic() > looked_at + _QUOTAS_S:
                    looked_at = self._clock.monotonic()
                    await self._quotas()
            if takers != self.takers:
                self.takers = takers
                self._wake()

    async def look(self, *, needs_gpus: bool = True) -> Standing:
        if not needs_gpus:
            return Standing(self._own(), [], {}, {}, self._clock.time())
        try:
            async with asyncio.timeout(_ANSWER_S):
                others = await self._work.call(cluster.running) if (cluster := self._recorder.cluster) else []
                quotas, free = await self._quotas(), await self._work.call(self._hosting.free_gpus)
        except TimeoutError:
            raise ClusterError(f"Ray has not answered for {_ANSWER_S} s") from None
        own = self._own()
        tenants = [Tenant(each.name, each.started, each.share, each.version) for each in others if each.share]
        return Standing(own, [each for each in tenants if each.name != own.name], free, quotas, self._clock.time())

    async def confirm(self, standing: Standing, in_use: Sequence[Placement], gpus: int) -> bool:
        """Whether it may hold that many in all. It has just reserved the last of `in_use`.

        Each writes before it reads. So of two that pass a quota together, at least one sees the other.
        """
        self._want, self._told = None, ""
        if not self._state.has_served:
            self._state.waits_for = None
        self.describe(in_use)
        if standing.quota is None:
            return True
        await self._recorder.publish()
        allowance = (await self.look()).allowance
        return allowance is None or gpus <= allowance

    async def wait(self, standing: Standing, lack: Busy | None, kept: int, began: float, timeout_s: float) -> None:
        """Until a search is worth repeating. Raises ClusterError if its time is over.

        `lack` is None if another has the first try. `kept` counts the GPUs that it holds beside those that it seeks.
        With no time at all, it takes nothing from others, and no place in the queue.
        """
        settings = self._spec().wanted.settings.cluster
        is_late = self._clock.monotonic() > began + timeout_s
        over_quota = lack and quota_error(standing, kept, lack.needed)
        reason = str(over_quota or lack or f"{standing.first or 'another deployment'} is before it in the queue")
        if not timeout_s or isinstance(over_quota, Hopeless):
            raise Hopeless(reason)
        takes = await self._takes(standing, lack, kept, is_late)
        self._want = Want(
            at=self._clock.time(),
            free=dict(standing.free) if lack else {},
            quota_left=standing.quota_left(standing.own.share.team),
            takes=tuple(sorted(takes)),
            gpus=lack.needed if lack and takes else 0,
        )
        self._wake()
        if holders := [each.name for each in standing.holders(takes)]:
            reason = f"taking them from {listed(holders)}"
        elif not takes and over_quota and not settings.queue:
            raise ClusterError(f"{reason}. With --queue it would wait")
        elif not takes and is_late and (lack or self._clock.monotonic() > began + timeout_s + WANT_S):
            limit = f"the GPUs were not granted within {timeout_s:g} s (--cluster-timeout): "
            raise ClusterError(f"{limit}{reason}" if timeout_s == settings.cluster_timeout else reason)
        if holders or not takes:  # or else they have left, and Ray is about to offer the GPUs
            self.tell(reason, is_taking=bool(holders))
        until = self._clock.monotonic() + _RETRY_S
        if not is_late:
            until = min(until, began + timeout_s)
        while True:
            await asyncio.sleep(_LOOK_S)
            if self._clock.monotonic() > until or (await self.look()).outlook != standing.outlook:
                return

    def tell(self, reason: str, *, is_taking: bool = False) -> None:
        if not self._state.has_served and self._spec().wanted.settings.cluster.queue:
            self._state.waits_for = f"GPUs: {reason}".partition("\n")[0]
        if reason != self._told and (is_taking or not self._state.has_served):
            self._told = reason
            self._journal.note(f"Waiting for GPUs: {reason}", "warning")

    async def _quotas(self) -> dict[str, int]:
        if (cluster := self._recorder.cluster) is None:
            return {}
        self._state.quotas = await self._work.call(cluster.quotas, self._state.quotas)
        return {team: each.gpus for team, each in self._state.quotas.items() if each.gpus is not None}

    async def _takes(self, standing: Standing, lack: Busy | None, kept: int, is_late: bool) -> frozenset[GpuKey]:
        """It stands by its choice while the holders leave, or it would take from others as well."""
        now, takes = self._clock.monotonic(), frozenset(self._want.takes if self._want else ())
        if takes and not standing.holders(takes):
            self._takes_until = min(self._takes_until, now + _RELEASE_S)
        if takes and standing.may_take(takes) and now < self._takes_until:
            return takes
        if takes and now >= self._takes_until:
            self._silent = [*self._silent, *standing.holders(takes)][-len(standing.others) :]
        if lack is None or is_late or not standing.offers:
            return frozenset()
        takes = await self._work.call(standing.choose, lack, kept, self._silent)
        self._takes_until = now + _NOTICE_S + max((each.share.leave_s for each in standing.holders(takes)), default=0)
        return takes

    def _own(self) -> Tenant:
        record = self._recorder.record
        return Tenant(record.name, record.started, record.share or self._share())

    def _share(self, held: tuple[GpuKey, ...] = (), offers: tuple[Offer, ...] = ()) -> Share:
        settings = self._spec().wanted.settings
        return Share(
            team=settings.cluster.team or self._recorder.record.owner,
            priority=settings.cluster.job_priority,
            held=held,
            offers=offers,
            leave_s=2 * settings.health.drain_timeout,  # a program has that long to save, and as long again to end
            want=self._want,
        )


def quota_error(standing: Standing, kept: int, needed: int) -> ClusterError | None:
    if standing.quota is None or standing.allowance is None or kept + needed <= standing.allowance:
        return None
    used = standing.quota - standing.allowance + kept
    quota = f"the quota of team {quoted(standing.own.share.team)} is {counted(standing.quota, 'GPU')}"
    already = f", of which it has {used} already" if used else ""
    kind = Hopeless if needed > standing.quota else ClusterError
    return kind(f"{quota}{already}, and this needs {needed}")
