"""Addresses, ports, and the interfaces that carry them."""

import contextlib
import errno
import ipaddress
import os
import socket
from typing import TYPE_CHECKING, NamedTuple

import psutil

from muster.errors import ConfigError

if TYPE_CHECKING:
    from urllib.request import OpenerDirector

LOOPBACK = "127.0.0.1"
BACKLOG = 2048


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Interface(NamedTuple):
    name: str
    address: str


def parse_address(text: str, flag: str) -> Address:
    """HOST:PORT, with an IPv6 host in brackets. `flag` says in an error where the text came from."""
    host, colon, port = text.strip().rpartition(":")
    if "://" in text:
        raise ConfigError(f"{flag} is a URL; write it as HOST:PORT")  # not repeated, as it may hold a password
    if not colon or not port or port.endswith("]"):
        raise ConfigError(f"{flag} {text!r} has no port; write it as HOST:PORT, or as [::1]:5000 for IPv6")
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
        try:
            ipaddress.IPv6Address(host)
        except ValueError:
            raise ConfigError(f"{flag} {text!r}: {host!r} is no IPv6 address") from None
    elif ":" in host:
        raise ConfigError(f"{flag} {text!r}: an IPv6 address needs brackets, as in [{host}]:{port}")
    if not host or host.split() != [host] or "[" in host or "]" in host:
        raise ConfigError(f"{flag} {text!r} has no valid host; write it as HOST:PORT")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and 1 <= int(port) <= 65535):
        raise ConfigError(f"{flag} {text!r}: the port must be a number from 1 to 65535")
    return Address(host, int(port))


def address_source(address: str) -> str:
    """The variable that a cluster's address came from, or else the flag, for an error to name."""
    variables = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
    return next((name for name in variables if os.environ.get(name) == address), "--address")


def local_interfaces() -> list[Interface]:
    """One entry an address, IPv4 first. Link-local addresses are left out, as other nodes cannot name them."""
    found = [
        (entry.family, Interface(name, entry.address))
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
    ]
    return [interface for _, interface in sorted(found, key=lambda pair: pair[0])]


def choose_interface(node: str, interfaces: list[Interface], ray_address: str, wanted: str | None) -> Interface:
    """The interface named `wanted`, or else the one that carries the node's Ray address.

    Left to themselves, gloo and NCCL go by the hostname, which on Debian resolves to 127.0.1.1.
    """
    carrying = [interface for interface in interfaces if _same_address(interface.address, ray_address)]
    if is_loopback(ray_address):  # all of 127.0.0.0/8 is carried, though only 127.0.0.1 is listed
        carrying += [interface for interface in interfaces if is_loopback(interface.address)]
    candidates = carrying if wanted is None else [each for each in (*carrying, *interfaces) if each.name == wanted]
    if candidates:
        return candidates[0]
    listing = list_interfaces(interfaces)
    if wanted is not None:
        raise ConfigError(f"--nic {wanted}: node {node} has no such interface with an address; it has {listing}")
    raise ConfigError(f"no interface of node {node} carries its Ray address {ray_address}; choose --nic from {listing}")


def list_interfaces(interfaces: list[Interface]) -> str:
    return ", ".join(f"{name} ({address})" for name, address in interfaces) or "none"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def resolve_host(host: str) -> str:
    """The numeric address of a host name. Ray lets a node go by either."""
    try:
        return str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError):
        return host


def bind(host: str, port: int) -> socket.socket:
    """Takes the port now, so that a clash shows before any weights are loaded."""
    name = host.removeprefix("[").removesuffix("]")
    try:
        found = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        raise ConfigError(f"--host {host!r} is not an address or a known name ({error})") from error
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with contextlib.ExitStack() as on_failure:
        try:
            # asyncio turns Nagle's algorithm off only on sockets that name their protocol.
            sock = on_failure.enter_context(socket.socket(family, kind, protocol))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)
            sock.listen(BACKLOG)  # until a socket listens, a second one may bind its port
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise ConfigError(f"port {port} on {host} is already in use; choose another with --port") from error
            remedy = "choose another --port" if error.errno == errno.EACCES else "--host must name this machine"
            raise ConfigError(f"cannot listen on {host} port {port} ({error.strerror}); {remedy}") from error
        on_failure.pop_all()
    return sock


def duplicate(listener: socket.socket) -> socket.socket:
    """`socket.dup` would make it block in every process that holds it, and a front would then hang in accept."""
    return socket.socket(fileno=os.dup(listener.fileno()))


def hold_port(host: str = "") -> socket.socket:
    """Takes a free port, on which a server can still listen.

    The socket is bound but never listens. The kernel then gives the port to nobody who asks for a free one or connects
    outward, while a server that names it and sets SO_REUSEADDR gets it. torch's store, ZeroMQ and asyncio all do.
    """
    both = not host and socket.has_dualstack_ipv6()
    holder = socket.socket(socket.AF_INET6 if both or ":" in host else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if both:
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    holder.bind((host, 0))
    return holder


def is_wildcard(host: str) -> bool:
    return host.strip("[]") in ("0.0.0.0", "::")


def direct_opener() -> "OpenerDirector":
    """For requests to muster's own front, which no proxy should see."""
    import urllib.request

    return urllib.request.build_opener(urllib.request.ProxyHandler({}))


def without_proxy() -> dict[str, str]:
    """Variables that keep gRPC off the user's proxy for loopback, where every Ray process sends its metrics."""
    listed = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy"))  # noqa: SIM112  gRPC reads only lower case
    return {"no_grpc_proxy": ",".join(filter(None, [listed, LOOPBACK, "::1", "localhost"]))}


def _same_address(one: str, other: str) -> bool:
    try:
        return ipaddress.ip_address(one) == ipaddress.ip_address(other)
    except ValueError:
        return False
