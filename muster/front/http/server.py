"""Listening for HTTP on an event loop that belongs to the caller."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Generator

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from muster.configs.server import ServerSettings
from muster.errors import DeploymentError
from muster.front.http.connections import Connections
from muster.front.http.unread import DiscardUnreadBody
from muster.system.network import BACKLOG, Address

MAX_HEAD_BYTES = 256 << 10
_KEEP_ALIVE_S = 75  # longer than clients keep an idle connection, so that they never reuse one as it closes
_START_TIMEOUT_S = 30
_CLOSE_TIMEOUT_S = 2
_LOOK_S = 0.1


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.accepting: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.accepting.set_result(None)


class HttpServer:
    """Serves `app` on a socket that listens, and closes that socket when it stops. `tls` may name a certificate."""

    def __init__(self, app: ASGIApp, sock: socket.socket, tls: ServerSettings | None = None) -> None:
        self._app, self._tls = app, tls or ServerSettings()
        self._socket, self._is_handing_over = sock, False
        self._running: tuple[_Uvicorn, asyncio.Task[None]] | None = None
        self.url = f"{self._tls.scheme}://{Address(*sock.getsockname()[:2])}"

    async def start(self) -> None:
        """Returns once connections are accepted."""
        config = uvicorn.Config(
            DiscardUnreadBody(self._serve),
            log_config=None,
            http=Connections().protocol(),
            interface="asgi3",
            lifespan="off",
            ws="none",
            h11_max_incomplete_event_size=MAX_HEAD_BYTES,
            server_header=False,
            access_log=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            ssl_certfile=self._tls.ssl_certfile,
            ssl_keyfile=self._tls.ssl_keyfile,
        )
        server = _Uvicorn(config)
        task = asyncio.create_task(server.serve([self._socket]))
        self._running = server, task
        await asyncio.wait([task, server.accepting], timeout=_START_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
        if not server.accepting.done():
            cause = task.exception() if task.done() else None
            await self.stop(0)
            raise DeploymentError(f"the HTTP server at {self.url} did not start: {cause or 'timed out'}") from cause

    def stop_accepting(self) -> None:
        """Its connections go on."""
        for listening in self._running[0].servers if self._running else ():
            listening.close()

    async def hand_over(self, timeout_s: float) -> None:
        """To another server on the same socket. Returns once each connection has had its last answer, or gone idle."""
        self.stop_accepting()
        self._is_handing_over = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while True:
                    await asyncio.sleep(_LOOK_S)  # first, since one that was just accepted is not listed yet
                    if not (self._running and self._running[0].server_state.connections):
                        return

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A connection that is closed while idle may have a request on its way, so its client is told instead."""

        def closing(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
            return send(message)

        await self._app(scope, receive, closing if self._is_handing_over else send)

    async def stop(self, timeout_s: float) -> None:
        """Gives open requests `timeout_s` to finish, then cuts their connections. Harmless if it is not running."""
        running, self._running = self._running, None
        if running:
            server, task = running
            server.should_exit = True
            await asyncio.wait([task], timeout=timeout_s)
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([task], timeout=_CLOSE_TIMEOUT_S)
            for unfinished in [task, *server.server_state.tasks]:
                unfinished.cancel()
        self._socket.close()
