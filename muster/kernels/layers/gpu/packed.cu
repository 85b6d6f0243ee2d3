// Experts' products with INT4 weights, for few rows. hopper.py says what its arguments are.
//
// A warp takes 32 columns of weights, which play the rows of its products, straight from memory into registers. A lane's
// 16 bytes are 32 channels with one scale. The order of channels is free, as long as x is paired up in the same way.
// `sharers` neighbouring warps divide the depth among them. Defines: ROWS (8 or 16), GROUP (channels to a scale).
#include "common.cuh"

constexpr int WARPS = 8, COLUMNS = 32, STEP = 128, UNROLL = 2, BANDS = ROWS / 8;

struct Shared {
  float parts[WARPS][ROWS][COLUMNS + 4];
};
SHARED_BYTES(sizeof(Shared))

// Nibbles `at` and `at + 4`. In the mantissa of 128 they are whole numbers, so only the last product is rounded.
INLINE u32 unpack(u32 word, int at, u32 scale) {
  return multiply_bf16(add_bf16(mask_and_set(word >> 4 * at, 0x000F000F, 0x43004300), pack_bf16(-136, -136)), scale);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) packed_matmul(
    const u16* x, i64 x_row, const u8* weights, const u16* scales, const int* tiles, const int* counts,
    const int* members, int capacity, int fan_out, u16* out, int columns, int depth, int sharers) {
  Shared& shared = shared_memory<Shared>();
  const int thread = thread_index<32 * WARPS>(), warp = thread / 32, g = thread % 32 / 4, t = thread % 4;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int start = tiles[blockIdx.y];
  if (start < 0) return;
  const int expert = members ? start / capacity : start;
  const int width = WARPS / sharers * COLUMNS, left = blockIdx.x * width;
  const i64 first = i64(expert) * columns + min(left + warp / sharers * COLUMNS, columns - COLUMNS) + g;
  weights += first * (depth / 2) + 16 * t, scales += first * (depth / GROUP);
  uint4 words[UNROLL][4];
  u32 scale[UNROLL][4];
  auto fetch = [&](int base) {
#pragma unroll
    for (int i = 0; i < 4 * UNROLL; i++) {
      const int at = min(base + i % UNROLL * STEP, depth - STEP), line = i / UNROLL;
      words[i % UNROLL][line] = load_once(weights + (8 * line * depth + at) / 2);
      scale[i % UNROLL][line] = scales[u32(8 * line * depth + at + 32 * t) / GROUP];
    }
  };
  int base = warp % sharers * UNROLL * STEP;
  fetch(base);

  const int count = members ? counts[expert] - start % capacity : 1;
  auto row_at = [&](int place) { return place >= count ? -1 : members ? members[start + place] : int(blockIdx.y); };
  int rows[BANDS];
#pragma unroll
  for (int band = 0; band < BANDS; band++) rows[band] = row_at(8 * band + g);

  float sums[2][BANDS][4] = {};
  while (true) {
#pragma unroll
    for (int i = 0; i < 4 * UNROLL; i++) {
      const int u = i / 4, at = base + u * STEP;
      u32 given[BANDS][4];
#pragma unroll
      for (int band = 0; band < BANDS; band++) {
        const u16* source = x + rows[band] / fan_out * x_row + at + 32 * t + i % 4 * 8;
        const uint4 eight = rows[band] >= 0 && at < depth ? load<uint4>(source) : make_uint4(0, 0, 0, 0);
        given[band][0] = __byte_perm(eight.x, eight.z, 0x5410), given[band][1] = __byte_perm(eight.x, eight.z, 0x7632);
        given[band][2] = __byte_perm(eight.y, eight.w, 0x5410), given[band][3] = __byte_perm(eight.y, eight.w, 0x7632);
      }
      auto pair = [&](int line, int nibble) {
        const uint4 own = words[u][line];
        return unpack(i % 4 == 0 ? own.x : i % 4 == 1 ? own.y : i % 4 == 2 ? own.z : own.w, nibble, scale[u][line] * 0x10001);
      };
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const int m = j % 2, k = j / 2 * 2;
        const u32 pairs[4] = {pair(2 * m, k), pair(2 * m + 1, k), pair(2 * m, k + 1), pair(2 * m + 1, k + 1)};
#pragma unroll
        for (int band = 0; band < BANDS; band++) mma<false>(sums[m][band], pairs, given[band][k], given[band][k + 1]);
      }
    }
    if ((base += sharers * UNROLL * STEP) >= depth) break;
    fetch(base);
  }

#pragma unroll
  for (int i = 0; i < 8 * BANDS; i++)
    shared.parts[warp][i / 8 * 8 + 2 * t + i % 2][i / 2 % 4 * 8 + g] = sums[i / 4 % 2][i / 8][i % 4];
  __syncthreads();
  for (int place = warp; place < min(count, ROWS); place += WARPS) {
    u16* target = out + i64(row_at(place)) * columns + left;
    for (int column = thread % 32 * 2; column < min(width, columns - left); column += 64) {
      float2 sum = make_float2(0, 0);
      for (int part = 0; part < sharers; part++) {
        const float2 own = load<float2>(&shared.parts[column / COLUMNS * sharers + part][place][column % COLUMNS]);
        sum.x += own.x, sum.y += own.y;
      }
      store(target + column, pack_bf16(sum.x, sum.y));
    }
  }
}
