"""Starting the detached deployments again that were wanted when this machine went down."""

import os
import re
import socket
import time
from collections.abc import Collection, Mapping

from muster.configs.options import with_values
from muster.configs.settings import Settings
from muster.configs.wording import did_you_mean, quoted
from muster.errors import ClusterError, ConfigError, DeploymentError
from muster.launcher.agent.lending import borrow_or_bind
from muster.launcher.api import changes
from muster.launcher.controller.detached import detach
from muster.launcher.controller.fronts import HTTP_PORT
from muster.launcher.controller.launch import Listen
from muster.launcher.controller.restoring import relaunch
from muster.launcher.controller.state import state_of
from muster.launcher.registry.client import Client, controller_answers
from muster.launcher.registry.local import LocalRegistry
from muster.protocol.agents import Port
from muster.protocol.migrations import spec_of
from muster.protocol.records import Record, entries, is_wanted
from muster.protocol.status import Status
from muster.system.keys import API_KEY_VARIABLE, is_same_key

_LEND_S = 30
_AGAIN_S = 1


class NotDown(DeploymentError):
    """The cluster knows better than this machine's record."""


def left_down(names: Collection[str] = ()) -> list[Record]:
    """Without names, those whose controller was on this machine: another's copy may lack the last second's edits."""
    known = {entry.record.name: entry for entry in entries(LocalRegistry())}
    for name in names:
        if name not in known:
            raise ConfigError(f"this machine has no record of {quoted(name)}{did_you_mean(name, known)}")
        if not is_wanted(known[name].record):
            raise ConfigError(f"{name} is not wanted: it has ended, has never served, or was not detached")
    down = [record for record, running in known.values() if not running and is_wanted(record)]
    return [each for each in down if (each.name in names if names else each.host == socket.gethostname())]


def restore(
    record: Record, address: str | None, settings: Settings | None = None, listen: Listen | None = None
) -> Client:
    """Returns once its first process runs. Raises NotDown. Without `settings`, its key is from the environment."""
    stored, state = spec_of(record).wanted.settings, state_of(record)
    forms_cluster, term = stored.cluster.dist_init_addr is not None, state.term
    if settings is None:
        settings = with_values(stored, {"api_key": _key(record, os.environ)})
    if forms_cluster or state.head is None:
        address = stored.cluster.address if forms_cluster else "local"
    else:
        record, term = _take_over(record, address := address or state.head, settings.cluster.cluster_timeout)
    launch = relaunch(record, with_values(settings, {"address": address}), listen or _listen(record), term=term)
    if not forms_cluster and state.head is not None:
        launch.state.head = address
    return detach(launch, forms_cluster=forms_cluster)


def await_restored(client: Client, on_progress: changes.OnProgress) -> Status:
    """Until all its replicas serve, or it knows what it lacks. Each start has a deadline in the controller."""
    patience = changes.Patience(f"{client.record.name} does not come back")
    while True:
        progress = changes.progress(client)
        on_progress(status := progress.status)
        is_starting = any(each.state == "starting" for each in status.replicas) or not all(
            each.pid for each in status.fronts
        )
        lacks = status.state == "pending" or (status.state == "degraded" and not is_starting)
        is_whole = len(status.replicas) >= progress.spec.target.all_replicas and not is_starting
        if progress.stored is not None and (
            lacks or status.state == "sleeping" or (status.state == "serving" and is_whole)
        ):
            return status
        patience.check(progress.unstored)
        time.sleep(changes.POLL_S)


def key_variable(name: str) -> str:
    return f"{API_KEY_VARIABLE}_{re.sub('[^A-Z0-9]', '_', name.upper())}"


def _key(record: Record, environment: Mapping[str, str]) -> str | None:
    """A deployment that had a key never comes back without one, or with another's, unless that is asked for by name."""
    if (own := environment.get(variable := key_variable(record.name))) is not None:
        return own if own.strip() else None
    digest, common = spec_of(record).key_digest or state_of(record).key_digest, environment.get(API_KEY_VARIABLE)
    if digest is None:
        raise ConfigError(f"its record does not say whether it had an API key. Set {variable} to that, or to nothing")
    if digest and not (common and is_same_key(common, digest)):
        raise ConfigError(
            f"it had an API key, which is not stored. Set {API_KEY_VARIABLE} to that, or {variable} to any"
        )
    return common if digest else None


def _take_over(own: Record, head: str, patience_s: float) -> tuple[Record, int]:
    """The newest record, and a term that no other controller has."""
    from muster.launcher.registry.shared import RecordsFromOutside  # imports Ray

    deadline = time.monotonic() + patience_s
    while True:
        try:
            records = RecordsFromOutside(head)
            shared = records.read(own.name)
            break
        except ClusterError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_AGAIN_S)
    if shared is not None and (shared.id != own.id or shared.final is not None):
        if shared.id != own.id and shared.started < own.started:
            shared = None
        else:
            LocalRegistry().bury(shared if shared.id == own.id else own.ended(None))
            raise NotDown("has been stopped since")
    if shared is not None and controller_answers(shared):
        raise NotDown(f"runs on, from {shared.host}")
    ledger = records.ledger(own)
    if (term := ledger.claim_next(own.term)) is None:
        raise NotDown("is being taken over by another node")
    return max(filter(None, [ledger.newest(), own]), key=lambda each: (each.term, each.version)), term


def _listen(record: Record) -> Listen:
    shared_in = record.applied_to if record.as_sibling else None

    def listen(host: str, number: int) -> socket.socket:
        return borrow_or_bind(Port(HTTP_PORT, host, number, listen=True, shared_in=shared_in), _LEND_S)

    return listen
