// The FP8 matmul for many rows, dense or by expert. hopper.py says what its arguments are.
//
// A block stays on its multiprocessor and takes tiles of 128 rows and two halves of 128 columns. One warpgroup gathers
// the rows of x and has the weights copied, across the ends of tiles. The other two have 64 rows each, and take turns:
// one scales its products while the other multiplies. A step is the 128 channels that share a scale.
// Defines: GATED. The halves are then a gate and what it lets through, and the result is their product in FP8.
// CLAMPED holds them within `limit` first.
#include "tiles.cuh"

constexpr int ROWS = 128, HALF = 128, STEP = 128, STAGES = 4;
constexpr int BAND = 8;  // dense tiles of rows that go through the weights together, and so share them in L2

struct Shared {
  struct {
    u8 x[ROWS * STEP], weights[2][HALF * STEP];
  } operands[STAGES];
  u8 staging[8][2048];
  float scales[STAGES][ROWS + 2];  // each row's, then each half's
  u64 filled[STAGES], emptied[STAGES];
};
SHARED_BYTES(sizeof(Shared))

struct Tile {
  int first, rows;  // in x, or in `members`
  int expert, column;
};

struct Problem {
  const int *tiles, *counts;
  int capacity, rows, row_tiles, column_tiles;

  INLINE Tile tile(int job) const {
    if (job >= row_tiles * column_tiles) return {};
    if (tiles) {
      const int first = tiles[job / column_tiles], expert = first / capacity;
      if (first < 0) return {};
      return {first, min(ROWS, counts[expert] - first % capacity), expert, job % column_tiles};
    }
    const int band = job / (BAND * column_tiles) * BAND, height = min(BAND, row_tiles - band);
    const int within = job - band * column_tiles, first = (band + within % height) * ROWS;
    return {first, min(ROWS, rows - first), 0, within / height};
  }

  // The block's tiles in turn. A warp looks up 32 at once, so that few of them wait for memory.
  template <class Visit> INLINE void each(Visit visit) const {
    Tile mine;
    for (int turn = 0;; turn++) {
      if (turn % 32 == 0) mine = tile(blockIdx.x + (turn + threadIdx.x % 32) * gridDim.x);
      auto told = [&](int value) { return __shfl_sync(WARP, value, turn % 32); };
      const Tile next{told(mine.first), told(mine.rows), told(mine.expert), told(mine.column)};
      if (next.rows == 0) return;
      visit(next);
    }
  }
};

