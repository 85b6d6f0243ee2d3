"""The bytes behind an image's URL."""

import asyncio
import base64
import string
from collections.abc import Collection
from urllib.parse import quote, unquote

import aiohttp
from yarl import URL

from muster.errors import RequestError

_FETCH_S = 10
_MOST_REDIRECTS = 3


def from_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise RequestError("a data URL must begin like data:image/png;base64,")
    try:
        return base64.urlsafe_b64decode(unquote(data) + "==")  # which also takes the usual alphabet, and line ends
    except ValueError as error:
        raise RequestError(f"its base64 is damaged ({error})") from None


async def fetch(url: str, hosts: Collection[str], most_bytes: int) -> bytes:
    """A redirect too must lead to one of `hosts`."""
    try:
        async with asyncio.timeout(_FETCH_S), aiohttp.ClientSession(auto_decompress=False) as session:
            target = _as_written(url)
            for _ in range(1 + _MOST_REDIRECTS):
                _check(target, hosts)
                async with session.get(target, allow_redirects=False, headers={"Accept-Encoding": "identity"}) as reply:
                    if 300 <= reply.status < 400 and "Location" in reply.headers:
                        target = target.join(_as_written(reply.headers["Location"]))
                    else:
                        return await _body(reply, most_bytes)
    except TimeoutError:
        raise RequestError(f"it did not arrive within {_FETCH_S} s") from None
    except RequestError:
        raise
    except (aiohttp.ClientError, ValueError) as error:
        raise RequestError(f"it could not be fetched ({str(error)[:200]})") from None
    raise RequestError(f"it is redirected more than {_MOST_REDIRECTS} times")


def _as_written(url: str) -> URL:
    """A signature may cover its escapes."""
    return URL(quote(url, string.punctuation), encoded=True)


def _check(url: URL, hosts: Collection[str]) -> None:
    if url.scheme not in ("http", "https"):
        raise RequestError("its URL must begin with data:, http: or https:")
    if (host := (url.host or "").lower()) not in map(str.lower, hosts):
        raise RequestError(f"the host {host[:100]!r} is not among --allowed-media-domains; send a data URL")


async def _body(reply: aiohttp.ClientResponse, most_bytes: int) -> bytes:
    if reply.status != 200:
        raise RequestError(f"its server answered {reply.status}")
    data = bytearray()
    async for part in reply.content.iter_any():
        data += part
        if len(data) > most_bytes:
            raise RequestError(f"it is larger than {most_bytes:,} bytes (--max-body-bytes)")
    return bytes(data)
