"""What `muster apply` would do to each deployment. Finding that out checks everything, and touches nothing."""

import contextlib
import itertools
import socket
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from muster.cluster.access import ClusterAccess
from muster.configs.apply_file import ApplyFile
from muster.configs.settings import Settings
from muster.configs.wording import all_of, listed, quoted
from muster.downloads import check_local_weights
from muster.errors import ConfigError, MusterError
from muster.launcher.agent.lending import borrow_or_bind
from muster.launcher.api import changes
from muster.launcher.api.changes import OnProgress
from muster.launcher.api.deployment import await_serving
from muster.launcher.controller.fronts import HTTP_PORT
from muster.launcher.controller.launch import Launch, with_absolute_paths
from muster.launcher.controller.state import state_of
from muster.launcher.planning import find_source
from muster.launcher.registry.client import Client
from muster.launcher.registry.local import LocalRegistry
from muster.protocol.agents import Port
from muster.protocol.migrations import spec_of
from muster.protocol.records import Record, Registry, Sibling, entries, is_wanted
from muster.protocol.spec import Revision, without_secrets
from muster.protocol.status import RankStatus
from muster.system.network import duplicate
from muster.topology.plan import Plan, RankPlan

_LEND_S = 30  # for one that has just been started to lend its port


@dataclass
class ApplyStep:
    name: str
    verb: Literal["stop", "keep", "change", "start", "restore"]
    details: tuple[str, ...] = ()  # of a change
    settings: Settings | None = None
    client: Client | None = None
    launch: Launch | None = None
    record: Record | None = None  # of one that is to be restored
    gpus: frozenset[tuple[str, int]] | None = frozenset()  # by node and id; None where an autoscaler may add some
    growth: int = 0  # in ranks
    error: MusterError | None = None  # once it has been carried out