extern "C" __global__ void __launch_bounds__(384, 1) tall_matmul(
    const u8* x, int x_row, const float* x_scale, const float* weight_scale, const int* tiles, const int* counts,
    const int* members, int capacity, int fan_out, u8* out, float* out_scale, int rows, int row_tiles, int columns,
    int steps, float limit, const __grid_constant__ TensorMap weights) {
  Shared& shared = shared_memory<Shared>();
  const int thread = thread_index<128>(), warp = __shfl_sync(WARP, thread / 32, 0), lane = thread % 32;
  const int group = __shfl_sync(WARP, threadIdx.x / 128, 0), blocks = (columns + HALF - 1) / HALF;
  const Problem problem{tiles, counts, capacity, rows, row_tiles, (blocks + 1) / 2};
  auto block_of = [&](Tile tile, int half) { return GATED ? tile.column + half * blocks / 2 : 2 * tile.column + half; };
  auto row_of = [&](Tile tile, int line) { return line >= tile.rows ? -1 : members ? members[tile.first + line] : tile.first + line; };
  if (threadIdx.x == 0) open_arrivals(shared.filled, STAGES, 1 + 128), open_arrivals(shared.emptied, STAGES, 256);
  __syncthreads();
  wait_for_previous_kernel();
  Ring<STAGES> ring;

  if (group == 2) {
    give_registers<56>();
    problem.each([&](Tile tile) {
      // Nothing is copied for a row that is not real. Whatever lies in its place reaches no other row's results.
      const int row = row_of(tile, thread), source = row < 0 ? -1 : row / fan_out;
      const float* half_scale = weight_scale + (tile.expert * blocks + min(block_of(tile, lane % 2), blocks - 1)) * steps;
      int chunks[8];  // where each of the thread's rows begins, in units of 16 bytes
#pragma unroll
      for (int pass = 0; pass < 8; pass++) chunks[pass] = __shfl_sync(WARP, source, 4 * pass + lane / 8) * (x_row / 16);
#pragma unroll 1
      for (int step = 0; step < steps; step++, ring.advance()) {
        auto& operands = shared.operands[ring.stage];
        u64* filled = &shared.filled[ring.stage];
        wait_for_arrival(&shared.emptied[ring.stage], ring.lap ^ 1);
        if (thread == 0) {
          expect_bytes(filled, sizeof operands.weights);
#pragma unroll
          for (int half = 0; half < 2; half++)
            copy_box(operands.weights[half], weights, step * STEP, tile.expert * columns + block_of(tile, half) * HALF,
                     filled, EVICT_NORMAL);
        }
        const uint4* own = reinterpret_cast<const uint4*>(x + step * STEP) + lane % 8;
#pragma unroll
        for (int pass = 0; pass < 8; pass++)
          if (chunks[pass] >= 0)
            copy_async(shared_address(operands.x) + (32 * warp + pass / 2 * 8) * STEP + swizzled(pass % 2 * 4 + lane / 8, lane % 8),
                       own + chunks[pass]);
        const u32 scales = shared_address(shared.scales[ring.stage]);
        if (source >= 0) copy_word_async(scales + 4 * thread, x_scale + i64(source) * steps + step);
        if (thread >= 126) copy_word_async(scales + 4 * (thread + 2), half_scale + step);
        arrive_with_copies(filled);
      }
    });
    wait_for_all_copies();
  } else {
    take_registers<224>();
    if (group == 1) pass_turn(group);
    const int top = 64 * group + 16 * warp, g = lane / 4, t = lane % 4;
    const u64 first_stage = describe(shared_address(shared.operands));
    u8* staging = shared.staging[4 * group + warp];
    problem.each([&](Tile tile) {
      if (tile.rows <= 64 * group) {
        for (int step = 0; step < steps; step++, ring.advance())
          wait_for_arrival(&shared.filled[ring.stage], ring.lap), arrive_as_warp(&shared.emptied[ring.stage]);
        return;
      }
      const int target = row_of(tile, top + lane % 16);
      const bool takes_turns = tile.rows > 64;
      float total[2][64] = {}, dots[64];
#pragma unroll 1
      for (int step = 0; step < steps; step++, ring.advance()) {
        // The shuffle tells the compiler that the warp agrees. As in CUTLASS, the arrival alone publishes the copies.
        const u64 first = moved(first_stage, __shfl_sync(WARP, ring.stage, 0) * sizeof shared.operands[0]);
        const float* scales = shared.scales[ring.stage];
        wait_for_arrival(&shared.filled[ring.stage], ring.lap);
#pragma unroll
        for (int half = 0; half < 2; half++) {
          if (takes_turns) wait_for_turn(group);
          begin_products();
#pragma unroll
          for (int k = 0; k < 4; k++)
            product<true>(dots, moved(first, 64 * group * STEP + 32 * k), moved(first, (ROWS + half * HALF) * STEP + 32 * k), k > 0);
          commit_products();
          if (takes_turns) pass_turn(group);
          const float upper = scales[top + g] * scales[ROWS + half], lower = scales[top + g + 8] * scales[ROWS + half];
          wait_for_products<0>(dots);
          if (half == 1) arrive_as_warp(&shared.emptied[ring.stage]);
#pragma unroll
          for (int i = 0; i < 64; i++) total[half][i] += dots[i] * (i & 2 ? lower : upper);
          pin(total[half]);
        }
      }
      if (tile.rows <= top) return;

      if constexpr (GATED) {
        float largest[2] = {1e-10f, 1e-10f};
#pragma unroll
        for (int i = 0; i < 64; i++) {
          if (CLAMPED) total[0][i] = fminf(total[0][i], limit), total[1][i] = fminf(fmaxf(total[1][i], -limit), limit);
          total[0][i] *= __fdividef(total[1][i], 1 + fast_exp2(-LOG2_E * total[0][i]));
          largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fabsf(total[0][i]));
        }
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
          const float scale = lanes_max<1, 4>(largest[lower]) / 448, inverse = 1 / scale;
          const int own = __shfl_sync(WARP, target, g + 8 * lower);
          if (own >= 0 && t == 0) out_scale[i64(own) * (blocks / 2) + tile.column] = scale;
#pragma unroll
          for (int j = 0; j < 16; j++)
            store(staging + swizzled(g + 8 * lower, j / 2) + j % 2 * 8 + 2 * t,
                  u16(pack_fp8(total[0][4 * j + 2 * lower] * inverse, total[0][4 * j + 2 * lower + 1] * inverse)));
        }
        write_rows(staging, out + tile.column * HALF, columns / 2, target);
      } else {
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
          const int left = 2 * HALF * tile.column + 64 * quarter;
          stage_rows(staging, total[quarter / 2] + quarter % 2 * 32);
          write_rows(staging, out + 2 * left, 2 * columns, target, 2 * (columns - left));
        }
      }
    });
  }
}
