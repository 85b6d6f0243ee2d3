"""Talking to an OpenAI-compatible server. Each request has a connection of its own, and no proxy is timed with it."""

import asyncio
import contextlib
import os
import re
import ssl
import time
from collections.abc import AsyncIterator
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
import msgspec

from muster.bench.serve.stream import Reply, RequestFailed, StreamReader, complaint
from muster.errors import ConfigError
from muster.system.printable import printable

_CONNECT_S = 10
_MAX_BODY_BYTES = 4 * 2**20  # of a list of models, or of an error
_REASON_CHARS = 300


class TimedOut(RequestFailed):
    pass


class Target(NamedTuple):
    base_url: str  # as an OpenAI client takes it
    chat: bool

    @property
    def route(self) -> str:
        return "/chat/completions" if self.chat else "/completions"


def parse_target(text: str, chat: bool) -> Target:
    """Takes a server's address, its base URL, or the URL of one of its two routes."""
    if set(text) & set("@?#"):
        raise ConfigError("the URL must hold no password or query; give a key with --api-key or OPENAI_API_KEY")
    with contextlib.suppress(ValueError):
        parts = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and len(text.split()) == 1:
            path, named = re.subn(r"(/chat)?/completions$", "", parts.path.rstrip("/"))
            if not named and not re.search(r"/v\d+\w*(/|$)", path):
                path += "/v1"
            return Target(f"{parts.scheme}://{parts.netloc}{path}", chat or "/chat/completions" in parts.path)
    raise ConfigError(f"{text!r} is not a server's URL, such as http://127.0.0.1:30000")


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class Client:
    """Its methods raise RequestFailed, with a reason that is safe to show."""

    def __init__(self, target: Target, session: aiohttp.ClientSession, key: str, timeout_s: float) -> None:
        self.target = target
        self._session, self._key, self._timeout_s = session, key, timeout_s

    async def models(self) -> list[str]:
        async with self._request("GET", "/models", None) as response:
            body = await _start_of(response)
            try:
                return [printable(model.id) for model in msgspec.json.decode(body, type=_Models).data]
            except (msgspec.DecodeError, ValueError, RecursionError):
                raise RequestFailed("the answer is no list of models", response.status) from None

    async def stream(self, body: bytes, max_tokens: int) -> Reply:
        reader, began = StreamReader(max_tokens), time.perf_counter()
        async with self._request("POST", self.target.route, body) as response:
            while not reader.done and (data := await response.content.readany()):
                reader.feed(data, time.perf_counter() - began)
            return reader.reply()

    @contextlib.asynccontextmanager
    async def _request(self, method: str, path: str, body: bytes | None) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self.target.base_url + path
        try:
            async with (
                asyncio.timeout(self._timeout_s),
                self._session.request(method, url, data=body, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    moved = response.headers.get("Location")
                    said = f"moved to {moved}" if moved else complaint(await _start_of(response)) or response.reason
                    raise RequestFailed(f"HTTP {response.status}: {said}", response.status)
                yield response
        except RequestFailed as failure:
            raise RequestFailed(self._safe(str(failure)), failure.status) from None
        except aiohttp.ConnectionTimeoutError:
            raise TimedOut(f"cannot connect within {_CONNECT_S} s") from None
        except TimeoutError:
            raise TimedOut(f"no whole reply within {self._timeout_s:g} s (--timeout)") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise RequestFailed(self._safe(_reason(error))) from None

    def _safe(self, text: str) -> str:
        """Servers quote a key that they refuse. A short one would match innocent text."""
        return printable((text.replace(self._key, "***") if len(self._key) >= 8 else text)[:_REASON_CHARS])


@contextlib.asynccontextmanager
async def connect(target: Target, key: str, timeout_s: float) -> AsyncIterator[Client]:
    if not (key.isascii() and key.isprintable()):
        raise ConfigError("the API key has a character that cannot be sent in a header")
    # A compressed stream would be held back by its compressor.
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    trust = ssl.create_default_context() if target.base_url.startswith("https") else True
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=trust),
        headers=headers | ({"Authorization": f"Bearer {key}"} if key else {}),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S),
        cookie_jar=aiohttp.DummyCookieJar(),  # or a balancer would pin every request to one replica
    ) as session:
        yield Client(target, session, key, timeout_s)


async def _start_of(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    while len(body) < _MAX_BODY_BYTES and (data := await response.content.readany()):
        body += data
    return bytes(body)


def _reason(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = getattr(error.certificate_error, "verify_message", error.certificate_error)
        return f"its certificate is not trusted ({cause}); SSL_CERT_FILE names a file of certificates to trust"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed; if the server speaks plain HTTP, use http://"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect: {os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror}"
    if isinstance(error, aiohttp.ClientResponseError):
        return "what listens there does not speak HTTP"
    if isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | ConnectionError):
        return "the connection closed before the reply ended"
    return str(error) or type(error).__name__
