"""Starting an agent on the machine where this is called, be it by the launcher or by a Ray worker."""

import contextlib
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec

from muster.errors import ClusterError
from muster.protocol.agents import AGENT, AgentAddress, Orders, as_variables
from muster.protocol.wire import Endpoint, Keys, url_of
from muster.system.children import Child, NoAnswer
from muster.system.network import hold_port
from muster.system.processes import ProcessId, own_id

_START_S = 60
_RAY_WORKER_ONLY = ("RAY_JOB_ID", "RAY_RAYLET_PID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING", "__RAY_")

# Starts a watchdog with these orders, these ports' descriptors, and further descriptors to hold.
Daemonize = Callable[[Orders, dict[str, int], Sequence[int]], ProcessId]


def new_orders(tick_s: float) -> Orders:
    """A socket with no file needs no disk, and leaves nothing behind."""
    return Orders(socket=f"@muster-{secrets.token_hex(8)}", keys=Keys.new(), tick_s=tick_s)


def local_endpoint(orders: Orders) -> Endpoint:
    return Endpoint(url_of(Path(orders.socket)), orders.keys.public)


def daemonize(orders: Orders, ports: dict[str, int], held: Sequence[int]) -> ProcessId:
    with contextlib.closing(Child("muster.launcher.agent.watchdog", pass_fds=[*ports.values(), *held])) as child:
        child.send((orders, ports))
        try:
            return ProcessId(*child.receive(time.monotonic() + _START_S))
        except NoAnswer as error:
            raise ClusterError(f"muster's agent did not start: {error}") from None


def start_agent(
    orders: Orders,
    *,
    host: str | None = None,
    ports: Mapping[str, socket.socket] = {},
    held: Sequence[int] = (),
    detached: bool = False,
    start: Daemonize = daemonize,
) -> AgentAddress:
    """With a `host`, other machines can reach it there. Unless it is `detached`, it ends with this process."""
    orders = msgspec.structs.replace(orders, owner=None if detached else own_id())
    descriptors = {key: port.fileno() for key, port in ports.items()}
    if host is None:
        return AgentAddress(local_endpoint(orders), start(orders, descriptors, held))
    with hold_port(host) as own:
        endpoint = Endpoint(url_of(host, own.getsockname()[1]), orders.keys.public)
        return AgentAddress(endpoint, start(orders, descriptors | {AGENT: own.fileno()}, held))


def with_environment(orders: Orders, environment: Mapping[str, str]) -> Orders:
    return msgspec.structs.replace(orders, environment=as_variables(environment))


def ray_node_environment() -> dict[str, str]:
    """In a Ray worker: the environment that Ray has on this node."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(_RAY_WORKER_ONLY)}
    # Ray may have been started from a virtual environment that was never activated.
    if (scripts := str(Path(sys.executable).parent)) not in (path := os.get_exec_path(own)):
        own["PATH"] = os.pathsep.join([scripts, *path])
    return own | {"PWD": str(Path.cwd())}
