// What the warpgroup kernels share: a ring of stages, and a warp's way from its results to whole lines of memory.
#pragma once
#include "common.cuh"

constexpr u64 EVICT_FIRST = 0x12F0ull << 48, EVICT_NORMAL = 0x1000ull << 48;  // policies of the L2 cache

template <int STAGES> struct Ring {
  int stage = 0, lap = 0;
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, lap ^= 1;
  }
};

// Where 16-byte chunk `chunk` of a row of 128 bytes lies, as `product` wants it.
INLINE int swizzled(int row, int chunk) { return 128 * row + 16 * (chunk ^ row % 8); }

// Rounds 64 columns of a warp's 16 rows of results to bfloat16, into 2,048 bytes of shared memory.
INLINE void stage_rows(u8* staging, const float* c, float upper_gain = 1, float lower_gain = 1) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int j = 0; j < 4; j++, c += 8)
    store_matrices(shared_address(staging) + swizzled(lane % 16, 2 * j + lane / 16),
                   pack_bf16(c[0] * upper_gain, c[1] * upper_gain), pack_bf16(c[2] * lower_gain, c[3] * lower_gain),
                   pack_bf16(c[4] * upper_gain, c[5] * upper_gain), pack_bf16(c[6] * lower_gain, c[7] * lower_gain));
}

// Writes the first `bytes` of the staged rows. Lane i says which row of `out` row i goes to, or -1 for none.
INLINE void write_rows(const u8* staging, u8* out, i64 row_bytes, int target, int bytes = 128) {
  const int lane = threadIdx.x % 32;
  __syncwarp();
#pragma unroll
  for (int pass = 0; pass < 4; pass++) {
    const int row = 4 * pass + lane / 8, own = __shfl_sync(WARP, target, row);
    const uint4 chunk = load<uint4>(staging + swizzled(row, lane % 8));
    store_if(own >= 0 && lane % 8 * 16 < bytes, out + own * row_bytes + lane % 8 * 16, chunk);
  }
  __syncwarp();
}
