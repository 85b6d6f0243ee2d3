"""From an image file to the pixels that a vision tower takes."""

import contextlib
import hashlib
import io
import math

import numpy as np
from PIL import ExifTags, UnidentifiedImageError
from PIL import Image as Pillow

from muster.configs.geometry import Vision
from muster.errors import RequestError
from muster.protocol.requests import Image

MAX_PIXELS, MAX_SIDE = 64_000_000, 65_535  # each row costs memory, however short
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")  # the others' decoders are little used, and one of them runs a program
_MOST_SIDE_PATCHES = 512  # as far as the tower's rope was trained
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_UPRIGHT = {orientation: Pillow.Transpose[turn] for orientation, turn in enumerate(_TURNS, 2)}


def decoded(data: bytes, sizes: Vision) -> Image:
    """Upright, in RGB, scaled down to fit, and padded with black to whole tokens. It starts at position 0."""
    picture, side = _opened(data), sizes.patch * sizes.merge
    patches = math.prod(max(1, length // sizes.patch) for length in picture.size)
    scale = min(1, math.sqrt(sizes.most_patches / patches), _MOST_SIDE_PATCHES * sizes.patch / max(picture.size))
    width, height = (max(1, int(length * scale)) for length in picture.size)
    columns, rows = math.ceil(width / side), math.ceil(height / side)
    pixels = (
        picture.resize((width, height), Pillow.Resampling.BICUBIC).crop((0, 0, columns * side, rows * side)).tobytes()
    )
    digest = hashlib.blake2b(pixels, digest_size=16, salt=rows.to_bytes(8)).digest()
    return Image(0, rows * columns, digest, rows * side, pixels)


def _opened(data: bytes) -> Pillow.Image:
    try:
        picture: Pillow.Image = Pillow.open(io.BytesIO(data), formats=_FORMATS)
        if picture.width * picture.height > MAX_PIXELS or max(picture.size) > MAX_SIDE:
            raise Pillow.DecompressionBombError
        picture.load()
        with contextlib.suppress(Exception):  # `exif_transpose` would fail on any odd tag, which viewers pass over
            picture = picture.transpose(_UPRIGHT[picture.getexif()[ExifTags.Base.Orientation]])
        if picture.mode == "I;16":  # converting would cut its values off at 255
            values, clear = np.asarray(picture), picture.info.get("transparency", -1)
            picture = Pillow.fromarray(np.where(values == clear, 255, values >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            picture = Pillow.alpha_composite(Pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")
    except Pillow.DecompressionBombError:
        raise RequestError(f"it has more than {MAX_PIXELS:,} pixels, or more than {MAX_SIDE:,} on a side") from None
    except UnidentifiedImageError:
        raise RequestError(f"it is damaged, or in none of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # each decoder fails in its own ways
        raise RequestError(f"it is damaged ({error})") from None
