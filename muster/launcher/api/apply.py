"""Carrying out the steps of `muster apply`. One deployment's failure does not hold the others up."""

import contextlib
import logging
import time
from collections.abc import Collection, Iterator

from muster.errors import DeploymentError, MusterError
from muster.launcher.api import changes
from muster.launcher.api.apply_plan import ApplyPlan, ApplyStep
from muster.launcher.api.changes import POLL_S, OnProgress
from muster.launcher.api.deployment import await_serving
from muster.launcher.api.restore import await_restored, restore
from muster.launcher.controller.detached import detach
from muster.launcher.controller.launch import with_absolute_paths
from muster.launcher.controller.siblings import siblings_of
from muster.launcher.registry.client import Client, NoController
from muster.protocol.records import Registry, entries

log = logging.getLogger(__name__)

_SIBLINGS_S = 30


def carry_out(registry: Registry, plan: ApplyPlan, *, wait: bool, on_progress: OnProgress) -> Iterator[ApplyStep]:
    """Yields each step when it is over, or has begun if that is not waited for. What frees GPUs comes first."""
    steps = plan.steps
    with contextlib.ExitStack() as closers:
        for verb in ("stop", "keep", "change", "restore", "start"):
            group = sorted((step for step in steps if step.verb == verb), key=lambda step: step.growth)
            for step in group:  # stops and starts run side by side
                with _noting(step):
                    if step.launch is not None:
                        step.client = detach(step.launch, forms_cluster=False)
                        closers.callback(step.client.close)
                    elif step.record is not None and (settings := step.settings) is not None:
                        step.client = restore(
                            step.record, settings.cluster.address, with_absolute_paths(settings), plan.listen
                        )
                        closers.callback(step.client.close)
                    elif verb == "stop" and step.client is not None:
                        _ask_to_stop(step.client, wait)
            for step in group:
                with _noting(step):
                    _finish(step, wait, on_progress)
                yield step
    if wait:
        _await_siblings(registry, {step.settings.server.port for step in steps if step.settings})


def _ask_to_stop(client: Client, wait: bool) -> None:
    try:
        client.ask_to_stop()
    except NoController:
        if not wait:  # `stop` has a way to do without it
            raise


def _finish(step: ApplyStep, wait: bool, on_progress: OnProgress) -> None:
    if (client := step.client) is None or step.error is not None:
        return
    if step.verb == "restore":
        await_restored(client, on_progress)
    if step.verb in ("keep", "change", "restore") and step.settings is not None:
        # Where nothing differs, this awaits a change that is under way, and retries replicas that were given up.
        change = changes.match(client, step.settings)
        if wait:
            changes.follow(client, change, on_progress)
    elif wait and step.verb == "stop":
        client.stop()
    elif wait:
        try:
            if not await_serving(client, on_progress):
                raise DeploymentError("it was stopped before it served")
        except MusterError:
            client.stop(drain=False)
            raise


def _await_siblings(registry: Registry, ports: Collection[int]) -> None:
    """Until any front on these ports knows of every deployment there."""
    deadline = time.monotonic() + _SIBLINGS_S
    while behind := [
        record.name
        for record, running in entries(registry)
        if running
        and record.applied_to == registry.address
        and record.as_sibling
        and record.as_sibling.port in ports
        and not (record.latest and record.latest.state == "pending")
        and not (
            record.as_sibling.serves
            and record.siblings == siblings_of(record, (each for each, runs in entries(registry) if runs))
        )
    ]:
        if time.monotonic() > deadline:
            log.warning("%s may not know of all the other deployments on its port yet", behind[0])
            return
        time.sleep(POLL_S)


@contextlib.contextmanager
def _noting(step: ApplyStep) -> Iterator[None]:
    try:
        yield
    except MusterError as error:
        step.error = error
