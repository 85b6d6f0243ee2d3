"""Who gets a shared cluster's GPUs. Nothing is in charge: each controller applies these rules to all the records.

Deployments are in one order, by priority and then by age, and each yields only to those before it. So none waits in a
circle. Views may differ for a moment, which can cost a retry but gives no GPU twice, since Ray grants each once.
"""

import bisect
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from muster.cluster.placement import Busy, GpuKey, gpu_keys
from muster.launcher.controller.phases import ReplicaPhase
from muster.launcher.controller.state import ReplicaState
from muster.protocol.directives import Mode
from muster.protocol.shares import Loss, Offer, Share, Want
from muster.protocol.spec import MAIN, Spec

WANT_S = 60  # after which a want that has not been repeated is void, as its controller may be gone


class Tenant(NamedTuple):
    name: str
    started: float
    share: Share
    version: int = 0  # of its record

    @property
    def place(self) -> tuple[int, float, str]:
        return -self.share.priority, self.started, self.name


@dataclass(frozen=True)
class Standing:
    """The cluster at one moment, as one deployment finds it."""

    own: Tenant
    others: Sequence[Tenant]
    free: Mapping[str, int]  # GPUs, by node
    quotas: Mapping[str, int]  # by team
    now: float

    @cached_property
    def ahead(self) -> list[tuple[Tenant, Want]]:
        """Those that wait before it."""
        wants = ((each, each.share.want) for each in self.others if each.place < self.own.place)
        return [(each, want) for each, want in wants if want is not None and self.now < want.at + WANT_S]

    @cached_property
    def promised(self) -> frozenset[GpuKey]:
        return frozenset(gpu for _, want in self.ahead for gpu in want.takes)

    @cached_property
    def takers(self) -> dict[GpuKey, str]:
        """Those of its offers that it must give up, each with who takes it."""
        offered = _gpus_of(self.own.share.offers)
        higher = [(each, want) for each, want in self.ahead if each.share.priority > self.own.share.priority]
        return {gpu: each.name for each, want in higher for gpu in want.takes if gpu in offered}

    @cached_property
    def first(self) -> str | None:
        """One that is before it, and has yet to try what is free now."""
        for each, want in self.ahead:
            left = self.quota_left(each.share.team)
            has_more_quota = want.quota_left is not None and (left is None or left > want.quota_left)
            has_more_gpus = any(count > want.free.get(node, 0) for node, count in self.free.items())
            if not want.takes and (has_more_quota or has_more_gpus):
                return each.name
        return None

    @cached_property
    def offers(self) -> list[tuple[Tenant, Offer]]:
        """Of lower priorities, with what would be missed least first."""
        lower = (each for each in self.others if each.share.priority < self.own.share.priority)
        found = [(each, offer) for each in lower for offer in each.share.offers]
        return sorted(found, key=lambda pair: (pair[1].loss, pair[0].share.priority, -pair[0].started))

    @property
    def quota(self) -> int | None:
        return self.quotas.get(self.own.share.team or "")

    @property
    def allowance(self) -> int | None:
        """How many GPUs it may hold in all."""
        if self.quota is None:
            return None
        team = self.own.share.team
        held = sum(len(each.share.held) for each in self.others if each.share.team == team)
        return self.quota - held - sum(want.gpus for each, want in self.ahead if each.share.team == team)

    @property
    def outlook(self) -> object:
        """A search that has failed is worth repeating once this differs."""
        offers = [offer for _, offer in self.offers]
        return self.free, self.allowance, self.quota_left(self.own.share.team), self.promised, self.first, offers

    def quota_left(self, team: str | None) -> int | None:
        if (quota := self.quotas.get(team or "")) is None:
            return None
        return quota - sum(len(each.share.held) for each in (self.own, *self.others) if each.share.team == team)

    def holders(self, gpus: Collection[GpuKey]) -> list[Tenant]:
        return [each for each in self.others if any(gpu in gpus for gpu in each.share.held)]

    def may_take(self, gpus: frozenset[GpuKey]) -> bool:
        """Whether each is free or offered, and promised to no other."""
        kept = self._held_by_others - _gpus_of(offer for _, offer in self.offers)
        return gpus.isdisjoint(kept) and gpus.isdisjoint(self.promised)

    def choose(self, lack: Busy, kept: int, without: Collection[Tenant] = ()) -> frozenset[GpuKey]:
        """The GPUs to take so that the search succeeds, at the least loss to others. Empty if there are none.

        `kept` counts those that it holds beside them. It plans many times, and so may take long.
        """
        team, allowance = self.own.share.team, self.allowance
        silent = {(each.name, each.version) for each in without}
        offers = [(each, offer) for each, offer in self.offers if (each.name, each.version) not in silent]

        def takes(chosen: Sequence[tuple[Tenant, Offer]]) -> frozenset[GpuKey]:
            planned = lack.fit(_gpus_of(offer for _, offer in chosen), self._held_by_others)
            if allowance is None or not planned or kept + lack.needed <= allowance:
                return planned
            freed = _gpus_of(offer for each, offer in chosen if each.share.team == team)  # which makes room under it
            return planned | freed if kept + lack.needed <= allowance + len(freed) else frozenset()

        if not offers or not takes(offers) or takes([]):
            return frozenset()
        enough = bisect.bisect_left(range(len(offers)), True, key=lambda count: bool(takes(offers[:count])))
        used = takes(offers[:enough])
        chosen = [pair for pair in offers[:enough] if not used.isdisjoint(pair[1].gpus)]
        for pair in chosen[::-1]:
            if takes(fewer := [each for each in chosen if each is not pair]):
                chosen = fewer
        return takes(chosen)

    @cached_property
    def _held_by_others(self) -> frozenset[GpuKey]:
        return frozenset(gpu for each in self.others for gpu in each.share.held)


