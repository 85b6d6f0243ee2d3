// Four-bit experts as packed.cu reads them, and as arrange.cu writes them at load.
//
// A unit is the 32 rows that one warp multiplies, and a step is 128 channels. An expert's values are `Words`
// [steps][units] and its scales are `Scales` [steps][units], so one copy brings any run of units. Lane 4 g + t has four
// of a unit's rows, its slots: 4 g to 4 g + 3, or else 2 g and 2 g + 1 of 16 gates and of what those let through. So its
// results are neighbours. Of each run of 32 channels it has the pairs that a product wants from it, at 8 p + 2 t.
// Defines: FP4 (or else INT4), GROUP (channels to a scale), GATED (the first half of the rows is a gate).
#pragma once
#include "common.cuh"

constexpr int UNIT = 32, STEP = 128, RUNS = STEP / 32, SCALE_BYTES = FP4 ? 1 : 2;

struct Words {
  uint4 of[RUNS][32];  // a word for each slot
};
struct alignas(STEP / GROUP * SCALE_BYTES * 4) OwnScales {
  u32 of[STEP / GROUP][SCALE_BYTES];  // a scale for each slot
};
struct Scales {
  OwnScales of[8];
};

// Masked in place, four bits are a bfloat16 near the subnormals, which spares their conversion. The factor that makes up
// for that would overflow, so weights come out 2^48 too small. They are exact for scales from 2^-75 to 2^42.
constexpr float GAIN = 0x1p48f;
constexpr u32 FP4_BITS = 0x81C081C0;  // a pair of e2m1, 2^126 too small

// The share of pair `p` in its word. `pair` has the two codes at bits 0 and 16.
INLINE u32 encode_pair(u32 pair, int p) {
  if (!FP4) return pair << 4 * p;
  const u32 bits = (pair << 12 | pair << 6) & FP4_BITS;
  if (p < 3) return __funnelshift_l(bits, bits, 3 * p);
  return (bits >> 3 & 0x00180018) | (bits >> 8 & 0x00010001) | (bits >> 14 & 0x00020002);
}
INLINE u8 encode_fp4_scale(u8 exponent) { return min(exponent + 126 - 48, 254); }

// Gives each slot's four pairs of a run, times their scale, with the one rounding of a product in bfloat16.
INLINE void decode(u32 (&pairs)[4][4], uint4 words, const u32 (&scales)[SCALE_BYTES]) {
#pragma unroll
  for (int slot = 0; slot < 4; slot++) {
    const u32 word = slot == 0 ? words.x : slot == 1 ? words.y : slot == 2 ? words.z : words.w;
    if constexpr (FP4) {
      const u32 scale = twice_bf16(__byte_perm(scales[0], 0, slot < 2 ? 0x4140 : 0x4342) << 7, slot % 2);
#pragma unroll
      for (int p = 0; p < 4; p++) {
        const u32 bits = p < 3 ? __funnelshift_r(word, word, 3 * p) : (word & 0x001B001B) * 0x4108;
        pairs[slot][p] = multiply_bf16(bits & FP4_BITS, scale);
      }
    } else {
      auto scale_times = [&](u16 factor) { return twice_bf16(multiply_bf16(scales[slot / 2], factor * 0x10001u), slot % 2); };
      const u32 low = scale_times((127 + 133 - 48) << 7), high = scale_times((127 + 129 - 48) << 7);
      const u32 offset = scale_times(0x8000 | (127 + 3 - 48) << 7);
#pragma unroll
      for (int p = 0; p < 4; p++)
        pairs[slot][p] = multiply_add_bf16(word >> p / 2 * 8 & 0x000F000F << p % 2 * 4, p % 2 ? high : low, offset);
    }
  }
}
