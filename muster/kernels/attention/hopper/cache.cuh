// The cache layouts of formats.py at DeepSeek's widths, and the rounding that fills them.
#pragma once
#include "common.cuh"

#ifndef RATIO
#define RATIO 1  // tokens for each of the indexer's keys
#endif

constexpr int PAGE = 64, PAGE_KEYS = PAGE / RATIO;
constexpr int LATENT = 512, ROPE = 64, FP8_TOKEN_BYTES = 656, FP8_ENTRY_BYTES = 592;
constexpr int INDEX_DIM = 128, INDEX_PAGE_BYTES = PAGE_KEYS * (INDEX_DIM + 4);

INLINE int keys_up_to(int position) { return u32(position + 1) / RATIO; }

INLINE void load_four(float (&x)[4], const u16* source) {
  const uint2 raw = load<uint2>(source);
  x[0] = low_bf16(raw.x), x[1] = high_bf16(raw.x), x[2] = low_bf16(raw.y), x[3] = high_bf16(raw.y);
}

// A warp holds 128 values, four to a lane. Gives the lane's four as e4m3, and the power of two that scales them back.
INLINE u32 quantize(const float (&x)[4], float& scale) {
  const float mine = fmaxf(fmaxf(fabsf(x[0]), fabsf(x[1])), fmaxf(fabsf(x[2]), fabsf(x[3])));
  const float ratio = fmaxf(__uint_as_float(__reduce_max_sync(WARP, __float_as_uint(mine))), 1e-4f) * (1.f / 448);
  const u32 exponent = (__float_as_uint(ratio) + 0x007FFFFF) & 0x7F800000;
  const float inverse = __uint_as_float(0x7F000000 - exponent);
  scale = __uint_as_float(exponent);
  return pack_fp8(x[0] * inverse, x[1] * inverse) | pack_fp8(x[2] * inverse, x[3] * inverse) << 16;
}
