"""A client of Ray's Jobs REST API. Ray's own has no deadlines, and lets RAY_ADDRESS override its address."""

import asyncio
import contextlib
import io
import os
import re
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import aiohttp
import msgspec

from muster.errors import ClusterError, ConfigError
from muster.system.network import address_source
from muster.system.printable import printable

T = TypeVar("T")

_REACH_S = 8
_ANSWER_S = 60
_TRANSFER_S = 900
_PING_S = 10
_TOKEN_SOURCES = "RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token"
_NETWORK_ERRORS = (aiohttp.ClientError, OSError, TimeoutError)


class Unavailable(ClusterError):
    """The server did not answer this time, and may the next."""


class Job(msgspec.Struct, frozen=True):
    """As Ray lists it."""

    status: str
    submission_id: str | None = None  # a driver that was not submitted has none
    metadata: dict[str, str] | None = None
    runtime_env: dict[str, Any] | None = None
    message: str | None = None
    driver_exit_code: int | None = None
    start_time: int | None = None  # in ms

    @property
    def id(self) -> str:
        return self.submission_id or ""

    @property
    def over(self) -> bool:
        return self.status in ("SUCCEEDED", "FAILED", "STOPPED")

    @property
    def name(self) -> str | None:
        return (self.metadata or {}).get("muster.name")

    @property
    def command(self) -> str | None:
        return (self.metadata or {}).get("muster.command")

    @property
    def owner(self) -> str | None:
        return (self.metadata or {}).get("muster.owner")


class _Version(msgspec.Struct):
    ray_version: str


class _Logs(msgspec.Struct):
    logs: str