def is_preemptible(spec: Spec) -> bool:
    """Not while it could not start again as it is: asleep, or with a trainer's weights."""
    is_at_rest = spec.mode == Mode() and spec.maintenance is None
    return (
        spec.wanted.settings.cluster.preemptible and is_at_rest and not spec.weights_of(spec.wanted).is_only_in_memory
    )


def offers_of(spec: Spec, replicas: Sequence[ReplicaState]) -> tuple[Offer, ...]:
    """The main pool's last replicas are spare, as are a gang's last ranks and all prefill replicas."""
    offers = []
    for role, pool in spec.target.pools.items():
        own = [each for each in replicas if each.pool == role and each.phase is not ReplicaPhase.GIVEN_UP]
        offers += [Offer(_sorted(each), Loss.NONE) for each in own if each.leaving_since is not None]
        staying = [each for each in own if each.leaving_since is None]
        if pool.kind == "replicated":
            fewest = max(1, spec.wanted.settings.scaling.min_replicas or 0) if role == MAIN else 0
            offers += [Offer(_sorted(each), Loss.VITAL) for each in staying[:fewest]]
            offers += [Offer(_sorted(each), Loss.SPARE) for each in staying[fewest:][::-1]]
            continue
        for plan in (each.placement.plan for each in staying):
            fewest = pool.min_dp or plan.dp
            parts = [gpu_keys(plan.ranks[rank] for rank in plan.mesh.replica(index)) for index in range(plan.dp)]
            vital = set().union(*parts[:fewest])
            offers.append(Offer(tuple(sorted(vital)), Loss.VITAL))
            offers += [Offer(tuple(sorted(part - vital)), Loss.SPARE) for part in parts[fewest:][::-1]]
    return tuple(offer for offer in offers if offer.gpus)


def _sorted(replica: ReplicaState) -> tuple[GpuKey, ...]:
    return tuple(sorted(gpu_keys(replica.placement.plan.ranks)))


def _gpus_of(offers: Iterable[Offer]) -> frozenset[GpuKey]:
    return frozenset(gpu for offer in offers for gpu in offer.gpus)
