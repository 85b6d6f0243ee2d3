"""Connecting this process to a Ray cluster, and leaving things as they were afterwards."""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Mapping

from muster.cluster import ray_internals
from muster.cluster.private import OwnNode, PrivateRay
from muster.configs.cluster import ClusterSettings
from muster.errors import ClusterError, ConfigError
from muster.system.network import Address, address_source, is_loopback, parse_address, resolve_host, without_proxy

_REACH_S = 5
# Ray would end this process a minute after it has lost its head.
_OUTLIVE_THE_HEAD = {"RAY_gcs_rpc_server_reconnect_timeout_s": str(20 * 24 * 3600)}
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_SETTINGS_FRAME = b"\x04"


def shared_address(settings: ClusterSettings) -> str | None:
    """The cluster to join, or None where muster is to start its own. Inside a Ray job, RAY_ADDRESS is the job's."""
    address = settings.address or os.environ.get("RAY_ADDRESS") or ("auto" if already_connected() else None)
    return None if address == "local" and not already_connected() else address


def lasting_address(settings: ClusterSettings) -> str:
    """The same, for a process that is not this one. A private Ray of this process would not outlive it."""
    if settings.address is None and already_connected():
        return "local" if _Connection.private else sys.modules["ray"].get_runtime_context().gcs_address
    return shared_address(settings) or "local"


def already_connected() -> bool:
    abandoned, _Connection.abandoned = _Connection.abandoned, None
    if abandoned is not None:
        abandoned.close()
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


class _Connection:
    """A process has one connection to Ray. Deployments share it, and the last to end closes it if muster opened it."""

    lock = threading.RLock()
    users = 0
    closers = contextlib.ExitStack()
    private: PrivateRay | None = None
    opened = False  # by muster
    abandoned: contextlib.ExitStack | None = None


def abandon_session() -> None:
    """Ray is slow to leave a head that is down. So that is put off until this process needs Ray again, or exits."""
    with _Connection.lock:
        if _Connection.opened and _Connection.users == 1:
            _Connection.abandoned, _Connection.opened = _Connection.closers.pop_all(), False


def is_abandoned() -> bool:
    return _Connection.abandoned is not None


@contextlib.contextmanager
def ray_session(address: str | OwnNode) -> Iterator[PrivateRay | None]:
    """Joins the cluster at `address`, or takes over muster's own head. Yields the private Ray, if it is one."""
    with _Connection.lock:
        if already_connected():
            _check_same_cluster(address)
        else:
            with contextlib.ExitStack() as closers:
                variables = _OUTLIVE_THE_HEAD | without_proxy()
                closers.callback(_set_variables, {name: os.environ.get(name) for name in variables})
                _set_variables(variables)
                if isinstance(address, OwnNode):
                    _join_own(address, closers)
                else:
                    _join_shared(address, closers)
                _Connection.closers, _Connection.opened = closers.pop_all(), True
            _Connection.private = address if isinstance(address, PrivateRay) else None
        _Connection.users += 1
    try:
        yield _Connection.private
    finally:
        with _Connection.lock:
            _Connection.users -= 1
            if not _Connection.users:
                _Connection.private, _Connection.opened = None, False
                _Connection.closers.close()


def _check_same_cluster(address: str | OwnNode) -> None:
    import ray

    current = ray.get_runtime_context().gcs_address
    if isinstance(address, OwnNode):
        address.close()  # another thread connected while this one was starting
    elif address not in ("auto", "local", current, os.environ.get("RAY_ADDRESS")):
        wanted, joined = parse_address(address, "--address"), parse_address(current, "Ray's address")
        same_host = is_loopback(wanted.host) or resolve_host(wanted.host) == resolve_host(joined.host)
        if wanted.port != joined.port or not same_host:
            raise ConfigError(f"this process is connected to the Ray cluster at {current}, so it cannot use {address}")


def _join_own(head: OwnNode, closers: contextlib.ExitStack) -> None:
    previous = {name: os.environ.get(name) for name in head.credentials}
    closers.callback(_set_credentials, previous)  # last of all: a Ray thread that finds its token gone aborts
    closers.callback(head.close)
    _set_credentials(head.credentials)
    _init(head.address(), closers, on_loopback=head.on_loopback)


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _set_credentials(values: Mapping[str, str | None]) -> None:
    _set_variables(values)
    ray_internals.read_variables_again()


def _join_shared(address: str, closers: contextlib.ExitStack) -> None:
    source = address_source(address)
    if address.startswith(("http://", "https://", "ray://")):
        raise ConfigError(
            f"{source} is a URL, and not the head's own address, such as 10.0.0.1:6379. "
            "From outside the cluster, use `muster submit --address http://HOST:8265 ...`"
        )
    if address != "auto":
        check_head(target := parse_address(address, source), source)
        address = str(target)
    if not ray_internals.a_node_runs_here():  # Ray would look for a minute
        raise ClusterError(
            f"no Ray node runs on this machine, so {source} {address} cannot be joined from here. "
            "Run this on one of the cluster's nodes, or use `muster submit --address http://HOST:8265 ...`"
        )
    ray_internals.read_variables_again()
    _init(address, closers)


def check_head(target: Address, source: str) -> None:
    """Ray itself would retry for minutes, both where nothing listens and where something else does."""
    try:
        connection = socket.create_connection(target, timeout=_REACH_S)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ClusterError(
            f"no Ray cluster answers at {target} ({source}): {reason}. Is the head started there?"
        ) from None
    with connection, contextlib.suppress(OSError):  # silence proves nothing: the head may be busy, or speak TLS
        connection.sendall(_HTTP2_GREETING)
        reply = connection.recv(4)
        if len(reply) == 4 and reply[3:] != _SETTINGS_FRAME and not os.environ.get("RAY_USE_TLS"):
            raise ClusterError(
                f"what answers at {target} is not a Ray head. {source} takes the port that `ray start --head` "
                "printed, 6379 by default, and not the dashboard's"
            )


def _init(address: str, closers: contextlib.ExitStack, *, on_loopback: bool = False) -> None:
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        with ray_internals.quiet_init(on_loopback=on_loopback):
            ray.init(address, namespace="muster", log_to_driver=False, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError:
        raise ClusterError(
            f"the Ray cluster at {address} wants a token, and ours is missing or wrong. "
            "Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the cluster's, or RAY_AUTH_MODE=disabled if it has none"
        ) from None
    except (ConnectionError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise ClusterError(f"cannot join the Ray cluster at {address}: {cause}") from None
    finally:
        closers.callback(ray.shutdown)
        if threading.current_thread() is threading.main_thread() and on_sigterm is not None:
            signal.signal(signal.SIGTERM, on_sigterm)  # ray.init puts in its own
