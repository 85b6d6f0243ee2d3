// Experts' products with four-bit weights, in bfloat16. packed.py says what its arguments are.
//
// A block stays on its multiprocessor, and takes tiles of up to ROWS rows and UNITS units of packed.cuh. One warp has the
// weights copied and others gather the rows of x, across the ends of tiles. The rest unpack weights into registers, where
// they play the rows of products that are only as wide as the tile's real rows need.
// Defines: those of packed.cuh, ROWS (1, 8, 16, 32, 64 or 128), UNITS, SHARERS (the warps that divide a unit's depth: 1, 2
// or 4), RESIDENT (the blocks on a multiprocessor). GATED gives the product of both halves, each held within `limit`.
// Unless GROUPED, `tiles` has the expert of each visit, and no expert has more than ROWS of them.
#include "packed.cuh"
#include "tiles.cuh"

constexpr bool TALL = ROWS > 16;  // the products are then a warpgroup's
constexpr u64 POLICY = ROWS == 128 ? EVICT_NORMAL : EVICT_FIRST;  // only then do experts often have several tiles
constexpr int MOST_VISITS = 128, MOST_STAGES = 16;
constexpr int WARPS = UNITS * SHARERS, GRAIN = TALL ? 16 : 8, WIDEST = ROWS < GRAIN ? GRAIN : ROWS;
constexpr int GATHERERS = ROWS > 32 ? 2 : 1, THREADS = 32 * (WARPS + (ROWS == 128 ? 4 : 1 + GATHERERS));
static_assert(WARPS % 4 == 0 && (SHARERS == 1 || !TALL));

struct Stage {
  u8 x[2 * SHARERS][ROWS * 128];  // swizzled as `product` wants
  Words words[SHARERS][UNITS];
  Scales scales[SHARERS][UNITS];
};
struct alignas(TALL ? 1024 : 128) AlignedStage : Stage {};
using Parts = float[SHARERS > 1 ? UNITS * (SHARERS - 1) * WIDEST : 1][32];
struct Groups {  // a tile for each expert
  u32 leaders[MOST_VISITS / 32];  // a bit for each visit that is its expert's first
  short visited[MOST_VISITS], experts[MOST_VISITS];
  u8 counts[MOST_VISITS], members[GROUPED ? 1 : MOST_VISITS * ROWS];
};
constexpr int ROOM = (228 << 10) / RESIDENT - 1024 - sizeof(Parts) - sizeof(Groups) - 16 * MOST_STAGES;  // the driver takes a KiB
constexpr int FITTING = ROOM / sizeof(AlignedStage), STAGES = FITTING < MOST_STAGES ? FITTING : MOST_STAGES;
struct Shared {
  AlignedStage stages[STAGES];
  Parts parts;
  Groups groups;
  u64 filled[STAGES], emptied[STAGES];
};
SHARED_BYTES(sizeof(Shared))

struct Tile {
  int first, rows;  // among the members
  int expert, unit;
};

// Returns the number of tiles. A thread takes a visit, and every block arrives at the same order.
INLINE int group(Groups& groups, const int* visited, int visits) {
  const int visit = threadIdx.x, expert = visit < visits ? visited[visit] : -1;
  if (visit < MOST_VISITS) groups.visited[visit] = expert;
  __syncthreads();
  int leader = visit, place = 0, count = 0;
  if (expert >= 0)
#pragma unroll 8
    for (int other = visits - 1; other >= 0; other--)
      if (groups.visited[other] == expert) leader = other, place += other < visit, count++;
  const u32 leaders = __ballot_sync(WARP, expert >= 0 && place == 0);
  if (visit < MOST_VISITS && visit % 32 == 0) groups.leaders[visit / 32] = leaders;
  __syncthreads();
  int tile = 0, tiles = 0;
#pragma unroll
  for (int i = 0; i < MOST_VISITS / 32; i++) {
    tiles += __popc(groups.leaders[i]);
    if (i <= leader / 32) tile += __popc(groups.leaders[i] & (i < leader / 32 ? WARP : (1u << leader % 32) - 1));
  }
  if (expert >= 0) groups.members[tile * ROWS + place] = visit, groups.counts[tile] = count, groups.experts[tile] = expert;
  __syncthreads();
  return tiles;
}

struct Problem {
  const Groups& own;
  const int *tiles, *counts, *members;
  int capacity, row_tiles, units, turns;  // a turn is a step for each sharer

  template <bool WITH_ROWS> INLINE Tile tile(int row_tile, int unit) const {
    if (row_tile >= row_tiles) return {-1};
    if (!GROUPED) return {row_tile * ROWS, own.counts[row_tile], own.experts[row_tile], unit};
    const int listed = tiles[row_tile], expert = listed / capacity;
    if (listed < 0) return {-1};
    if (!TALL || !WITH_ROWS) return {listed, min(ROWS, counts[expert] - listed % capacity), expert, unit};
    // An expert's tiles are made about as tall as each other, or some blocks would get all the full ones.
    const int count = counts[expert], height = ((count - 1) / ((count + ROWS - 1) / ROWS * GRAIN) + 1) * GRAIN;
    const int top = listed % capacity / ROWS * height;
    return {expert * capacity + top, min(height, count - top), expert, unit};
  }

