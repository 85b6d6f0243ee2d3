"""The launcher's part in a deployment that outlives it: it starts this machine's agent, which starts a controller."""

import contextlib
from collections.abc import Callable, Mapping

import msgspec
from msgspec.structs import replace

from muster.cluster.environment import launcher_variables
from muster.cluster.session import lasting_address
from muster.configs.settings import Settings
from muster.downloads import hub_variables
from muster.errors import ConfigError
from muster.launcher.agent.start import Daemonize, daemonize
from muster.launcher.controller.launch import Launch, agent_orders
from muster.launcher.controller.restoring import go_on_from
from muster.launcher.controller.state import HOME, state_of
from muster.launcher.registry.client import Client
from muster.launcher.registry.local import LocalRegistry
from muster.protocol.agents import CONTROLLER, Orders, Process, Variables, as_variables
from muster.protocol.migrations import spec_of
from muster.protocol.records import Entry, Record, entries
from muster.protocol.spec import without_secrets
from muster.system.keys import key_digest

_CONTROLLER_MODULE = "muster.launcher.controller.main"


class ControllerSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Watchdogs hold it in memory. It is stored nowhere, since it has the deployment's secrets."""

    name: str
    id: str
    agent: str = HOME  # that starts this controller
    agent_key: bytes = b""  # its public one
    settings: Settings
    url: str
    token: str
    variables: dict[str, str]  # the launcher's
    program_variables: Variables = []


def standby_orders(
    spec: ControllerSpec, environment: Mapping[str, str], *, everywhere: bool
) -> Callable[[str], Orders]:
    """A Ray that muster starts has its head where the controller is, so no other node can take over."""
    plain = agent_orders(spec.settings, environment)

    def orders(key: str) -> Orders:
        own = plain(key)
        controller = Process(
            name=CONTROLLER,
            module=_CONTROLLER_MODULE,
            environment=as_variables(spec.variables),
            spec=msgspec.msgpack.encode(replace(spec, agent=key, agent_key=own.keys.public)),
        )
        return replace(own, controller=controller if everywhere or key == HOME else None)

    return orders


def detach(launch: Launch, *, forms_cluster: bool, start: Daemonize = daemonize) -> Client:
    """Takes over `launch`. One that has served before keeps its log."""
    registry, given = LocalRegistry(), launch.settings
    settings = (
        given
        if forms_cluster
        else replace(given, cluster=replace(given.cluster, address=lasting_address(given.cluster)))
    )
    with contextlib.closing(launch), contextlib.ExitStack() as closers:
        if former := forms_cluster and not launch.state.has_served and _left_running(registry, launch):
            go_on_from(former, launch, state_of(former).term)
        launch.record = replace(launch.record, detached=True, spec=msgspec.Raw(msgspec.json.encode(launch.spec)))
        launch.state.launched_as = launch.state.launched_as or without_secrets(given)
        launch.state.key_digest = key_digest(given.server.api_key) if given.server.api_key else ""
        name, folder = launch.record.name, registry.folder(launch.record.name)
        variables = launcher_variables() | hub_variables(spec_of(launch.record).wanted.content.source)
        spec = ControllerSpec(
            name=name,
            id=launch.record.id,
            settings=settings,
            url=launch.record.url,
            token=launch.token,
            variables=variables,
            program_variables=as_variables(launch.program_variables),
        )
        orders = standby_orders(spec, launch.environment, everywhere=False)(HOME)
        try:
            lock = closers.enter_context(registry.claim(name, keep=launch.state.has_served))
            orders = replace(orders, first=True, record=str(folder.record))
            folder.write(replace(launch.record, agents=()))
            launch.start_agent(orders, start, [lock])
            record = replace(
                launch.record, state=msgspec.Raw(msgspec.json.encode(launch.state)), version=launch.record.version + 1
            )
            folder.write(record := replace(record, agents=(launch.state.agents[HOME].address.endpoint, *record.agents)))
        except OSError as error:
            raise ConfigError(
                f"--detach needs a record: {error}. Set XDG_STATE_HOME to a folder that you can write"
            ) from None
    return Client(registry, Entry(record, running=True))


def _left_running(registry: LocalRegistry, launch: Launch) -> Record | None:
    """The deployment on a cluster that this same command formed, before this machine or its processes went down."""
    settings, program = launch.settings, launch.spec.wanted.program
    for record, running in entries(registry):
        if record.detached and record.final is None and record.latest is not None and not running:
            before = state_of(record).launched_as
            if before == without_secrets(settings) and spec_of(record).wanted.program == program:
                return record
            if before is not None and before.cluster.dist_init_addr == settings.cluster.dist_init_addr:
                raise ConfigError(
                    f"{record.name} may still run on the other nodes. The command that launched it takes it back, and "
                    f"`muster stop {record.name}` ends it"
                )
    return None
