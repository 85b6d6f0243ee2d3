"""The two ends of a link test, over plain TCP."""

import contextlib
import hmac
import socket
import statistics
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from muster.diagnostics.report import Link
from muster.system.network import Address

PATIENCE_S = 4  # outlasts two lost connection requests, which TCP repeats after 1 and 3 s
AT_ONCE = 128
MEASURE_S = 0.25

_ECHO, _SINK = b"e", b"s"
_LARGE_BYTES = 32 << 10  # several jumbo frames, yet little enough to send before reading the echo
_BLOCK_BYTES = 1 << 20
_PINGS = 50


class Responder:
    """Listens on one address, and serves only those who open with `token`."""

    def __init__(self, host: str, token: bytes) -> None:
        self._token = token
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self.address = Address(host, self._listener.getsockname()[1])
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            _tune(connection)
            if not hmac.compare_digest(_read(connection, len(self._token)), self._token):
                return
            mode, buffer = _read(connection, 1), memoryview(bytearray(_BLOCK_BYTES))
            connection.sendall(mode)
            while count := connection.recv_into(buffer):
                if mode == _ECHO:
                    connection.sendall(buffer[:count])
            connection.sendall(mode)


def try_links(source: str, targets: Mapping[str, Address], token: bytes) -> list[Link]:
    """Whether each target takes a connection, and then packets of full size."""

    def attempt(target: str) -> Link:
        trouble = f"no connection to {targets[target]}"
        try:
            with _connect(targets[target], token, _ECHO) as connection:
                trouble = "small packets pass, but large ones are lost"
                connection.sendall(bytes(_LARGE_BYTES))
                _read(connection, _LARGE_BYTES)
        except OSError as error:
            return Link(source=source, target=target, error=f"{trouble} ({error.strerror or error})")
        return Link(source=source, target=target)

    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(attempt, targets))


def measure_link(source: str, target: str, address: Address, token: bytes) -> Link:
    try:
        round_trip_s, bytes_per_s = _round_trip_s(address, token), _bytes_per_s(address, token)
    except OSError as error:
        return Link(source=source, target=target, error=f"it broke under load ({error.strerror or error})")
    return Link(
        source=source,
        target=target,
        round_trip_us=round(round_trip_s * 1e6, 1),
        gbit_per_s=round(bytes_per_s * 8 / 1e9, 4),
    )


def _round_trip_s(address: Address, token: bytes) -> float:
    times: list[float] = []
    with _connect(address, token, _ECHO) as connection:
        while len(times) < _PINGS and sum(times) < MEASURE_S:
            began = time.perf_counter()
            connection.sendall(b".")
            _read(connection, 1)
            times.append(time.perf_counter() - began)
    return statistics.median(times)


def _bytes_per_s(address: Address, token: bytes) -> float:
    block, sent = bytes(_BLOCK_BYTES), 0
    with _connect(address, token, _SINK) as connection:
        began = time.perf_counter()
        while time.perf_counter() - began < MEASURE_S:
            sent += connection.send(block)
        connection.shutdown(socket.SHUT_WR)
        _read(connection, 1)  # the far end has had it all
        return sent / (time.perf_counter() - began)


def _connect(address: Address, token: bytes, mode: bytes) -> socket.socket:
    connection = socket.create_connection(address, PATIENCE_S)
    try:
        _tune(connection)
        connection.sendall(token + mode)
        _read(connection, 1)
    except OSError:
        connection.close()
        raise
    return connection


def _tune(connection: socket.socket) -> None:
    connection.settimeout(PATIENCE_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _read(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (chunk := connection.recv(count - len(data))):
            raise ConnectionResetError("closed by the far end")
        data += chunk
    return data
