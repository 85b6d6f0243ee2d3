// The matmul for few rows, whose time goes into reading weights. hopper.py says what its arguments are.
//
// A block is one warpgroup, and 64 columns of weights play the rows of its products. It fills all its stages with
// weights while earlier kernels still run, so a layer's smaller matrices are largely on the chip by the time that x
// exists. A step is 128 bytes of depth, and a stage holds a turn of UNROLL steps. A block takes one of `shares` parts of
// the turns, for `sweep` tiles of columns.
// Defines: ROWS (8, 16, 32, 64, 96 or 128), UNROLL (2 or 4), FP8 (or else bfloat16), BY_CHANNEL (its scales are).
#include "tiles.cuh"

constexpr int THREADS = 128, COLUMNS = 64, STEP = 128, MOST_STAGES = 16;
constexpr int LINES = THREADS / 8, PASSES = (ROWS + LINES - 1) / LINES;  // eight threads copy a step of a row of x
constexpr int SCALE_PASSES = ((ROWS + 2) * UNROLL + THREADS - 1) / THREADS;

// Shared memory holds each stage's Operands, then each stage's Scales, then the Rest.
struct Operands {
  u8 weights[UNROLL][COLUMNS * STEP], x[UNROLL][ROWS * STEP];  // swizzled as `product` wants
};
struct Scales {
  float of[UNROLL][ROWS + 2];  // each row's, then the weights'
};
struct Rest {
  u64 arrivals[MOST_STAGES];
  i64 targets[ROWS];  // where each row begins in the output, in bytes; -1 if it is not real
  int sources[ROWS];  // its row of x, or -1
};
SHARED_BYTES(227 << 10)

struct Cursor {
  int tile, turn;
  INLINE void advance(int turns) {
    if (++turn == turns) turn = 0, tile++;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) matmul(
    const u8* x, i64 x_row, i64 x_head, const float* x_scale, const float* weight_scale, const int* tiles,
    const int* counts, const int* members, int capacity, int fan_out, u8* out, int out_is_float, int rows, int columns,
    int height, int pitch, int steps, int shares, int sweep, int stages, int read_once, int new_groups,
    const __grid_constant__ TensorMap weights) {
  Operands* operands = &shared_memory<Operands>();
  Scales* scales = reinterpret_cast<Scales*>(operands + stages);
  Rest& rest = *reinterpret_cast<Rest*>(scales + stages);
  const int thread = thread_index<THREADS>(), line = thread / 8, chunk = thread % 8;
  if (new_groups) wait_for_previous_kernel();
  const int start = tiles ? tiles[blockIdx.y] : 0;
  if (start < 0) return wait_for_previous_kernel();

  const int share = blockIdx.x % shares, first_tile = blockIdx.x / shares * sweep;
  const int first_turn = steps / UNROLL * share / shares, turns = steps / UNROLL * (share + 1) / shares - first_turn;
  const int count = turns * min(sweep, (columns + COLUMNS - 1) / COLUMNS - first_tile), first_step = first_turn * UNROLL;
  const int expert = members ? start / capacity : start, head = first_tile * COLUMNS / height;
  const int top = (expert + head) * pitch - head * height;
  auto fetch_weights = [&](int stage, Cursor at) {
    if (thread != 0) return;
    expect_bytes(&rest.arrivals[stage], sizeof operands->weights);
#pragma unroll
    for (int u = 0; u < UNROLL; u++)
      copy_box(operands[stage].weights[u], weights, (first_step + at.turn * UNROLL + u) * STEP, top + at.tile * COLUMNS,
               &rest.arrivals[stage], read_once ? EVICT_FIRST : EVICT_NORMAL);
  };
  if (thread == 0) open_arrivals(rest.arrivals, stages, 1 + THREADS);
  Cursor ahead{first_tile, 0};
  for (int i = 0; i < min(stages, count); i++, ahead.advance(turns)) fetch_weights(i, ahead);

  if (thread < ROWS) {
    int row = blockIdx.y * ROWS + thread;
    bool real = row < rows;
    if (members) {
      const int place = start - expert * capacity + thread;
      row = place < capacity ? members[start + thread] : 0, real = place < counts[expert];
    } else if (tiles) {
      row = blockIdx.y, real = thread == 0;
    }
    rest.targets[thread] = real ? i64(share * rows + row) * columns * (out_is_float ? 4 : 2) : -1;
    rest.sources[thread] = real ? row / fan_out : -1;
  }
  __syncthreads();

  // Nothing is copied for a row that is not real. Whatever lies in its place reaches no other row's results.
  const u8* x_at[PASSES];
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const int own = line + pass * LINES < ROWS ? rest.sources[line + pass * LINES] : -1;
    x_at[pass] = own < 0 ? nullptr : x + own * x_row + head * x_head + first_step * STEP + 16 * chunk;
  }
  const float* scale_at[SCALE_PASSES] = {};
  int scale_stride[SCALE_PASSES] = {};  // from one block of columns to the next
  if constexpr (FP8) {
    weight_scale += BY_CHANNEL ? i64(expert) * columns : i64(expert) * ((columns + STEP - 1) / STEP) * steps + first_step;
#pragma unroll
    for (int pass = 0; pass < SCALE_PASSES; pass++) {
      const int u = (thread + pass * THREADS) / (ROWS + 2), own = (thread + pass * THREADS) % (ROWS + 2);
      if (u >= UNROLL || own > ROWS - BY_CHANNEL) continue;
      if (own == ROWS) scale_at[pass] = weight_scale + u, scale_stride[pass] = steps;
      else if (rest.sources[own] >= 0) scale_at[pass] = x_scale + i64(rest.sources[own]) * steps + first_step + u;
    }
    if (BY_CHANNEL && thread < sweep * COLUMNS / 8) prefetch_word(weight_scale + min(first_tile * COLUMNS + 8 * thread, columns - 1));
    if (!BY_CHANNEL && thread < turns * UNROLL) prefetch_word(weight_scale + first_tile * COLUMNS / STEP * steps + thread);
  }
  const u32 x_target = shared_address(operands->x) + line * STEP + 16 * (chunk ^ line % 8);
  auto fetch_x = [&](int stage, Cursor at) {
#pragma unroll
    for (int i = 0; i < PASSES * UNROLL; i++) {
      const int pass = i / UNROLL, u = i % UNROLL;
      if (x_at[pass])
        copy_async(x_target + stage * sizeof(Operands) + (u * ROWS + pass * LINES) * STEP,
                   x_at[pass] + at.turn * UNROLL * STEP + u * STEP);
    }
#pragma unroll
    for (int pass = 0; pass < SCALE_PASSES; pass++)
      if (scale_at[pass])
        copy_word_async(shared_address(scales + stage) + 4 * (thread + pass * THREADS),
                        scale_at[pass] + (u32(at.tile) * COLUMNS / STEP * scale_stride[pass] + at.turn * UNROLL));
    arrive_with_copies(&rest.arrivals[stage]);
  };
  const u64 first_weights = describe(shared_address(operands->weights)), first_x = describe(shared_address(operands->x));

