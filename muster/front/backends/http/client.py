"""One request to another HTTP server, with its bytes and end-to-end headers as they came."""

import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple

import aiohttp
from starlette.types import Scope, Send
from yarl import URL

Headers = list[tuple[bytes, bytes]]

_CONNECT_S = 5
_IDLE_S = 3  # SGLang and vLLM close a connection that has been idle for 5 s
_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
)
_OF_THIS_REQUEST = _HOP_BY_HOP | {b"host", b"content-length", b"expect", b"accept-encoding"}
_OF_THIS_REPLY = _HOP_BY_HOP | {b"date"}


class Broken(Exception):
    """The server could not be reached, or did not finish its reply."""


class Unreachable(Broken):
    """It has not had the request."""


class Message(NamedTuple):
    """A request."""

    method: str
    target: str  # its path and query, still quoted
    headers: Headers
    body: bytes

    @classmethod
    def of(cls, scope: Scope, body: bytes) -> "Message":
        target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        return cls(scope["method"], target.decode("latin-1"), _without(scope["headers"], _OF_THIS_REQUEST), body)


class Reply:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status, self.headers = response.status, _without(response.raw_headers, _OF_THIS_REPLY)
        self.is_sized = response.content_length is not None
        # Otherwise the connection's end is the body's, and one that is cut looks whole.
        self.is_delimited = self.is_sized or "transfer-encoding" in response.headers
        self.is_json = response.content_type == "application/json"
        self.is_events = response.content_type == "text/event-stream"
        self.read = response.content.readany  # what has come, once anything has; empty at the end
        self.whole = response.read

    async def begin(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status, "headers": self.headers})


class Client:
    """Keeps connections for reuse. Make and use it on one event loop."""

    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_S),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
        )

    @contextlib.asynccontextmanager
    async def ask(self, url: str, message: Message) -> AsyncIterator[Reply]:
        """Leaving before the reply's end closes the connection, which is how a server hears of a cancellation."""
        try:
            async with self._session.request(
                message.method,
                URL(url + message.target, encoded=True),
                headers=[(name.decode("latin-1"), value.decode(errors="replace")) for name, value in message.headers],
                data=message.body or None,
                allow_redirects=False,
            ) as response:
                yield Reply(response)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unreachable(str(error)) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise Broken(str(error) or type(error).__name__) from None

    async def relay(self, url: str, message: Message, send: Send) -> None:
        """Passes the reply on as it comes. Raises Broken if it never begins, and ConnectionError if it is cut."""
        begun = False
        try:
            async with self.ask(url, message) as reply:
                await reply.begin(send)
                begun = True
                while data := await reply.read():
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                await send({"type": "http.response.body"})
        except Broken as error:
            raise ConnectionError(f"the reply from {url} was cut: {error}") if begun else error from None

    async def close(self) -> None:
        await self._session.close()


def _without(headers: Iterable[tuple[bytes, bytes]], names: frozenset[bytes]) -> Headers:
    return [(lower, value) for name, value in headers if (lower := name.lower()) not in names]
