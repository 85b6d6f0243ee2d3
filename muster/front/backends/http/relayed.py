"""One request to another engine, from the router's queue to its last byte, on as many replicas as that takes."""

import asyncio
import contextlib
import re
from dataclasses import dataclass

import msgspec

from muster.errors import RequestError
from muster.front.backends.http.admin import is_admin, only_tokenizes
from muster.front.backends.http.apart import kept_apart
from muster.front.backends.http.client import Broken, Message, Reply, Unreachable
from muster.front.backends.http.engines import FAILED, SHUN_S, Engines
from muster.front.backends.http.request import RelayedRequest
from muster.front.backends.http.resume import Diverged, resumable
from muster.front.http.connections import WRITE_CHUNK
from muster.front.http.exchange import Exchange, Json, error_body
from muster.front.keys.call import calling_key
from muster.front.params import CALL_PATH
from muster.front.router.router import unfinished
from muster.front.router.work import Link
from muster.protocol.fronts import Model
from muster.protocol.keys import OWN_KEY

_UNREACHABLE_S = 60
_HEALTH_S = 2
_DONE = re.compile(rb"^data: ?\[DONE\]", re.MULTILINE)
_REASON = re.compile(rb'"finish_reason": ?["{]')
_NO_CHOICE = re.compile(rb'"choices": ?\[\]|\{"error"')
_ENDS_WITH_A_REASON = ("/completions", "/generate")


@dataclass(frozen=True)
class Relayed:
    """A model that another engine serves."""

    model: Model
    engines: Engines

    @property
    def names(self) -> tuple[str, ...]:
        return self.model.names

    @property
    def lists_itself(self) -> bool:
        """Whether /v1/models is the engine's. A command is not told its name, and a list must not wait for a start."""
        links = self.engines.router.links.values()
        is_told = self.model.workload.engine != "command"
        return not self.names or (is_told and any(link.route.model == self.model.number for link in links))

    async def handle(self, exchange: Exchange) -> None:
        if (path := exchange.scope["path"]) == CALL_PATH:
            raise RequestError("generate and stream are for muster's own engine; use an OpenAI client with this one")
        if not self.model.workload.relay_admin_routes and is_admin(path):
            message = f"{path[:200]} controls the engine, and is relayed only with --relay-admin-routes"
            raise RequestError(message, status=403, code="admin_route")
        await _Relay(self.model, self.engines, exchange).run()