  wait_for_previous_kernel();
  let_next_kernel_start();
  Cursor now{first_tile, 0};
#pragma unroll 1
  for (int i = 0; i < min(stages, count); i++, now.advance(turns)) fetch_x(i, now);

  const int pair = thread % 4 * 2;  // the thread has results for this row and the next, in each eight
  float total[ROWS / 2] = {}, dots[UNROLL][ROWS / 2] = {};
  now = {first_tile, 0};
  for (int i = 0, stage = 0, lap = 0; i < count; i++, now.advance(turns)) {
    wait_for_arrival(&rest.arrivals[stage], lap);
    publish_shared();
    begin_products();
#pragma unroll
    for (int k = 0; k < 4 * UNROLL; k++) {
      const int u = k / 4, at = stage * sizeof(Operands) + k % 4 * 32;
      product<FP8>(dots[u], moved(first_weights, at + u * COLUMNS * STEP), moved(first_x, at + u * ROWS * STEP), k % 4 > 0);
      if ((k + 1) % (2 * UNROLL) == 0) commit_products();  // one half is scaled while the other is multiplied
    }
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      if (u < UNROLL / 2) wait_for_products<1>(dots[u]); else wait_for_products<0>(dots[u]);
      const float *scale = scales[stage].of[u], common = BY_CHANNEL ? 1.f : scale[ROWS];
#pragma unroll
      for (int j = 0; j < ROWS / 8; j++) {
        const float2 own = load<float2>(scale + 8 * j + pair);
#pragma unroll
        for (int e = 0; e < 4; e++) total[4 * j + e] += dots[u][4 * j + e] * (FP8 ? common * (e % 2 ? own.y : own.x) : 1.f);
      }
    }
    if (i + stages < count) {
      __syncthreads();
      fetch_weights(stage, ahead), fetch_x(stage, ahead), ahead.advance(turns);
    }
    if (++stage == stages) stage = 0, lap ^= 1;
    if (now.turn + 1 < turns) continue;

    // A thread has columns g and g + 8 of its warp's 16. It trades one, and stores two neighbours.
    const bool odd = thread & 4;
    const int column = now.tile * COLUMNS + thread / 32 * 16 + line % 4 * 2 + 8 * odd;
    const float2 gains = BY_CHANNEL && column < columns ? load<float2>(weight_scale + column) : make_float2(1, 1);
    auto write = [&](bool wide) {
#pragma unroll
      for (int j = 0; j < ROWS / 4; j++) {
        const i64 own = rest.targets[j / 2 * 8 + pair + j % 2];
        const int at = j / 2 * 4 + j % 2;
        const float traded = __shfl_xor_sync(WARP, odd ? total[at] : total[at + 2], 4);
        const float left = (odd ? traded : total[at]) * gains.x, right = (odd ? total[at + 2] : traded) * gains.y;
        if (wide) store_if(own >= 0 && column < columns, out + 4 * column + own, make_float2(left, right));
        else store_if(own >= 0 && column < columns, out + 2 * column + own, pack_bf16(left, right));
        total[at] = total[at + 2] = 0;
      }
    };
    if (out_is_float) write(true); else write(false);
  }
}