  // The block's tiles in turn. A warp looks up 32 at once, so that few of them wait for memory.
  template <bool WITH_ROWS = true, class Visit> INLINE void each(Visit visit) const {
    const int across = (units + UNITS - 1) / UNITS;
    Tile mine;
    for (int turn = 0;; turn++) {
      const int job = blockIdx.x + (turn + threadIdx.x % 32) * gridDim.x;
      if (turn % 32 == 0) mine = tile<WITH_ROWS>(job / across, job % across * UNITS);
      auto told = [&](int value) { return __shfl_sync(WARP, value, turn % 32); };
      const Tile next{told(mine.first), WITH_ROWS ? told(mine.rows) : 0, told(mine.expert), told(mine.unit)};
      if (next.first < 0) return;
      visit(next);
    }
  }

  INLINE int row_of(Tile tile, int line) const {
    return line >= tile.rows ? -1 : GROUPED ? members[tile.first + line] : own.members[tile.first + line];
  }
};

struct Output {
  u16* values;
  float limit;
};

// Adds a step of a unit to the sums of its upper and lower 16 rows, for the first N rows of x.
template <int N> INLINE void multiply(float (&sums)[2][N / 2], const Stage& stage, int sharer, int unit) {
  const int lane = threadIdx.x % 32;
  const u32 x = shared_address(stage.x[2 * sharer]);
  const OwnScales scales = stage.scales[sharer][unit].of[lane / 4];
  uint4 words[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; run++) words[run] = stage.words[sharer][unit].of[run][lane];
#pragma unroll
  for (int run = 0; run < RUNS; run++) {
    u32 pairs[4][4], a[4][4];
    decode(pairs, words[run], scales.of[32 * run / GROUP]);
#pragma unroll
    for (int i = 0; i < 16; i++) a[i / 4][i % 4] = pairs[i / 4 % 2 * 2 + i % 2][i / 8 * 2 + i / 2 % 2];  // [2 k + half]
    const u32 panel = x + run / 2 * ROWS * 128;
    if constexpr (TALL) {
      pin(a);
      begin_products();
#pragma unroll
      for (int i = 0; i < 4; i++) product_from(sums[i % 2], a[i], moved(describe(x), run / 2 * ROWS * 128 + run % 2 * 64 + i / 2 * 32));
      commit_products();
      if (run < RUNS - 1) wait_for_products<1>(); else wait_for_products<0>(sums[0], sums[1]);
    } else {
#pragma unroll
      for (int band = 0; band < N / 8; band++) {
        u32 b[4];
        load_matrices(b, panel + swizzled((8 * band + lane % 8) % ROWS, run % 2 * 4 + lane / 8));
#pragma unroll
        for (int i = 0; i < 4; i++) mma<false>(reinterpret_cast<float(&)[4]>(sums[i % 2][4 * band]), a[i], b[i / 2 * 2], b[i / 2 * 2 + 1]);
      }
    }
  }
}

