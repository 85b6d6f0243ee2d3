"""The HTTP routes that tell how a deployment is doing."""

import asyncio
import base64
import hashlib
import re
from importlib import resources

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from muster.front.front import Front
from muster.front.metrics import exposition


def health_routes(front: Front) -> list[Route]:
    page = resources.files("muster.front").joinpath("status_page.html").read_bytes()
    page_headers = {"Content-Security-Policy": _policy(page), "Cache-Control": "no-cache"}

    async def status_page(_: Request) -> Response:
        return Response(page, headers=page_headers, media_type="text/html")

    async def live(_: Request) -> Response:
        return _json({"live": True})

    async def health(_: Request) -> Response:
        is_healthy, body = front.health()
        return _json(body, 200 if is_healthy else 503)

    async def status(_: Request) -> Response:
        return _json((await front.snapshot())[0])

    async def metrics(_: Request) -> Response:
        text = await asyncio.to_thread(exposition, *await front.snapshot(), front.usage)  # long, with many keys
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    handlers = {"/": status_page, "/live": live, "/health": health, "/status": status, "/metrics": metrics}
    return [Route(path, handle) for path, handle in handlers.items()]


def _policy(page: bytes) -> str:
    """Lets the page run its own script and style and ask for /status, and nothing else."""
    allowed = [
        f"{tag.decode()}-src 'sha256-{base64.b64encode(hashlib.sha256(code).digest()).decode()}'"
        for tag, code in re.findall(rb"<(script|style)>(.*?)</\1>", page, re.DOTALL)
    ]
    return "; ".join(["default-src 'none'", "connect-src 'self'", "img-src data:", *allowed])


def _json(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, {"Cache-Control": "no-store"}, "application/json")