def checked_url(text: str) -> str:
    source = address_source(text)
    example = "the URL of Ray's dashboard, such as http://10.0.0.1:8265"
    if "@" in text or "?" in text:
        raise ConfigError(f"{source} must hold no password or query: give {example}, and its token in RAY_AUTH_TOKEN")
    try:
        parts = urlsplit(text.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.geturl().rstrip("/")
    except ValueError:
        pass
    raise ConfigError(f"{source} {text!r} must be {example}")


def find_token(environ: Mapping[str, str] = os.environ) -> str | None:
    """Where Ray looks for it, in Ray's order."""
    if environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return None
    if not (token := environ.get("RAY_AUTH_TOKEN", "").strip()):
        named = environ.get("RAY_AUTH_TOKEN_PATH")
        try:
            token = Path(named or "~/.ray/auth_token").expanduser().read_text("utf-8-sig", "replace").strip()
        except OSError as error:
            if named:
                raise ConfigError(f"RAY_AUTH_TOKEN_PATH: cannot read {named}: {error.strerror}") from None
    if not re.fullmatch(r"[!-~]*", token):
        raise ConfigError(f"the token in {_TOKEN_SOURCES} must be one word of ASCII")
    return token or None


class JobServer:
    def __init__(self, url: str, session: aiohttp.ClientSession, token: str | None) -> None:
        self.url, self._session = url, session
        self.host = urlsplit(url).hostname or ""
        self._headers = {} if token is None else {"Authorization": f"Bearer {token}"}
        self.ray_version = ""

    async def greet(self) -> None:
        try:
            status, body = await self._send("GET", "/api/version", _REACH_S)
            if status == HTTPStatus.UNAUTHORIZED and self._headers:  # a cluster that has no token refuses any
                self._headers = {}
                status, body = await self._send("GET", "/api/version", _REACH_S)
        except Unavailable as error:
            raise ClusterError(
                f"{error}. Is that Ray's dashboard (port 8265 by default), and can we reach it?"
            ) from None
        self._check_access(status)
        try:
            self.ray_version = msgspec.json.decode(body, type=_Version).ray_version
        except msgspec.DecodeError:
            raise ClusterError(f"{self.url} answers (HTTP {status}), but it is not Ray's job server") from None

    async def has_package(self, name: str) -> bool:
        """Asking also makes Ray keep the package for ten minutes, and then drop it unless a job names it."""
        return await self._call("GET", f"/api/packages/gcs/{name}", optional=True) is not None

    async def put_package(self, name: str, data: bytes) -> str:
        """Returns its URI."""
        if not await self.has_package(name):
            await self._call("PUT", f"/api/packages/gcs/{name}", _TRANSFER_S, data=io.BytesIO(data))
        return f"gcs://{name}"

    async def submit(self, request: Mapping[str, object]) -> None:
        await self._call("POST", "/api/jobs/", json=request)

    async def job(self, job_id: str) -> Job | None:
        body = await self._call("GET", _path(job_id), _REACH_S, optional=True)
        return None if body is None else self._decode(body, Job)

    async def known_job(self, job_id: str) -> Job:
        if (job := await self.job(job_id)) is None:
            raise ClusterError(f"Ray at {self.url} no longer knows job {job_id}; was its head restarted?")
        return job

    async def jobs(self) -> list[Job]:
        """Those that were submitted, oldest first."""
        listed = self._decode(await self._call("GET", "/api/jobs/"), list[Job])
        return sorted((job for job in listed if job.id), key=lambda job: job.start_time or 0)

    async def stop(self, job_id: str) -> None:
        await self._call("POST", _path(job_id) + "/stop")

    async def logs(self, job_id: str) -> str:
        return self._decode(await self._call("GET", _path(job_id) + "/logs", _TRANSFER_S), _Logs).logs

    async def tail(self, job_id: str) -> AsyncIterator[str]:
        """The log from its start, for as long as the connection lasts."""
        with contextlib.suppress(*_NETWORK_ERRORS):
            async with asyncio.timeout(_REACH_S):
                socket = await self._session.ws_connect(
                    self.url + _path(job_id) + "/logs/tail", headers=self._headers, heartbeat=_PING_S, max_msg_size=0
                )
            async with socket:
                async for message in socket:
                    if message.type == aiohttp.WSMsgType.TEXT:
                        yield message.data

    async def _call(
        self, method: str, path: str, timeout_s: float = _ANSWER_S, *, optional: bool = False, **content: Any
    ) -> bytes | None:
        status, body = await self._send(method, path, timeout_s, **content)
        if status == HTTPStatus.OK or (optional and status == HTTPStatus.NOT_FOUND):
            return body if status == HTTPStatus.OK else None
        self._check_access(status)
        last_line = printable(body.decode(errors="replace").strip().rpartition("\n")[2][:300])
        kind = Unavailable if status >= HTTPStatus.INTERNAL_SERVER_ERROR else ClusterError
        raise kind(f"Ray at {self.url} answered {method} {path} with HTTP {status}: {last_line}")

    async def _send(self, method: str, path: str, timeout_s: float, **content: Any) -> tuple[int, bytes]:
        timeout = aiohttp.ClientTimeout(total=timeout_s, sock_connect=_REACH_S, sock_read=_ANSWER_S)
        try:
            async with self._session.request(
                method, self.url + path, headers=self._headers, timeout=timeout, allow_redirects=False, **content
            ) as response:
                return response.status, await response.read()
        except (*_NETWORK_ERRORS, UnicodeError) as error:
            raise Unavailable(f"no job server answers at {self.url}: {_reason(error)}") from None

    def _check_access(self, status: int) -> None:
        if status == HTTPStatus.UNAUTHORIZED:
            raise ClusterError(f"Ray at {self.url} wants a token: put the cluster's in {_TOKEN_SOURCES}")
        if status == HTTPStatus.FORBIDDEN:
            raise ClusterError(f"Ray at {self.url} refused our token: put the cluster's in {_TOKEN_SOURCES}")

    def _decode(self, body: bytes | None, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(body or b"", type=kind)
        except msgspec.DecodeError as error:
            raise ClusterError(f"{self.url} gave an answer that is not Ray's: {error}") from None


@contextlib.asynccontextmanager
async def connect(url: str) -> AsyncIterator[JobServer]:
    url, token = checked_url(url), find_token()
    # A connection that was kept open may have been dropped meanwhile, and a submission cannot simply be sent again.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        server = JobServer(url, session, token)
        await server.greet()
        yield server


def _path(job_id: str) -> str:
    return f"/api/jobs/{quote(job_id, safe='')}"


def _reason(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, aiohttp.ClientResponseError):
        return "what listens there does not speak HTTP"
    if isinstance(error, aiohttp.ClientConnectorError) and not isinstance(error, aiohttp.ClientSSLError):
        return os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or "unknown host"
    return printable(str(error)) or type(error).__name__
