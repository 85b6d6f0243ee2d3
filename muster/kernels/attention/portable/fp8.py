"""e4m3 inside Triton kernels. It travels as uint8, because Triton has no FP8 type before compute capability 8.9."""

import triton
import triton.language as tl

from muster.configs.engine import PAGE_TOKENS
from muster.kernels.attention import formats

PAGE = tl.constexpr(PAGE_TOKENS)
_MIN_AMAX = tl.constexpr(formats.MIN_AMAX)
_INVERSE_MAX = tl.constexpr(1 / formats.FP8_MAX)


@triton.jit
def widen(raw: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """The exact float16 value of each byte."""
    if NATIVE:
        wide = raw.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = raw.to(tl.uint16)
        shifted = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.uint16)
        wide = shifted.to(tl.float16, bitcast=True) * 256  # the exponent biases differ by 8
    return wide


@triton.jit
def quantize(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As `formats.quantize`, for float32 [rows, width]: the bytes, and a scale a row."""
    ratio = tl.maximum(tl.max(tl.abs(values), 1), _MIN_AMAX) * _INVERSE_MAX
    exponent = (ratio.to(tl.int32, bitcast=True) + 0x007FFFFF) & 0x7F800000
    size = tl.minimum(tl.abs(values) * (0x7F000000 - exponent).to(tl.float32, bitcast=True)[:, None], 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)  # rounds to nearest, ties to even
    tiny = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # the sum's last place is 2^-9, the subnormals' step
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, tiny, normal) | sign).to(tl.uint8), exponent.to(tl.float32, bitcast=True)


@triton.jit
def load_latents(
    tokens: tl.tensor, valid: tl.tensor, LATENT: tl.constexpr, ROPE: tl.constexpr, NATIVE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The bfloat16 latents and rope keys of the FP8 tokens that `tokens` points at; zeros where not `valid`."""
    TILES: tl.constexpr = (LATENT + 127) // 128
    COUNT: tl.constexpr = tokens.shape[0]
    raw = tl.load(tokens[:, None] + tl.arange(0, LATENT), valid[:, None], 0)
    scales = (tokens + LATENT).to(tl.pointer_type(tl.float32))[:, None] + tl.arange(0, TILES)
    scale = tl.load(scales, valid[:, None], 0.0)
    tiles = tl.reshape(widen(raw, NATIVE), COUNT, TILES, LATENT // TILES).to(tl.float32) * scale[:, :, None]
    ropes = (tokens + LATENT + 4 * TILES).to(tl.pointer_type(tl.bfloat16))[:, None] + tl.arange(0, ROPE)
    return tl.reshape(tiles.to(tl.bfloat16), COUNT, LATENT), tl.load(ropes, valid[:, None], 0.0)


@triton.jit
def load_heads(
    tokens: tl.tensor, valid: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    PADDED: tl.constexpr, NATIVE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In bfloat16, one of the HEADS keys and values of each FP8 grouped token; zeros where not `valid`."""
    channel = tl.arange(0, PADDED)
    raw = tl.load((tokens + head * WIDTH)[:, None] + channel, valid[:, None] & (channel < WIDTH), 0)
    scale = tl.load((tokens + HEADS * WIDTH).to(tl.pointer_type(tl.float32)) + head, valid, 0.0)
    return (widen(raw, NATIVE).to(tl.float32) * scale[:, None]).to(tl.bfloat16)