// One warp's share of a tile of at most N rows.
template <int N> INLINE void compute(Shared& shared, Ring<STAGES>& ring, const Problem& problem, Tile tile, int warp, Output out) {
  if constexpr (N > GRAIN)
    if (tile.rows <= N - GRAIN) return compute<N - GRAIN>(shared, ring, problem, tile, warp, out);
  const int lane = threadIdx.x % 32, sharer = warp % SHARERS, unit = warp / SHARERS;
  int targets[(N + 31) / 32];
#pragma unroll
  for (int i = 0; i < (N + 31) / 32; i++) targets[i] = tile.unit + unit < problem.units ? problem.row_of(tile, 32 * i + lane) : -1;

  float sums[2][N / 2] = {};
  if (TALL) pin(sums[0]), pin(sums[1]);
#pragma unroll 1
  for (int turn = 0; turn < problem.turns; turn++, ring.advance()) {
    // The shuffle tells the compiler that the warp agrees. As in CUTLASS, the arrival alone publishes the copies.
    const Stage& stage = shared.stages[TALL ? __shfl_sync(WARP, ring.stage, 0) : ring.stage];
    wait_for_arrival(&shared.filled[ring.stage], ring.lap);
    multiply<N>(sums, stage, sharer, unit);
    arrive_as_warp(&shared.emptied[ring.stage]);
  }

  if constexpr (SHARERS > 1) {
    auto part = [&](int of, int i) -> float& { return shared.parts[(unit * (SHARERS - 1) + of - 1) * WIDEST + i][lane]; };
    sync_warpgroup();  // the last tile's have been read
#pragma unroll
    for (int i = 0; i < N; i++)
      if (sharer > 0) part(sharer, i) = sums[i % 2][i / 2];
    sync_warpgroup();
    if (sharer > 0) return;
#pragma unroll
    for (int i = 0; i < N * (SHARERS - 1); i++) sums[i % 2][i % N / 2] += part(1 + i / N, i % N);
  }

  constexpr int OWN = GATED ? 2 : 4;  // columns
  u16* first = out.values + ((tile.unit + unit) * 8 + lane / 4) * OWN;
#pragma unroll
  for (int i = 0; i < N / 4; i++) {
    const int row = __shfl_sync(WARP, targets[i / 8], i / 2 % 4 * 8 + lane % 4 * 2 + i % 2);
    auto result = [&](int slot) { return GAIN * sums[slot / 2][i / 2 * 4 + slot % 2 * 2 + i % 2]; };
    auto gated = [&](int slot) {
      const float gate = fminf(result(slot), out.limit), up = fminf(fmaxf(result(slot + 2), -out.limit), out.limit);
      return gate * __fdividef(up, 1 + fast_exp2(-LOG2_E * gate));
    };
    u16* target = first + i64(row) * (problem.units * 8 * OWN);
    if constexpr (GATED) store_if(row >= 0, target, pack_bf16(gated(0), gated(1)));
    else store_if(row >= 0, target, make_uint2(pack_bf16(result(0), result(1)), pack_bf16(result(2), result(3))));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) packed_matmul(
    const u8* x, int x_row, const Words* words, const Scales* scales, const int* tiles, const int* counts,
    const int* members, int capacity, int fan_out, u16* out, float limit, int row_tiles, int units, int steps,
    int new_groups) {
  Shared& shared = shared_memory<Shared>();
  const int warp = __shfl_sync(WARP, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (threadIdx.x == 0) open_arrivals(shared.filled, STAGES, 1 + 32 * GATHERERS), open_arrivals(shared.emptied, STAGES, 32 * WARPS);
  __syncthreads();
  if (new_groups) wait_for_previous_kernel();
  if (!GROUPED) row_tiles = group(shared.groups, tiles, row_tiles);
  const Problem problem{shared.groups, tiles, counts, members, capacity, row_tiles, units, steps / SHARERS};
  Ring<STAGES> ring;

  if (warp < WARPS) {
    if constexpr (ROWS == 128) take_registers<216>();
    problem.each([&](Tile tile) { compute<WIDEST>(shared, ring, problem, tile, warp, {out, limit}); });
  } else {
    if constexpr (ROWS == 128) give_registers<72>();
    if (warp == WARPS) {
      // It alone need not wait for x, so a block's stages fill while the kernel before it ends.
      problem.each<false>([&](Tile tile) {
        const int count = min(UNITS, units - tile.unit);
        i64 at = i64(tile.expert) * steps * units + tile.unit;
#pragma unroll 1
        for (int turn = 0; turn < problem.turns; turn++, at += SHARERS * units, ring.advance()) {
          Stage& stage = shared.stages[ring.stage];
          u64* filled = &shared.filled[ring.stage];
          wait_for_arrival(&shared.emptied[ring.stage], ring.lap ^ 1);
          if (lane == 0) {
            expect_bytes(filled, SHARERS * count * (sizeof(Words) + sizeof(Scales)));
#pragma unroll
            for (int sharer = 0; sharer < SHARERS; sharer++) {
              copy_bytes(stage.words[sharer], words + at + sharer * units, count * sizeof(Words), filled, POLICY);
              copy_bytes(stage.scales[sharer], scales + at + sharer * units, count * sizeof(Scales), filled, POLICY);
            }
          }
          __syncwarp();
        }
      });
    } else if (warp <= WARPS + GATHERERS) {
      constexpr int OWN = ROWS / GATHERERS, PASSES = (OWN + 3) / 4;  // eight lanes copy 128 bytes of a row
      const int top = (warp - WARPS - 1) * OWN;
      problem.each([&](Tile tile) {
        // Nothing is copied for a row that is not real. Whatever lies in its place reaches no other row's results.
        int source = -1, chunks[PASSES];  // where each of the thread's rows begins, in units of 16 bytes
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
          if (pass % 8 == 0) {
            const int row = problem.row_of(tile, top + 4 * pass + lane);
            source = row < 0 ? -1 : row / fan_out * (x_row / 16);
          }
          chunks[pass] = __shfl_sync(WARP, source, pass % 8 * 4 + lane / 8);
        }
        wait_for_previous_kernel();
        let_next_kernel_start();
        const uint4* own = reinterpret_cast<const uint4*>(x) + lane % 8;
#pragma unroll 1
        for (int turn = 0; turn < problem.turns; turn++, own += 16 * SHARERS, ring.advance()) {
          const u32 target = shared_address(shared.stages[ring.stage].x) + top * 128;
          wait_for_arrival(&shared.emptied[ring.stage], ring.lap ^ 1);
#pragma unroll
          for (int i = 0; i < PASSES * 2 * SHARERS; i++) {
            const int pass = i / (2 * SHARERS), panel = i % (2 * SHARERS);
            if (chunks[pass] >= 0)
              copy_async(target + (panel * ROWS + pass / 2 * 8) * 128 + swizzled(pass % 2 * 4 + lane / 8, lane % 8),
                         own + chunks[pass] + 8 * panel);
          }
          arrive_with_copies(&shared.filled[ring.stage]);
        }
      });
      wait_for_previous_kernel();
      wait_for_all_copies();
    }
  }
}
