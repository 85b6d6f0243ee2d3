"""The API key."""

import base64
import hashlib
import hmac

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from muster.errors import RequestError
from muster.front.http.exchange import error_response
from muster.front.http.notices import notice, wants_page
from muster.front.params import CALL_PATH

OPEN_PATHS = frozenset({"/health", "/live"})  # probes carry no key


class RequireKey:
    """Middleware, so that it covers every route, whenever it was added. HTTP Basic is there for browsers."""

    def __init__(self, app: ASGIApp, key: str | None, token: str) -> None:
        self._app = app
        self._key, self._token = key and _digest(key), _digest(token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path")
        wanted = self._token if path == CALL_PATH else self._key
        if path in OPEN_PATHS or not wanted or self._admits(scope, wanted):
            await self._app(scope, receive, send)
        else:
            await _refusal(scope)(scope, receive, send)

    def _admits(self, scope: Scope, digest: bytes) -> bool:
        headers = dict(scope["headers"])
        anthropics = b"Bearer " + headers.get(b"x-api-key", b"")
        scheme, _, given = headers.get(b"authorization", anthropics).partition(b" ")
        given = given.strip()
        if scheme.lower() == b"basic":
            try:
                given = base64.b64decode(given, validate=True).partition(b":")[2]
            except ValueError:
                return False
        elif scheme.lower() != b"bearer":
            return False
        # Digests have one length, so the time taken does not give the key's away.
        return hmac.compare_digest(hashlib.sha256(given).digest(), digest)


def _refusal(scope: Scope) -> Response:
    if wants_page(scope):
        response = notice("This page needs the API key. Reload it, and give the key as the password.", 401)
    else:
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        response = error_response(RequestError(message, status=401, code="invalid_api_key"), scope["path"])
    # The status page polls with this header, since a browser would open its prompt at every challenge.
    if b"x-requested-with" not in dict(scope["headers"]):
        response.headers["WWW-Authenticate"] = 'Basic realm="muster", charset="UTF-8"'
    return response


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
