"""The routes of the API."""

import contextlib
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Protocol

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from muster.configs.server import ServerSettings
from muster.errors import RequestError
from muster.front.backends.http.relayed import Relayed
from muster.front.generation import Served
from muster.front.http.auth import RequireKey
from muster.front.http.exchange import (
    ANTHROPIC_PATH,
    INTERNAL_ERROR,
    Attended,
    Exchange,
    Json,
    error_response,
    json_response,
)
from muster.front.keys.keyring import Keyring
from muster.front.keys.meter import Meter
from muster.front.params import CALL_PATH
from muster.front.routes import about
from muster.front.routes.anthropic import count_tokens, create_message
from muster.front.routes.chat import chat
from muster.front.routes.completions import complete
from muster.front.routes.generate import generate
from muster.front.routes.openai import check_model
from muster.front.routes.python import call
from muster.front.routes.responses import respond
from muster.front.routes.tokens import detokenize, tokenize

Handler = Callable[[Served, Exchange], Awaitable[None]]


class Catalog(Protocol):
    def attend(self, *, relayed: bool = False) -> AbstractAsyncContextManager[Served | Relayed]:
        """The model for one request. With `relayed`, one that another engine serves."""

    async def relays(self) -> bool: ...

    async def listed(self) -> Served | Relayed: ...


def build_app(
    catalog: Catalog, settings: ServerSettings, token: str, keyring: Keyring | None = None, meter: Meter | None = None
) -> Starlette:
    """A route that is added later may raise RequestError too, and is behind the API key like these."""
    app = Starlette()
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    app.add_middleware(RequireKey, keyring=keyring or Keyring(settings.api_key), token=token, meter=meter)
    if origins := settings.allowed_origins:  # around the key's check, since a browser's preflight has no key
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])

    def route(method: str, path: str, handle: Handler, max_body_bytes: int = settings.max_body_bytes) -> None:
        async def attend(exchange: Exchange) -> None:
            async with catalog.attend() as served:
                await (served.handle(exchange) if isinstance(served, Relayed) else handle(served, exchange))

        async def endpoint(_: Request) -> Response:
            return Attended(attend, max_body_bytes)

        app.add_route(path, endpoint, methods=[method])

    post, get = partial(route, "POST"), partial(route, "GET")
    post("/v1/completions", complete)
    post("/v1/chat/completions", chat)
    post("/v1/responses", respond)
    post(ANTHROPIC_PATH, create_message)
    post(f"{ANTHROPIC_PATH}/count_tokens", count_tokens)
    post("/generate", generate)
    for prefix in ("", "/v1"):
        post(f"{prefix}/tokenize", tokenize)
        post(f"{prefix}/detokenize", detokenize)
    get("/tokenizer_info", about.tokenizer_info)
    get("/health_generate", about.health_generate)
    post(CALL_PATH, call, sys.maxsize)
    created = int(time.time())

    async def relay(exchange: Exchange) -> None:
        async with catalog.attend(relayed=True) as served:
            assert isinstance(served, Relayed)
            await served.handle(exchange)

    async def unknown_route(scope: Scope, receive: Receive, send: Send) -> None:
        if not await catalog.relays():
            raise HTTPException(404)
        await Attended(relay, settings.max_body_bytes)(scope, receive, send)

    app.router.default = unknown_route

    def describe(served: Served | Relayed, name: str) -> Json:
        model: Json = {"id": name, "object": "model", "created": created, "owned_by": "muster"}
        if isinstance(served, Served):
            with contextlib.suppress(RequestError):  # not known until the ranks are up
                model["max_model_len"] = served.generator.engine.max_request_tokens
        return model

    async def list_models(_: Request) -> Response:
        if isinstance(served := await catalog.listed(), Relayed) and served.lists_itself:
            return Attended(relay, settings.max_body_bytes)
        return json_response({"object": "list", "data": [describe(served, name) for name in served.names]})

    async def get_model(request: Request) -> Response:
        if isinstance(served := await catalog.listed(), Relayed) and served.lists_itself:
            return Attended(relay, settings.max_body_bytes)
        check_model(name := request.path_params["name"], served.names)
        return json_response(describe(served, name if name in served.names else served.names[0]))

    app.add_route("/v1/models", list_models)
    app.add_route("/v1/models/{name:path}", get_model)
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, RequestError):
        return error_response(error, path)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {path}"
        if error.status_code == 404:
            message += "; this server has /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, "
            message += "/v1/models and /generate"
        return error_response(RequestError(message, status=error.status_code), path, error.headers)
    # Starlette raises the error again, on which uvicorn logs it and closes the connection.
    return error_response(RequestError(INTERNAL_ERROR, status=500), path, {"Connection": "close"})
