"""The HTTP routes that tell how a deployment is doing."""

import base64
import hashlib
import re
from importlib import resources

import msgspec
from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from muster.launcher.front.front import Front
from muster.launcher.front.metrics import exposition


def health_routes(front: Front) -> APIRouter:
    router = APIRouter()

    page = resources.files("muster.launcher.front").joinpath("status_page.html").read_bytes()
    page_headers = {"Content-Security-Policy": _policy(page), "Cache-Control": "no-cache"}

    @router.api_route("/", methods=["GET", "HEAD"])
    async def status_page() -> Response:
        return Response(page, headers=page_headers, media_type="text/html")

    @router.api_route("/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        return _json({"live": True})

    @router.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        body = front.health()
        return _json(body, 200 if body["state"] in ("serving", "degraded") else 503)

    @router.get("/status")
    async def status() -> Response:
        return _json((await front.snapshot())[0])

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(exposition(*await front.snapshot()), media_type=CONTENT_TYPE_LATEST)

    return router


def _policy(page: bytes) -> str:
    """Lets the page run its own script and style and ask for /status, and nothing else."""
    allowed = [
        f"{tag.decode()}-src 'sha256-{base64.b64encode(hashlib.sha256(code).digest()).decode()}'"
        for tag, code in re.findall(rb"<(script|style)>(.*?)</\1>", page, re.DOTALL)
    ]
    return "; ".join(["default-src 'none'", "connect-src 'self'", "img-src data:", *allowed])


def _json(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, {"Cache-Control": "no-store"}, "application/json")
