"""One request's images. A template sees a random mark for each, so no text of a user's can pass for one."""

import re
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from muster.configs.geometry import Vision
from muster.errors import RequestError
from muster.front.http.turns import aside
from muster.front.images.urls import fetch, from_data_url
from muster.protocol.requests import Image

MAX_IMAGES = 64
MAX_IMAGE_TOKENS = 65536  # times the choices, since the pixels go to a replica with each
_DECODERS = ThreadPoolExecutor(2, "images")  # which bounds the memory of the images that are open at full size


class Viewing(NamedTuple):
    """How a model takes images."""

    sizes: Vision
    before: str  # what its template writes round an image's tokens
    after: str
    hosts: tuple[str, ...]
    most_bytes: int


class RequestImages:
    def __init__(self, viewing: Viewing) -> None:
        self._viewing, self._mark = viewing, uuid.uuid4().hex
        self._numbers: dict[str, int] = {}  # by URL
        self._shown: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._numbers)

    def show(self, url: str) -> str:
        """The text that stands for it in a message."""
        self._shown.append(url)
        number = self._numbers.setdefault(url, len(self._numbers))
        if number >= MAX_IMAGES:
            raise RequestError(f"a request may have {MAX_IMAGES} images", param="messages")
        return f"{self._viewing.before}{self._mark}{number:02}{self._viewing.after}"

    async def encode(
        self, prompt: str, choices: int, tokenize: Callable[[str], list[int]]
    ) -> tuple[list[int], tuple[Image, ...]]:
        """The ids of a rendered prompt, and the images that some of them stand for."""
        pieces, urls = re.split(rf"{self._mark}(\d\d)", prompt), list(self._numbers)
        ids, images, loaded, total = await aside(partial(tokenize, pieces[0]), unless=False), [], {}, 0
        for number, text in zip(map(int, pieces[1::2]), pieces[2::2], strict=True):
            if number not in loaded:
                loaded[number] = await self._load(urls[number])
            images.append(image := replace(loaded[number], start=len(ids)))
            if (total := total + image.tokens * choices) > MAX_IMAGE_TOKENS:
                message = f"a request's images, times n, may have {MAX_IMAGE_TOKENS:,} tokens; send fewer or smaller"
                raise RequestError(message, param="messages")
            ids += [self._viewing.sizes.token] * image.tokens + await aside(partial(tokenize, text), unless=False)
        return ids, tuple(images)

    async def _load(self, url: str) -> Image:
        viewing, is_inline = self._viewing, url[:5].lower() == "data:"

        def decode(fetched: bytes) -> Image:
            from muster.front.images.decoding import decoded  # most fronts never need Pillow

            return decoded(from_data_url(url) if is_inline else fetched, viewing.sizes)

        try:
            fetched = b"" if is_inline else await fetch(url, viewing.hosts, viewing.most_bytes)
            return await aside(partial(decode, fetched), unless=False, threads=_DECODERS)
        except RequestError as error:
            message = f"image {self._shown.index(url) + 1} cannot be read: {error}"
            raise RequestError(message, param="messages", code="invalid_image") from None
