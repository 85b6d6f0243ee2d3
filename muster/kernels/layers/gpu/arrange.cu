// Writes `rows` rows of a four-bit expert of `height` rows, from row `top` on, in the order of packed.cuh.
// A thread takes 32 channels of a row.
#include "packed.cuh"

constexpr int THREADS = 256;
SHARED_BYTES(0)

extern "C" __global__ void __launch_bounds__(THREADS) arrange(
    const uint4* values, const u8* scales, Words* out, Scales* out_scales, int top, int rows, int height, int depth) {
  const int job = blockIdx.x * THREADS + threadIdx.x, row = top + job / (depth / 32), channel = job % (depth / 32) * 32;
  wait_for_previous_kernel();
  if (row >= top + rows) return;
  const int half = row / (height / 2), column = row % (height / 2);
  const int place = GATED ? column / 2 * 4 + 2 * half + column % 2 : row, g = place % UNIT / 4, slot = place % 4;
  const int at = channel / STEP * (height / UNIT) + place / UNIT;

  const uint4 given = values[job];
  const u32 eights[4] = {given.x, given.y, given.z, given.w};
#pragma unroll
  for (int t = 0; t < 4; t++) {
    u32 word = 0;
#pragma unroll
    for (int p = 0; p < 4; p++) word |= encode_pair((eights[p] >> 8 * t & 15) | (eights[p] >> (8 * t + 4) & 15) << 16, p);
    reinterpret_cast<u32*>(&out[at].of[channel % STEP / 32][4 * g + t])[slot] = word;
  }
  if (channel % GROUP) return;
  const u8* source = scales + job / (GROUP / 32) * SCALE_BYTES;
  u8* target = reinterpret_cast<u8*>(out_scales[at].of[g].of[channel % STEP / GROUP]) + slot * SCALE_BYTES;
  if (FP4) store(target, encode_fp4_scale(*source)); else store(target, load<u16>(source));
}
