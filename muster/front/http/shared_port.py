"""A port that several deployments share. Any of their fronts takes a request, and passes it on unless it is its own.

Each front also has a private port, at which it serves its own deployment alone. Keys are checked there.
"""

import asyncio
import contextlib
import random
import socket
import time
from typing import Any, NamedTuple
from urllib.parse import urlencode

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.types import Message as Event
from yarl import URL

from muster.configs.server import ServerSettings
from muster.configs.wording import listed, quoted
from muster.errors import RequestError
from muster.front.backends.http.client import Broken, Client, Message, Unreachable
from muster.front.http.exchange import Attended, Exchange, error_response, json_response, receive_body
from muster.front.http.notices import notice, wants_page
from muster.front.http.server import HttpServer
from muster.front.metrics import joined
from muster.front.params import DEPLOYMENT_QUERY
from muster.front.routes.bodies import named_model
from muster.front.routes.openai import ANY_MODEL, not_served
from muster.protocol.records import Sibling
from muster.system.network import bind, duplicate, is_loopback, is_wildcard

_MODELS = "/v1/models"
_RESTART_S = 30  # that a request waits for a sibling's front
_AGAIN_S = 0.1
_ANSWER_S = 3


class _Answer(NamedTuple):
    deployment: str
    status: int
    headers: dict[str, str]
    body: bytes

    def response(self) -> Response:
        return Response(self.body, self.status, self.headers)


class _Listing(msgspec.Struct):
    data: list[dict[str, Any]]


