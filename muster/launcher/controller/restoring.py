"""Making a launch of the record that a detached deployment has left on this machine, when its processes went down."""

import contextlib
import socket
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from msgspec.structs import replace

from muster.configs.options import with_values
from muster.configs.settings import Settings
from muster.configs.wording import listed
from muster.errors import ConfigError
from muster.launcher.controller.launch import Launch, Listen
from muster.launcher.controller.phases import DeploymentPhase
from muster.launcher.controller.revisions import costing
from muster.launcher.controller.state import HOME, AgentState, State, state_of
from muster.protocol.migrations import spec_of
from muster.protocol.records import Record
from muster.protocol.spec import StoredProgram, without_secrets
from muster.system.keys import key_digest
from muster.version import __version__

_REACH_S = 2
_FORMER_HOME = "the launcher's machine"


def relaunch(record: Record, settings: Settings, listen: Listen, *, term: int) -> Launch:
    """`settings` give what no update could change, the API key among it."""
    with contextlib.ExitStack() as on_failure:
        launch = Launch(settings, record.name, record.model, record.kind, _as_before(listen, record))
        on_failure.callback(launch.close)
        if program := spec_of(record).wanted.program:
            launch.program_variables = _variables(program, launch.environment)
        go_on_from(record, launch, term)
        on_failure.pop_all()
    return launch


def go_on_from(record: Record, launch: Launch, term: int) -> None:
    """Gives the launch the record's revisions and weights."""
    spec, state, settings, own = spec_of(record), state_of(record), launch.settings, launch.record
    fixed = costing(without_secrets(settings), "relaunch")
    revisions = tuple(
        replace(each, settings=with_values(each.settings, fixed), version=__version__) for each in spec.revisions
    )
    if spec.wanted.program:
        state.earlier_starts = max([state.earlier_starts, *(each.starts for each in state.replicas)])
    digest = key_digest(key) if spec.key_digest and (key := settings.server.api_key) else None
    launch.spec = replace(spec, revisions=revisions, version=__version__, key_digest=digest)
    launch.state = _survivors(state, is_own_cluster=settings.cluster.dist_init_addr is not None)
    launch.state.term = term
    launch.record = replace(
        record, url=own.url, host=own.host, pid=own.pid, control=own.control, remote_control=None, term=term
    )


def _variables(program: StoredProgram, environment: Mapping[str, str]) -> dict[str, str]:
    if missing := [name for name in program.variable_names if name not in environment]:
        raise ConfigError(f"the values of its --env are not stored. Set {listed(missing, 50)} for this command")
    return {name: environment[name] for name in program.variable_names}


def _as_before(listen: Listen, record: Record) -> Listen:
    """One that took any free port gets the same again, if that is free."""

    def on_its_port(host: str, port: int) -> socket.socket:
        with contextlib.suppress(ConfigError):
            return listen(host, port or urlsplit(record.url).port or 0)
        return listen(host, port)

    return on_its_port


def _survivors(state: State, *, is_own_cluster: bool) -> State:
    """What still runs on other machines is adopted. Other replicas are planned anew, if their GPUs may be taken."""
    with ThreadPoolExecutor(32) as pool:
        answers = dict(zip(state.agents, pool.map(_answers, state.agents.values()), strict=True))
    if (home := state.agents.pop(HOME, None)) and answers[HOME]:
        state.agents[_FORMER_HOME] = home  # which is told to end
    if not is_own_cluster:
        state.replicas = [each for each in state.replicas if all(map(answers.get, each.placement.sites))]
    if not any(answers.values()):
        state.fronts = []
    for front in state.fronts:
        if not answers.get(front.at or "") or front.node is None:
            front.at, front.starts, front.retiring = front.node, front.starts + 1, []
    state.controller_at, state.waits_for, state.given_up_at = HOME, None, []
    state.phase = DeploymentPhase.RUNNING if state.has_served else DeploymentPhase.STARTING  # it may have been queued
    return state


def _answers(agent: AgentState) -> bool:
    where = urlsplit((agent.remote or agent.address.endpoint).url)
    if where.scheme != "tcp":
        return False
    try:
        socket.create_connection((where.hostname, where.port or 0), _REACH_S).close()
    except OSError:
        return False
    return True
