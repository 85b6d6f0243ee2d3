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
from muster.front.images.budget import front_budget
from muster.front.images.urls import fetch, from_data_url
from muster.protocol.requests import Image

MAX_IMAGES = 64
MAX_IMAGE_TOKENS = 65536  # times the choices, since the pixels go to a replica with each
_DECODERS = ThreadPoolExecutor(2, "images")  # which bounds the memory of the images that are open at full size


def left_out(what: str, why: str) -> str:
    """What the model reads in place of a part of a message."""
    return f"[{what} left out: {why}]"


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
        self._required: set[str] = set()
        self._held_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._numbers)

    def show(self, url: str, required: bool) -> str:
        """The text that stands for it in a message. Unless it is `required`, it is left out if it cannot be read."""
        self._shown.append(url)
        if required:
            self._required.add(url)
        number = self._numbers.setdefault(url, len(self._numbers))
        if number >= MAX_IMAGES:
            raise _too_many(f"a request may have {MAX_IMAGES} images")
        return f"{self._mark}{number:02}"

    async def encode(
        self, prompt: str, choices: int, tokenize: Callable[[str], list[int]]
    ) -> tuple[list[int], tuple[Image, ...]]:
        """The ids of a rendered prompt, and the images that some of them stand for. They count until `release`."""
        viewing, urls = self._viewing, list(self._numbers)
        text, *pieces = re.split(rf"{self._mark}(\d\d)", prompt)
        ids, images, loaded, total = list[int](), [], dict[int, Image | str](), 0
        for number, following in zip(map(int, pieces[::2]), pieces[1::2], strict=True):
            if number not in loaded:
                loaded[number] = await self._load(urls[number])
            if isinstance(image := loaded[number], str):
                text += image + following
                continue
            if (total := total + image.tokens * choices) > MAX_IMAGE_TOKENS:
                raise _too_many(f"a request's images, times n, may have {MAX_IMAGE_TOKENS:,} tokens")
            ids += await aside(partial(tokenize, text + viewing.before), unless=False)
            images.append(replace(image, start=len(ids)))
            ids += [viewing.sizes.token] * image.tokens
            text = viewing.after + following
        return ids + await aside(partial(tokenize, text), unless=False), tuple(images)

    def release(self) -> None:
        front_budget().give_back(self._held_bytes)
        self._held_bytes = 0

    async def _load(self, url: str) -> Image | str:
        """Or the text that takes its place."""
        viewing, is_inline = self._viewing, url[:5].lower() == "data:"

        def decode(fetched: bytes) -> Image:
            from muster.front.images.decoding import decoded  # most fronts never need Pillow

            return decoded(from_data_url(url) if is_inline else fetched, viewing.sizes)

        try:
            fetched = b"" if is_inline else await fetch(url, viewing.hosts, viewing.most_bytes)
            image = await aside(partial(decode, fetched), unless=False, threads=_DECODERS)
        except RequestError as error:
            if url not in self._required:
                return left_out("image", str(error))
            message = f"image {self._shown.index(url) + 1} cannot be read: {error}"
            raise RequestError(message, param="messages", code="invalid_image") from None
        front_budget().take(len(image.pixels))
        self._held_bytes += len(image.pixels)
        return image


def _too_many(limit: str) -> RequestError:
    """With the code on which an agent shortens its conversation."""
    return RequestError(f"{limit}; send fewer or smaller", param="messages", code="context_length_exceeded")
