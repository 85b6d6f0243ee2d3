"""Who may ask for what."""

import base64
import hmac
import re

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from muster.errors import RequestError
from muster.front.http.exchange import error_response
from muster.front.http.notices import notice, wants_page
from muster.front.keys.call import CALL
from muster.front.keys.keyring import Keyring
from muster.front.keys.meter import Meter
from muster.front.params import CALL_PATH
from muster.protocol.keys import OWN_KEY, Key, digest_of

OPEN_PATHS = frozenset({"/health", "/live"})  # probes carry no key
_INFERENCE = re.compile(
    r"/v1/(completions|chat/completions|responses|messages|messages/count_tokens|models(/(?!.*\.\.).+)?)"
    r"|/generate|/tokenizer_info|(/v1)?/(de)?tokenize"
    r"|/v1/(embeddings|audio/(transcriptions|translations))|(/v1)?/(rerank|score|classify)"  # of other engines
)


class RequireKey:
    """Middleware, so that it covers every route, whenever it was added. `token` is the Python API's."""

    def __init__(self, app: ASGIApp, keyring: Keyring, token: str, meter: Meter | None) -> None:
        self._app, self._keyring, self._token, self._meter = app, keyring, digest_of(token), meter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] not in OPEN_PATHS:
                await self._admit(scope)
        except RequestError as error:
            await _refusal(scope, error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _admit(self, scope: Scope) -> None:
        path, key = scope["path"], await self._key_of(scope)
        if (call := CALL.get()) is not None:
            call.key, call.is_anonymous = key, key is OWN_KEY and not self._keyring.has_own
        if key is not OWN_KEY and not _INFERENCE.fullmatch(path):
            message = f"the key {key.name} is for inference alone; {path[:200]} needs the deployment's own key"
            raise RequestError(message, status=403, code="admin_route")
        if call is not None and self._meter is not None and scope["method"] == "POST":
            await self._meter.begin(call, key)

    async def _key_of(self, scope: Scope) -> Key:
        secret = _secret_in(dict(scope["headers"])).decode(errors="replace")
        if scope["path"] == CALL_PATH:
            # Digests have one length, so the time taken does not give the token's away.
            key = OWN_KEY if hmac.compare_digest(digest_of(secret), self._token) else None
        else:
            key = await self._keyring.find(secret)
        if key is None:
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise RequestError(message, status=401, code="invalid_api_key")
        return key


def _secret_in(headers: dict[bytes, bytes]) -> bytes:
    """Empty if there is none. HTTP Basic is there for browsers."""
    anthropics = b"Bearer " + headers.get(b"x-api-key", b"")
    scheme, _, given = headers.get(b"authorization", anthropics).partition(b" ")
    if scheme.lower() == b"basic":
        try:
            return base64.b64decode(given.strip(), validate=True).partition(b":")[2]
        except ValueError:
            return b""
    return given if scheme.lower() == b"bearer" else b""


def _refusal(scope: Scope, error: RequestError) -> Response:
    if wants_page(scope) and error.status in (401, 403):
        response = notice("This page needs the API key. Reload it, and give the key as the password.", 401)
    else:
        response = error_response(error, scope["path"])
    # The status page polls with this header, since a browser would open its prompt at every challenge.
    if response.status_code == 401 and b"x-requested-with" not in dict(scope["headers"]):
        response.headers["WWW-Authenticate"] = 'Basic realm="muster", charset="UTF-8"'
    return response