class SharedPort:
    """In place of an `HttpServer`. Make and use it on one event loop."""

    def __init__(self, app: ASGIApp, listener: socket.socket, tls: ServerSettings) -> None:
        self._app, self._listener, self._tls, self._client = app, listener, tls, Client()
        private = bind(listener.getsockname()[0], 0)
        self.private_port: int = private.getsockname()[1]
        self._servers = [HttpServer(app, private)]
        self._members: tuple[Sibling, ...] = ()  # this deployment first
        self._changed = asyncio.Event()
        self._accepting: asyncio.Task[None] | None = None
        self.passing_on = 0  # requests that are, or may turn out to be, a sibling's

    async def start(self) -> None:
        await self._servers[0].start()
        self._accepting = asyncio.create_task(self._accept())

    async def stop(self, timeout_s: float) -> None:
        if self._accepting is not None:
            self._accepting.cancel()
        await asyncio.gather(*(server.stop(timeout_s) for server in self._servers))
        await self._client.close()

    async def hand_over(self, timeout_s: float) -> None:
        """Its private port stays open a little longer, until its siblings have learnt of the next."""
        if self._accepting is not None:
            self._accepting.cancel()
        await asyncio.gather(*(server.hand_over(timeout_s) for server in self._servers[1:]), asyncio.sleep(_ANSWER_S))
        await self._servers[0].hand_over(timeout_s)

    def follow(self, members: tuple[Sibling, ...]) -> None:
        self._members = members
        self._changed.set()

    async def _accept(self) -> None:
        """A deployment that is starting or stopping leaves new connections to one on this node that serves."""
        server = None
        while await self._changed.wait():
            self._changed.clear()
            if not self._members:
                continue
            own, *others = self._members
            wanted = own.serves or not any(each.serves and socket.gethostname() in dict(each.fronts) for each in others)
            if wanted and server is None:
                self._servers.append(server := HttpServer(self._dispatch, duplicate(self._listener), self._tls))
                await server.start()
            elif server is not None and not wanted:
                server.stop_accepting()
                server = None

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.passing_on += 1
        try:
            request, limit = Request(scope, receive), max(each.max_body_bytes for each in self._members)
            body = await receive_body(request, limit)
            receive = _replayed(body, receive)
            if isinstance(chosen := await self._choose(request, body), Response):
                await chosen(scope, receive, send)
                return
            if chosen != self._members[0].name:
                await Attended(lambda exchange: self._pass_on(chosen, exchange), limit)(scope, receive, send)
                return
        except RequestError as error:
            refusal = notice(str(error), error.status) if wants_page(scope) else error_response(error, scope["path"])
            await refusal(scope, receive, send)
            return
        except ClientDisconnect:
            return
        finally:
            self.passing_on -= 1
        await self._app(scope, receive, send)

    async def _choose(self, request: Request, body: bytes) -> str | Response:
        """The deployment that is to answer, or the port's own answer."""
        members, path = self._members, request.scope["path"]
        own, is_alone = members[0], len(members) == 1
        if (name := request.query_params.get(DEPLOYMENT_QUERY)) is not None:
            return self._member(name).name
        model = path.removeprefix(f"{_MODELS}/") if path.startswith(f"{_MODELS}/") else named_model(body)
        if model not in ANY_MODEL or any(model in each.models for each in members):
            if owners := [each for each in members if model in each.models]:  # several, where a name has moved
                return min(owners, key=lambda each: (not each.serves, model in each.former, each.name)).name
            if is_alone and not own.models:  # only its engine knows
                return own.name
        elif is_alone or path == "/live":
            return own.name
        elif path == "/health":
            answers = await self._ask_all(request, path)
            return min(answers, key=lambda answer: answer.status).response()
        answers = await self._ask_all(request, path if path in ("/", "/metrics") else _MODELS)
        if all(answer.status != 200 for answer in answers):
            return min(answers, key=lambda answer: answer.status).response()  # a refused key before an outage
        if path == "/metrics":
            scraped = {answer.deployment: answer.body for answer in answers if answer.status == 200}
            unanswered = len(members) - sum(answer.status < 500 for answer in answers)
            return Response(await asyncio.to_thread(joined, scraped, unanswered), media_type=CONTENT_TYPE_LATEST)
        if path == "/":
            admitting = sorted(answer.deployment for answer in answers if answer.status == 200)
            return notice(
                f"Several deployments share this port. For one with another key, add ?{DEPLOYMENT_QUERY}=NAME.",
                links={name: f"?{urlencode({DEPLOYMENT_QUERY: name})}" for name in admitting},
            )
        models = {each["id"]: each for answer in answers for each in _models_in(answer)}
        names = tuple(sorted(models))
        if path == _MODELS:
            return json_response({"object": "list", "data": [models[name] for name in names]})
        if model not in ANY_MODEL:
            raise not_served(model, names)
        raise RequestError(
            f"several deployments share this port. Name a `model` in a JSON body, one of {listed(names, 50)}; or "
            f"add ?{DEPLOYMENT_QUERY}=NAME to the URL",
            param="model",
        )

    def _member(self, name: str) -> Sibling:
        for member in self._members:
            if member.name == name:
                return member
        raise RequestError(f"no deployment named {quoted(name)} is on this port", status=404, code="model_not_found")

    async def _pass_on(self, name: str, exchange: Exchange) -> None:
        async def send(event: Event) -> None:
            if event["type"] == "http.response.start":  # so the client's connections end up at the right front
                event["headers"] = [*event["headers"], (b"connection", b"close")]
            await exchange.send(event)

        message, deadline = Message.of(exchange.scope, exchange.body), time.monotonic() + _RESTART_S
        try:
            while time.monotonic() < deadline:
                for url in _urls(self._member(name)):
                    with contextlib.suppress(Unreachable):
                        return await self._client.relay(url, message, send)
                await asyncio.sleep(_AGAIN_S)
            trouble = f"has not been reached in {_RESTART_S} s"
        except Broken:
            trouble = "was lost before it answered"
        except ConnectionError:  # a reply that is left unfinished has its connection closed
            return None
        raise RequestError(f"the front of {name} {trouble}", status=503, code="unavailable")

    async def _ask_all(self, request: Request, path: str) -> list[_Answer]:
        """With the request's key. Those that do not answer are left out."""
        message = Message.of(request.scope, b"")._replace(method="GET", target=path)

        async def ask(member: str, urls: list[str]) -> _Answer | None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ANSWER_S):
                    for url in urls:
                        with contextlib.suppress(Broken):
                            async with self._client.ask(url, message) as reply:
                                headers = {name.decode(): value.decode("latin-1") for name, value in reply.headers}
                                return _Answer(member, reply.status, headers, await reply.whole())
            return None

        own, *others = self._members
        asked = [ask(own.name, [self._servers[0].url]), *(ask(each.name, _urls(each)) for each in others)]
        if answers := list(filter(None, await asyncio.gather(*asked))):
            return answers
        raise RequestError("no deployment on this port serves yet", status=503, code="unavailable")


def _urls(member: Sibling) -> list[str]:
    """Those on this node first. Another node's loopback address would lead somewhere else."""
    here, elsewhere = [], []
    for node, url in random.sample(member.fronts, len(member.fronts)):
        if node == socket.gethostname():
            here.append(url)
        elif not (is_loopback(host := URL(url).host or "") or is_wildcard(host)):
            elsewhere.append(url)
    return here + elsewhere


def _models_in(answer: _Answer) -> list[dict[str, Any]]:
    """Another engine may answer anything."""
    with contextlib.suppress(msgspec.DecodeError):
        if answer.status == 200:
            listing = msgspec.json.decode(answer.body, type=_Listing)
            return [each for each in listing.data if isinstance(each.get("id"), str)]
    return []


def _replayed(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def again() -> Event:
        return unread.pop() if unread else await receive()

    return again
