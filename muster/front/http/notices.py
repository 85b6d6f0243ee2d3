"""Short pages for a person at a browser, where a program would get JSON."""

import html
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, Response
from starlette.types import Scope

_HEAD = '<!doctype html><html lang="en"><meta name="color-scheme" content="light dark"><title>muster</title>'
_HEADERS = {"Content-Security-Policy": "default-src 'none'", "Cache-Control": "no-store"}


def wants_page(scope: Scope) -> bool:
    return scope["path"] == "/" and "text/html" in Headers(scope=scope).get("accept", "")


def notice(text: str, status: int = 200, links: Mapping[str, str] | None = None) -> Response:
    """`links` gives the address of each label."""
    items = (f'<li><a href="{html.escape(url)}">{html.escape(label)}</a>' for label, url in (links or {}).items())
    return HTMLResponse(f"{_HEAD}<h1>muster</h1><p>{html.escape(text)}<ul>{''.join(items)}</ul>", status, _HEADERS)
