// Joins the parts of a split attention by their log-sum-exps. `sharers` neighbouring lanes (1, 2, 4 or 8) share 8
// channels of a head and take up to 8 parts each, so that every load is in flight at once.
#include "cache.cuh"

SHARED_BYTES(0)

extern "C" __global__ void __launch_bounds__(64) merge_splits(
    const u16* parts, const float* part_lse, u16* out, float* lse, int splits, int sharers) {
  const int job = blockIdx.x % sharers * 64 + threadIdx.x, mine = job % sharers, channel = job / sharers * 8;
  const i64 row = blockIdx.x / sharers;
  let_next_kernel_start();
  wait_for_previous_kernel();

  float sums[8], peak = -1e30f;
  uint4 values[8];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const int split = mine + i * sharers;
    sums[i] = split < splits ? part_lse[row * splits + split] : -INF;
    values[i] = split < splits ? load<uint4>(parts + (row * splits + split) * LATENT + channel) : make_uint4(0, 0, 0, 0);
  }
#pragma unroll
  for (int i = 0; i < 8; i++) peak = fmaxf(peak, sums[i]);
  for (int bit = 1; bit < sharers; bit *= 2) peak = fmaxf(peak, __shfl_xor_sync(WARP, peak, bit));

  float mixed[8] = {}, total = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const float weight = fast_exp2((sums[i] - peak) * 1.4426950408889634f);
    const u32 pairs[4] = {values[i].x, values[i].y, values[i].z, values[i].w};
    total += weight;
#pragma unroll
    for (int j = 0; j < 4; j++) mixed[2 * j] += weight * low_bf16(pairs[j]), mixed[2 * j + 1] += weight * high_bf16(pairs[j]);
  }
  for (int bit = 1; bit < sharers; bit *= 2) {
    total += __shfl_xor_sync(WARP, total, bit);
#pragma unroll
    for (int j = 0; j < 8; j++) mixed[j] += __shfl_xor_sync(WARP, mixed[j], bit);
  }
  if (mine != 0) return;
  const float inverse = total == 0 ? 0.f : __fdividef(1.f, total);
  auto pair = [&](int j) { return pack_bf16(mixed[2 * j] * inverse, mixed[2 * j + 1] * inverse); };
  store(out + row * LATENT + channel, make_uint4(pair(0), pair(1), pair(2), pair(3)));
  if (channel == 0) lse[row] = total == 0 ? -INF : peak + __logf(total);
}
