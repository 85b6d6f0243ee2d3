"""The routes of the API, as an application that the controller adds its own to."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from muster.configs.server import ServerSettings
from muster.errors import ConfigError, RequestError
from muster.launcher.front.auth import RequireKey
from muster.launcher.front.exchange import INTERNAL_ERROR, Attended, Exchange, Json, error_response, json_response
from muster.launcher.front.generation import Generator
from muster.launcher.front.routes.chat import chat
from muster.launcher.front.routes.completions import complete
from muster.launcher.front.routes.generate import generate
from muster.launcher.front.routes.openai import check_model


def build_app(generator: Generator, settings: ServerSettings, model_name: str) -> FastAPI:
    """A route that is added later may raise RequestError too, and is behind the API key like these."""
    app = FastAPI(openapi_url=None, docs_url=None, redoc_url=None)
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    if settings.api_key is not None:
        if not settings.api_key.strip():
            raise ConfigError("--api-key is empty; give a key, or leave the flag out to serve without one")
        app.add_middleware(RequireKey, key=settings.api_key.strip())

    def post(path: str, handle: Callable[[Exchange], Awaitable[None]]) -> None:
        async def endpoint(_: Request) -> Response:
            return Attended(handle, settings.max_body_bytes)

        app.add_route(path, endpoint, methods=["POST"])

    names = tuple(dict.fromkeys((model_name, *settings.served_model_aliases)))
    post("/v1/completions", partial(complete, generator, names))
    post("/v1/chat/completions", partial(chat, generator, names))
    post("/generate", partial(generate, generator))
    created = int(time.time())

    def describe(name: str) -> Json:
        model: Json = {"id": name, "object": "model", "created": created, "owned_by": "muster"}
        with contextlib.suppress(RequestError):  # not known until the ranks are up
            model["max_model_len"] = generator.engine.max_request_tokens
        return model

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(map(describe, names))})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        check_model(name, names)
        return json_response(describe(name if name in names else model_name))

    return app


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return error_response(error)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        if error.status_code == 404:
            message += "; this server has /v1/chat/completions, /v1/completions, /v1/models and /generate"
        return error_response(RequestError(message, status=error.status_code), error.headers)
    # Starlette raises the error again, on which uvicorn logs it and closes the connection.
    return error_response(RequestError(INTERNAL_ERROR, status=500), {"Connection": "close"})