class _Relay:
    def __init__(self, model: Model, engines: Engines, exchange: Exchange) -> None:
        self._engines, self._client, self._router, self._send = engines, engines.client, engines.router, exchange.send
        self._path, self._message = exchange.scope["path"], Message.of(exchange.scope, exchange.body)
        self._write_chunk, self._health_path = exchange.scope["state"][WRITE_CHUNK], model.workload.health_path
        self._is_work = self._message.method == "POST" and not only_tokenizes(self._path)  # a hung engine does none
        if (key := calling_key()) is not OWN_KEY:
            self._message = kept_apart(self._message, self._path, key, model.workload.engine)
        self._resumable = resumable(model.workload.engine, self._path, self._message.body)
        if self._resumable is not None and self._resumable.is_changed:
            self._message = self._with_body(self._resumable.body)
        self._request = RelayedRequest(model.number, exchange.body, self._router.clock(), key)
        self._begun: Reply | None = None  # the reply whose head the client has
        self._unsent = b""  # counted as the client's, but still waiting for it to read on
        self._last = b""  # the latest events
        self._unwell: set[Link] = set()  # each counts as one loss, however often it is tried

    async def run(self) -> None:
        self._router.admit([self._request])
        try:
            last = await self._see_through()
            if isinstance(last, tuple) and last[0].status >= 400:
                self._router.fail(self._request, RequestError("The engine refused it.", status=last[0].status))
            self._router.close(self._request, finished=True)
        except RequestError as error:
            self._router.fail(self._request, error)
            if self._begun is None:
                raise
            last = self._failure(error)
        finally:
            self._router.close(self._request)
        if isinstance(last, tuple):
            await last[0].begin(self._send)
        await self._send({"type": "http.response.body", "body": last[1] if isinstance(last, tuple) else last})

    async def _see_through(self) -> tuple[Reply, bytes] | bytes:
        """Returns what is left to send: a whole reply, or the end of one that has begun."""
        request, refusals = self._request, 0
        while True:
            cause, unwell = FAILED, set(self._unwell)  # before this try
            try:
                async with request.on_a_replica() as link:
                    return await self._try(link)
            except TimeoutError:
                pass
            except Broken as error:
                is_refused = isinstance(error, Unreachable) or link in unwell
                cause = f"the connection to its replica broke ({error})"
                self._engines.shun(request, link, None if is_refused else cause)
                if is_refused:
                    refusals += 1
            except Diverged:
                raise unfinished("its replica has failed, and the next did not take up its tokens") from None
            if _DONE.search(self._last):
                return self._unsent
            if self._resumable and _REASON.search(self._last):  # of its only choice
                return self._unsent + b"data: [DONE]\n\n"
            if request.error is not None:
                raise request.error
            if self._begun is not None and not (self._resumable and self._resumable.can_go_on):
                raise unfinished(f"{cause}, and this stream cannot be continued on another")
            if refusals > _UNREACHABLE_S / SHUN_S:
                raise unfinished(f"{cause}, on the last of {refusals} tries")

    async def _try(self, link: Link) -> tuple[Reply, bytes] | bytes:
        url, message = link.route.inbox.url, self._message
        if self._begun is not None:
            assert self._resumable is not None
            await self._flush()
            path, body = await self._resumable.rest(lambda body: self._tokenize(url, body))
            message = self._with_body(body)._replace(target=path)
        async with self._client.ask(url, message) as reply:
            if reply.status >= 500:
                await self._check_health(link)
            if reply.is_events and reply.status == 200 and not reply.is_sized:
                return await self._pass_events(link, reply)
            if self._begun is not None:
                raise Diverged
            if reply.is_sized or reply.is_json:
                return reply, await self._read_whole(link, reply)
            while data := await reply.read():
                await self._pass(reply, data)
                self._advance(link)
            return b"" if self._begun else (reply, b"")

    async def _read_whole(self, link: Link, reply: Reply) -> bytes:
        body = await reply.whole()
        if not reply.is_delimited and not body.rstrip().endswith((b"}", b"]")) and self._message.method == "POST":
            raise Broken("its reply was cut")
        if reply.status == 200:
            self._advance(link)
            self._engines.account(self._request, body)
        return body

    async def _pass_events(self, link: Link, reply: Reply) -> tuple[Reply, bytes] | bytes:
        """Whole events only, so that another replica's, or an error, can follow them."""
        partial, usage, is_first = b"", b"", True
        while data := await reply.read():
            data, partial = _whole_events(partial + data)
            if not data:
                continue
            if b'{"error"' in data:
                await self._check_health(link)
            if count := data.count(b"data:") - data.count(b"[DONE]"):
                self._engines.count_events(self._request, link, count)
                if not is_first:  # some servers open a stream before they work on it
                    self._advance(link)
                is_first = False
            self._last = data
            if self._resumable and not (data := self._resumable.follow(data)):
                continue
            if (at := data.rfind(b'_tokens":')) >= 0:
                usage = data[data.rfind(b"\n", 0, at) + 1 :]
            await self._pass(reply, data)
        looks_whole = reply.is_delimited or any(end.search(self._last) for end in (_DONE, _REASON, _NO_CHOICE))
        if not looks_whole and self._path.endswith(_ENDS_WITH_A_REASON):
            raise Broken("its stream was cut")
        self._engines.account(self._request, usage)
        return partial if self._begun else (reply, partial)

    async def _pass(self, reply: Reply, data: bytes) -> None:
        """The head goes out with the first bytes, since until then the request can simply be sent again."""
        if self._begun is None:
            await reply.begin(self._send)
            self._begun = reply
        if not self._write_chunk(data):
            self._unsent = data
            await self._flush()

    async def _flush(self) -> None:
        if self._unsent:
            await self._send({"type": "http.response.body", "body": self._unsent, "more_body": True})
            self._unsent = b""

    async def _check_health(self, link: Link) -> None:
        """An engine that is dying answers every request with an error, which is then not the request's own."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEALTH_S):
                async with self._client.ask(link.route.inbox.url, Message("GET", self._health_path, [], b"")) as reply:
                    await reply.whole()
            if reply.status != 200:
                self._unwell.add(link)
                raise Broken(f"{self._health_path} gives status {reply.status}")

    def _advance(self, link: Link) -> None:
        if self._is_work:
            self._engines.advances[link.route.start.replica] += 1

    async def _tokenize(self, url: str, body: Json) -> Json:
        async with self._client.ask(url, self._with_body(body)._replace(target="/tokenize")) as reply:
            with contextlib.suppress(msgspec.DecodeError):
                return msgspec.json.decode(await reply.whole(), type=Json)
        return {}

    def _with_body(self, body: Json) -> Message:
        return self._message._replace(body=msgspec.json.encode(body))

    def _failure(self, error: RequestError) -> bytes:
        if not (self._begun and self._begun.is_events):
            raise ConnectionError(str(error))  # the only way left to tell the client
        named = b"" if self._path.endswith(_ENDS_WITH_A_REASON) else b"event: error\n"
        body = msgspec.json.encode(error_body(error, self._path))
        return b"%b%bdata: %b\n\ndata: [DONE]\n\n" % (self._unsent, named, body)


def _whole_events(data: bytes) -> tuple[bytes, bytes]:
    """And the beginning of the next."""
    if data.endswith(b"\n\n"):
        return data, b""
    end = max((at + len(gap) for gap in (b"\n\n", b"\n\r\n") if (at := data.rfind(gap)) >= 0), default=0)
    return data[:end], data[end:]
