"""Requests from Python. They go to a front, as any client's do, and need no API key."""

import contextlib
import http.client
import ssl
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec

from muster.configs.wording import did_you_mean
from muster.errors import DeploymentError, RequestError
from muster.front.params import CALL_PATH, DEPLOYMENT_QUERY, Call, Params
from muster.launcher.api.keywords import SamplingKeywords
from muster.launcher.registry.client import Client
from muster.protocol.commands import AskAccess
from muster.protocol.sse import DONE, event_data

_DEFAULT_MAX_TOKENS = 16  # as in /v1/completions
_CONNECT_S = 10
_SILENCE_S = 24 * 3600  # the deployment keeps the deadlines of a request


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole completion, or in a stream what has been added since the last one."""

    text: str  # empty where the model has no tokenizer
    token_ids: list[int]
    finish_reason: Literal["stop", "length"] | None  # None while a stream goes on


class Caller:
    def __init__(self, client: Client) -> None:
        self._client, self._token = client, ""

    def whole(self, prompts: Sequence[Any], sampling: SamplingKeywords) -> list[Completion]:
        with self._post(prompts, sampling, stream=False) as response:
            return msgspec.json.decode(response.read(), type=list[Completion])

    def pieces(self, prompt: Any, sampling: SamplingKeywords) -> Iterator[Completion]:
        with self._post([prompt], sampling, stream=True) as response:
            for event in event_data(response):
                if event == DONE:
                    return
                if event.startswith(b'{"error"'):
                    raise _error(event, 500 if b"request_crashed_replica" in event else 503)
                yield msgspec.json.decode(event, type=Completion)
            raise ConnectionError("the stream was cut")

    @contextlib.contextmanager
    def _post(
        self, prompts: Sequence[Any], sampling: SamplingKeywords, *, stream: bool
    ) -> Iterator[http.client.HTTPResponse]:
        body, target = _body(prompts, sampling, stream), f"{CALL_PATH}?{DEPLOYMENT_QUERY}={self._client.record.name}"
        with contextlib.closing(self._connect()) as connection:
            try:
                connection.request("POST", target, body, {"Authorization": f"Bearer {self._token}"})
                with connection.getresponse() as response:
                    if response.status == http.client.NOT_FOUND:  # a shared port outlives it
                        self._check_runs()
                    if response.status != http.client.OK:
                        raise _error(response.read(), response.status)
                    yield response
            except (OSError, http.client.HTTPException) as error:
                raise RequestError(
                    f"the connection to the front broke: {error}", status=503, code="unavailable"
                ) from None

    def _connect(self) -> http.client.HTTPConnection:
        if not self._token and (answer := self._client.ask(AskAccess())) is not None:
            self._token = answer.token
        tried = []
        for url in self._urls():
            connection = _connection(url)
            try:
                connection.connect()
            except OSError as error:
                tried.append(f"{url} ({error.strerror or error})")
            else:
                connection.sock.settimeout(_SILENCE_S)
                return connection
        self._check_runs()
        raise DeploymentError(f"no front can be reached from here: {', '.join(tried)}. See --host")

    def _check_runs(self) -> None:
        if not self._client.still_runs():
            raise DeploymentError(f"the deployment {self._client.record.name} is closed")

    def _urls(self) -> Iterator[str]:
        if self._client.is_here:
            yield self._client.record.url
        yield from dict.fromkeys(front.url for front in self._client.status().fronts if front.url)


def _connection(url: str) -> http.client.HTTPConnection:
    if (parts := urlsplit(url)).scheme == "http":
        return http.client.HTTPConnection(parts.netloc, timeout=_CONNECT_S)
    # The certificate is for the name that clients use, and this is an address that the controller has given.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return http.client.HTTPSConnection(parts.netloc, timeout=_CONNECT_S, context=context)


def is_batch(prompt: object) -> bool:
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
        raise RequestError(f"a prompt is text or a list of token ids, not {type(prompt).__name__}", param="prompt")
    return not isinstance(prompt, str) and bool(prompt) and all(isinstance(each, Sequence) for each in prompt)


def _body(prompts: Sequence[Any], sampling: SamplingKeywords, stream: bool) -> bytes:
    known = SamplingKeywords.__optional_keys__
    for name in sampling.keys() - known:
        raise RequestError(f"{name} is not a sampling parameter{did_you_mean(name, known)}", param=name)
    values: dict[str, Any] = {"max_tokens": _DEFAULT_MAX_TOKENS, **sampling}
    (params := Params(**values)).check(vocab=None)
    try:
        return msgspec.json.encode(
            Call([each if isinstance(each, str) else list(each) for each in prompts], params, stream), enc_hook=_plain
        )
    except (TypeError, UnicodeError) as error:
        raise RequestError(f"a prompt is text or a list of token ids: {error}", param="prompt") from None


def _plain(value: object) -> object:
    """Such as NumPy's floats, and a range of ids."""
    if isinstance(value, float | Sequence):
        return float(value) if isinstance(value, float) else list(value)
    raise TypeError(f"it holds {value!r}")


def _error(body: bytes, status: int) -> RequestError:
    error = msgspec.json.decode(body)["error"]
    return RequestError(error["message"], status=status, param=error["param"], code=error["code"])