class ApplyPlan:
    """Making one raises ConfigError with all that is wrong. Until it is closed, it holds the new deployments' ports."""

    def __init__(
        self, registry: Registry, file: ApplyFile, *, prune: bool, wait: bool, force: bool, on_progress: OnProgress
    ) -> None:
        """With `wait`, a deployment that is still starting is awaited first."""
        self._registry, self._wait, self._on_progress = registry, wait, on_progress
        self._force = force
        self._is_local = isinstance(registry, LocalRegistry)
        self._scope, wanted = registry.address, file.deployments
        self._listeners: dict[int, socket.socket] = {}
        with contextlib.ExitStack() as self._closers:
            self._running = self._find_running()
            unnamed = {
                name: _revision_of(client.record)
                for name, client in self._running.items()
                if name not in wanted and client.record.applied_to == self._scope
            }
            dropped = [name for name, each in unnamed.items() if each.settings.cluster.apply_set == file.apply_set]
            pruned, self.left_alone = (dropped, []) if prune else ([], dropped)
            self.steps = [ApplyStep(name, "stop", client=self._running[name]) for name in pruned]
            for name in pruned:
                self._running[name].check_owner()
            staying = {name: each for name, each in unnamed.items() if name not in pruned}
            problems = list(_clashes(staying | {name: Revision(settings=each) for name, each in wanted.items()}))
            for name, settings in wanted.items():
                try:
                    self.steps.append(self._check(name, settings))
                except MusterError as error:
                    problems.append(str(error) if str(error).startswith(f"{name}: ") else f"{name}: {error}")
            if problems := problems + list(self._shared_gpus() if self._is_local else self._lacking_gpus()):
                raise ConfigError(all_of(problems))
            self._closers = self._closers.pop_all()

    def close(self) -> None:
        self._closers.close()

    def _find_running(self) -> dict[str, Client]:
        """One that has just been started is not yet in a cluster's records."""
        local, found = LocalRegistry(), {}
        for registry in (local, self._registry):
            for entry in entries(registry):
                if entry.running and (registry is self._registry or entry.record.applied_to == self._scope):
                    client = Client(registry, entry, force=self._force)
                    found[entry.record.name] = self._closers.enter_context(contextlib.closing(client))
        return found

    def _check(self, name: str, settings: Settings) -> ApplyStep:
        if (client := self._running.get(name)) is None:
            return self._check_start(name, settings)
        status = client.status()
        is_queued = status.state == "pending" and client.record.detached and not state_of(client.record).has_served
        if (status.state == "starting" or is_queued) and status.kind == "launch":
            as_stored = with_absolute_paths(without_secrets(settings))
            if self._wait and not is_queued:
                await_serving(client, self._on_progress)
            elif client.record.applied_to and _revision_of(client.record).settings == as_stored:
                return ApplyStep(name, "keep")
        if not (details := changes.match(client, settings, dry_run=True).details):
            own = client if client.may_change else None
            return ApplyStep(name, "keep", settings=settings, client=own, gpus=_gpus(client.status().ranks))
        client.check_owner()
        plan = self._plan(settings)
        growth = len(plan.all_ranks) - len(status.ranks) if plan else 0
        return ApplyStep(
            name, "change", details, settings, client, gpus=_gpus(plan.all_ranks) if plan else None, growth=growth
        )

    def _check_start(self, name: str, settings: Settings) -> ApplyStep:
        if (entry := LocalRegistry().find(name)) and entry.running:
            raise ConfigError(f"a deployment of that name runs on this machine, and not {self._registry.where}")
        if entry and is_wanted(entry.record) and entry.record.applied_to == self._scope:
            plan = self._plan(settings)
            return ApplyStep(
                name, "restore", settings=settings, record=entry.record, gpus=_gpus(plan.all_ranks) if plan else None
            )
        launch, server = Launch.of_model(settings, self.listen), settings.server
        self._closers.callback(launch.close)
        if self._is_local and launch.source is not None and not settings.workload.is_relayed:
            check_local_weights(launch.source, settings.model)
        sibling = Sibling(name=name, port=server.port, max_body_bytes=server.max_body_bytes) if server.port else None
        launch.record = replace(launch.record, applied_to=self._scope, as_sibling=sibling)
        plan = self._plan(settings)
        return ApplyStep(name, "start", settings=settings, launch=launch, gpus=_gpus(plan.all_ranks) if plan else None)

    def _plan(self, settings: Settings) -> Plan | None:
        source = find_source(settings)
        return ClusterAccess(settings).plan_when_idle(source.geometry if source else None)

    def listen(self, host: str, number: int) -> socket.socket:
        if not number or number not in self._listeners:
            lenders = [each.record.as_sibling for each in self._running.values()]
            is_coming = any(each and each.port == number and not each.serves for each in lenders)
            patience_s = _LEND_S if is_coming else 0
            port = Port(HTTP_PORT, host, number, listen=True, shared_in=self._scope)
            self._listeners[number] = self._closers.enter_context(borrow_or_bind(port, patience_s))
        return duplicate(self._listeners[number])

    def _shared_gpus(self) -> Iterator[str]:
        """Without a cluster, each has a Ray of its own, and so nothing keeps them apart."""
        for one, other in itertools.combinations(self.steps, 2):
            both = _ids(one) & _ids(other)
            if both and {one.verb, other.verb} != {"keep"}:
                yield (
                    f"{one.name} and {other.name} would both use GPU {min(both)}. Give each its own base-gpu-id, "
                    "or use a Ray cluster with --address"
                )

    def _lacking_gpus(self) -> Iterator[str]:
        """Each fits by itself. Those that scale with their load, or can wait, are left out."""
        from muster.cluster.nodes import Cluster  # imports Ray

        if any(step.gpus is None for step in self.steps) or all(step.verb in ("keep", "stop") for step in self.steps):
            return
        needs = {
            step.name: len(step.gpus)
            for step in self.steps
            if step.gpus and step.settings and step.settings.scaling.max_replicas is None
            if not (step.settings.cluster.queue or step.settings.cluster.preemptible)
        }
        if sum(needs.values()) > (total := sum(member.gpus for member in Cluster(None).members())):
            each = listed([f"{name} {count}" for name, count in needs.items()], 16)
            yield f"together they need {sum(needs.values())} GPUs ({each}), but the cluster has {total}"


def _clashes(deployments: Mapping[str, Revision]) -> Iterator[str]:
    for one, other in itertools.combinations(deployments, 2):
        its, theirs = deployments[one].settings, deployments[other].settings
        if (port := its.server.port) and port == theirs.server.port:
            share = f"{one} and {other} share port {port}"
            names = deployments[one].own_names, deployments[other].own_names
            if its.server.host != theirs.server.host:
                yield f"{share}, so they need one host, not {quoted(its.server.host)} and {quoted(theirs.server.host)}"
            if its.server.ssl_certfile != theirs.server.ssl_certfile:
                yield f"{share}, so they need one ssl-certfile"
            if not all(names):
                yield f"{share}, so {other if names[0] else one} needs a served-model-name"
            if both := [name for name in names[0] if name in names[1]]:
                yield f"{share}, and both serve {quoted(both[0])}; give each its own served-model-name"


def _revision_of(record: Record) -> Revision:
    """Of a detached deployment."""
    return spec_of(record).wanted


def _gpus(ranks: Iterable[RankPlan | RankStatus]) -> frozenset[tuple[str, int]]:
    return frozenset((rank.node, rank.gpu_id) for rank in ranks if rank.gpu_id is not None)


def _ids(step: ApplyStep) -> set[int]:
    return {gpu_id for _, gpu_id in step.gpus or ()}
