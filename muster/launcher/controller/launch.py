"""What every start begins with: the checks that need no cluster, the name, the port, and this machine's agent."""

import contextlib
import hashlib
import os
import secrets
import shlex
import socket
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from muster.cluster.forming.roster import with_nnodes
from muster.configs.server import ServerSettings
from muster.configs.settings import Settings
from muster.configs.source import ModelSource
from muster.downloads.text import text_digests
from muster.errors import ConfigError
from muster.launcher.agent.start import Daemonize, new_orders, start_agent, with_environment
from muster.launcher.controller.controller import tick_s
from muster.launcher.controller.fronts import HTTP_PORT
from muster.launcher.controller.state import HOME, AgentState, State
from muster.launcher.planning import find_source
from muster.launcher.workloads.base import Workload
from muster.launcher.workloads.http.commands import check_settings
from muster.launcher.workloads.http.workload import HttpWorkload
from muster.launcher.workloads.native.workload import Native
from muster.launcher.workloads.program.command import own_folder
from muster.launcher.workloads.program.output import RunOutput
from muster.launcher.workloads.program.program import Program
from muster.launcher.workloads.program.workload import ProgramWorkload
from muster.protocol.agents import Orders
from muster.protocol.records import Record
from muster.protocol.spec import MAIN, Content, Pool, Revision, Spec, Target, without_secrets
from muster.protocol.status import Kind
from muster.protocol.wire import Endpoint
from muster.system.network import Address, bind
from muster.system.paths import deployment_name
from muster.system.users import current_user

Listen = Callable[[str, int], socket.socket]


class Launch:
    """Making one takes the port. Close it once the agent has been started, or has failed to."""

    def __init__(self, settings: Settings, name: str, model: str, kind: Kind, listen: Listen = bind) -> None:
        self.listener = listen(settings.server.host, settings.server.port) if kind == "launch" else None
        self.settings, self.token = settings, secrets.token_urlsafe(24)
        self.environment = dict(os.environ)  # taken now: joining a private Ray puts its token among our variables
        self.spec = Spec(revisions=(Revision(settings=without_secrets(settings)),))
        self.program_variables: Mapping[str, str] = {}
        self.state = State()
        self.record = Record(
            name=name,
            model=model,
            url=f"{settings.server.scheme}://{Address(*self.listener.getsockname()[:2])}" if self.listener else "",
            host=socket.gethostname(),
            pid=os.getpid(),
            started=time.time(),
            control=Endpoint("", b""),
            kind=kind,
            owner=current_user(),
        )

    @classmethod
    def of_model(cls, settings: Settings, listen: Listen = bind) -> "Launch":
        if settings.workload.is_relayed:
            check_settings(settings)
        model = settings.served()
        if settings.server.api_key is not None and not settings.server.api_key.strip():
            raise ConfigError("--api-key is empty; give a key, or leave the flag out to serve without one")
        name = deployment_name(settings.cluster.name, model)
        served = settings.server.served_model_name or model
        absolute = with_absolute_paths(with_nnodes(settings))
        _check_certificate(absolute.server)
        launch = cls(absolute, name, served, "launch", listen)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(launch.close)
            first = replace(launch.spec.wanted, content=content_of(launch.settings, find_source(settings)))
            launch.spec = Spec.of_model(first)
            on_failure.pop_all()
        return launch

    @classmethod
    def of_program(
        cls, settings: Settings, name: str, program: Program, log_folder: Path, min_dp: int | None = None
    ) -> "Launch":
        launch = cls(settings, name, shlex.quote(Path(program.command[0]).name), "run")
        first = replace(launch.spec.wanted, program=program.stored(log_folder))
        launch.spec = Spec(revisions=(first,), target=Target(pools={MAIN: Pool("gang", min_dp=min_dp)}))
        launch.program_variables = program.variables
        return launch

    @property
    def source(self) -> ModelSource | None:
        return self.spec.wanted.content.source

    def start_agent(self, orders: Orders, daemonize: Daemonize, held: Sequence[int] = ()) -> None:
        ports = {HTTP_PORT: self.listener} if self.listener else {}
        address = start_agent(orders, ports=ports, held=held, detached=self.record.detached, start=daemonize)
        self.state.agents[HOME] = AgentState(address=address, hostname=self.record.host)
        self.state.controller_under = orders.keys.public

    def close(self) -> None:
        if self.listener is not None:
            self.listener.close()


def with_absolute_paths(settings: Settings) -> Settings:
    """Fronts and engines run elsewhere, and later."""
    if (own := settings.workload).is_relayed:
        folder = str(Path(own.working_dir).expanduser().absolute()) if own.working_dir else own_folder()
        settings = replace(settings, workload=replace(own, working_dir=folder))
    named = {name: getattr(settings.server, name) for name in ("chat_template", "ssl_certfile", "ssl_keyfile")}
    paths = {name: Path(value).expanduser() for name, value in named.items() if value}
    files = {name: str(path.absolute()) for name, path in paths.items() if path.is_file()}
    return replace(settings, server=replace(settings.server, **files))


def _check_certificate(server: ServerSettings) -> None:
    if server.ssl_certfile is None and server.ssl_keyfile is None:
        return
    if not server.ssl_certfile:
        raise ConfigError("--ssl-certfile must name a file, if the API is to be served over HTTPS")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(server.ssl_certfile, server.ssl_keyfile, password="")
    except OSError as error:
        files = " and ".join(filter(None, (server.ssl_certfile, server.ssl_keyfile)))
        raise ConfigError(
            f"--ssl-certfile and --ssl-keyfile need a certificate and its key, in PEM and with no password. "
            f"{files} cannot be used: {error.strerror or error}"
        ) from None


def workloads(program_variables: Mapping[str, str]) -> Callable[[Revision, State], Workload]:
    """For a controller without a terminal."""

    def workload(revision: Revision, state: State) -> Workload:
        if (stored := revision.program) is None:
            return serving(revision, state)
        program = Program.of(stored, program_variables)
        output = RunOutput(Path(stored.log_folder), program.unit, is_shown=False)
        return ProgramWorkload(revision.settings, program, output)

    return workload


def serving(revision: Revision, state: State) -> Workload:
    settings, source = revision.settings, revision.content.source
    if settings.workload.is_relayed:
        return HttpWorkload(
            settings,
            source,
            lambda: {node or state.home_node for each in state.fronts for node in (each.node, each.at)},
        )
    assert source is not None
    return Native(settings, source, revision.origin)


def content_of(settings: Settings, source: ModelSource | None) -> Content:
    """As this machine has it now. No weights are read."""
    marks: list[object] = [source and (source.commit or source.folder or source.name)]
    text_files = None
    if source is not None and source.kind == "folder":
        folder = Path(source.folder or "")
        files = filter(Path.is_file, sorted(folder.glob("[!.]*.safetensors")))
        marks += [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        text_files = text_digests(folder)
    weights = hashlib.sha256(repr(marks).encode()).hexdigest()[:16]
    return Content(source=source, weights=weights, text_files=text_files, template=template_of(settings))


def template_of(settings: Settings) -> str | None:
    """None for a built-in template's name."""
    if (named := settings.server.chat_template) is None or not Path(named).is_file():
        return None
    try:
        return Path(named).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"the chat template {named} cannot be read ({getattr(error, 'strerror', error)})") from None


def agent_orders(settings: Settings, environment: Mapping[str, str]) -> Callable[[str], Orders]:
    """`environment` is for this machine's processes. Other nodes have their own."""
    return lambda key: with_environment(new_orders(tick_s(settings)), environment if key == HOME else {})
