// Latent attention for one token and 64 heads, over gathered slots. It takes attend.cu's arguments.
//
// With this many heads the products decide, so a block's four warpgroups see to it that one is always running:
// - two loaders put tiles of 64 keys into shared memory as bfloat16, a half each;
// - the scorer multiplies the queries with a tile, takes the softmax, and mixes the left 256 channels;
// - the mixer mixes the right 256 a tile later, while the scorer is busy with its softmax.
// Defines: FP8, DENSE (`table` is the page table, not each token's slots).
#include "cache.cuh"

constexpr int HEADS = 64, KEYS = 64, GROUP = 128;
constexpr int TOKEN_BYTES = FP8 ? FP8_TOKEN_BYTES : 2 * (LATENT + ROPE), ROPE_AT = TOKEN_BYTES - 2 * ROPE;
constexpr int PANEL = 64 * 128, PANELS = 9;  // a panel is 64 rows of 64 channels, and the last holds the rope
constexpr float SLACK = 6;                   // in base 2. A head's peak moves only when a score passes it by this.

// `widen_fp8_to_bf16` leaves a factor of 2^120 to make up for, which would overflow a large scale. So a tile holds its
// latents times DAMPING, as do the queries their rope, and the scores and the output undo that.
constexpr float DAMPING = FP8 ? 0x1p-24f : 1.f;

struct Shared {
  u8 query[PANELS][PANEL], tiles[2][PANELS][PANEL];  // swizzled as `product` wants
  uint4 weights[4][GROUP];                           // from each thread of the scorer to its twin in the mixer
  float2 factors[GROUP];                             // likewise: what its two heads' sums so far are multiplied by
  u64 filled[2][2], emptied[2][2];                   // by tile and half
  u64 asked, weighed, taken, turn;
  bool missing[2][KEYS];
};
SHARED_BYTES(sizeof(Shared))

struct Keys {
  const int* table;
  int first, end;
  u32 tiles;

  INLINE int slot(int tile, int key) const {
    const int at = first + tile * KEYS + key;
    return at >= end ? -1 : DENSE ? table[at / PAGE] * PAGE + at % PAGE : table[at];
  }
};

// Eight lanes take a row, 128 bytes of it at a time, and a thread serves four rows that are 16 apart.
INLINE int place_of(int thread, int chunk) { return thread / 8 * 128 + 16 * (chunk ^ thread / 8 % 8); }

// A loader takes one half of each row's latent, and the rope of two of a thread's rows. It has one batch of loads in
// flight at a time, since a warp that waits for one load, or publishes its stores, waits for all of its loads.
INLINE void load_tiles(Shared& shared, const u8* kv, Keys keys, int half, int thread) {
  const int chunk = thread % 8, key = thread / 8 + chunk / 2 * 16;
  // A lane keeps the slot of one of the four rows, and its neighbours ask it for that.
  int slot = keys.slot(0, key), next = keys.slot(1, key);
  auto slot_of = [&](int row) { return __shfl_sync(WARP, slot, 2 * row, 8); };
  auto start_of = [&](int slot) { return kv + i64(max(slot, 0)) * TOKEN_BYTES; };
  auto claim = [&](u32 tile) {
    wait_for_arrival(&shared.emptied[tile % 2][half], tile / 2 % 2 ^ 1);
    if (half + chunk % 2 == 0) shared.missing[tile % 2][key] = slot < 0;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int row = 2 * half + i, from = slot_of(row);
      copy_async(shared_address(shared.tiles[tile % 2][8]) + 16 * 128 * row + place_of(thread, chunk),
                 start_of(from) + ROPE_AT + 16 * chunk, from >= 0);
    }
  };
  auto hand_over = [&](u32 tile) {
    commit_copies(), wait_for_copies<0>(), publish_shared();
    arrive_as_warp(&shared.filled[tile % 2][half]);
    slot = next, next = keys.slot(tile + 2, key);
  };

#if FP8
  // 16 bytes become two chunks. The upper four lanes store their second one first, which spares bank conflicts.
  const int upper = chunk / 4;
  for (u32 tile = 0; tile < keys.tiles; tile++) {
    // A missing key reads slot 0 with a scale of zero.
    uint4 bytes[4][2];
    const float scale = slot < 0 ? 0.f : load<float>(start_of(slot) + LATENT + 8 * half + chunk % 2 * 4);
#pragma unroll
    for (int row = 0; row < 4; row++) {
      const u8* source = start_of(slot_of(row)) + 256 * half + 16 * chunk;
      bytes[row][0] = load<uint4>(source), bytes[row][1] = load<uint4>(source + 128);
    }
    claim(tile);
    const u32 target = (tile % 2 * PANELS + 4 * half + upper) * PANEL + place_of(thread, chunk % 4 * 2 + upper);
    const u32 own_factor = pack_bf16(scale * (DAMPING * 0x1p120f), scale * (DAMPING * 0x1p120f));
#pragma unroll
    for (int row = 0; row < 4; row++) {
      const u32 factors[2] = {__shfl_sync(WARP, own_factor, 2 * row, 8), __shfl_sync(WARP, own_factor, 2 * row + 1, 8)};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const uint4 raw = bytes[row][i / 2];
        const u32 second = upper ^ i % 2;
        auto pair = [&](u32 a, u32 b, int at) { return multiply_bf16(widen_fp8_to_bf16(a, b, 4 * second + at), factors[i / 2]); };
        store(shared.tiles[0][i / 2 * 2] + 16 * 128 * row + (target ^ i % 2 * 16),
              make_uint4(pair(raw.x, raw.z, 0), pair(raw.x, raw.z, 2), pair(raw.y, raw.w, 0), pair(raw.y, raw.w, 2)));
      }
    }
    hand_over(tile);
  }
#else
  for (u32 tile = 0; tile < keys.tiles; tile++) {
    const int slots[4] = {slot_of(0), slot_of(1), slot_of(2), slot_of(3)};
    claim(tile);
#pragma unroll
    for (int i = 0; i < 16; i++)
      copy_async(shared_address(shared.tiles[tile % 2][4 * half + i % 4]) + 16 * 128 * (i / 4) + place_of(thread, chunk),
                 start_of(slots[i / 4]) + 128 * (4 * half + i % 4) + 16 * chunk, slots[i / 4] >= 0);
    hand_over(tile);
  }
#endif
}

// A warpgroup's 256 channels of the output. A thread has heads g and g + 8 of its warp's 16.
struct Mixture {
  float sums[128] = {};

  INLINE void rescale(float2 factors) {
    if (!__any_sync(WARP, factors.x != 1.f || factors.y != 1.f)) return;
#pragma unroll
    for (int i = 0; i < 128; i++) sums[i] *= i / 2 % 2 ? factors.y : factors.x;
  }

  INLINE void add(const uint4 (&weights)[4], const u8* panels) {
    begin_products();
#pragma unroll
    for (int k = 0; k < 4; k++) product_across(sums, weights[k], moved(describe(shared_address(panels)), 16 * 128 * k));
    commit_products();
  }

  // It goes through the queries' place, to leave in whole lines.
  INLINE void write(Shared& shared, float2 factors, u16* out, i64 head_stride, int heads) {
    constexpr int ROW_BYTES = 512 + 16;
    const int warp = thread_index<4 * GROUP>() / 32, lane = threadIdx.x % 32;
    u8* rows = reinterpret_cast<u8*>(&shared.query) + 16 * ROW_BYTES * warp;
#pragma unroll
    for (int i = 0; i < 64; i++) {
      const float factor = i % 2 ? factors.y : factors.x;
      store(rows + (lane / 4 + i % 2 * 8) * ROW_BYTES + i / 2 * 16 + lane % 4 * 4,
            pack_bf16(sums[2 * i] * factor, sums[2 * i + 1] * factor));
    }
    __syncwarp();
#pragma unroll
    for (int row = 0; row < 16; row++)
      if (const int head = warp % 4 * 16 + row; head < heads)
        store(out + head * head_stride + warp / 4 * 256 + 8 * lane, load<uint4>(rows + row * ROW_BYTES + 16 * lane));
  }
};

// Returns the two heads' log-sum-exps. The last `factors` turn the sums into the output.
INLINE float2 score_and_mix(Shared& shared, Mixture& left, Keys keys, float scale_log2, int thread) {
  const int lane = thread % 32;
  float peak[2] = {-1e30f, -1e30f}, total[2] = {}, scores[32] = {};
  wait_for_arrival(&shared.asked, 0);
  uint4 weights[4];
  auto mix_left = [&](u32 tile) {
    left.add(weights, shared.tiles[tile % 2][0]);
    arrive_as_warp(&shared.weighed);
  };
  // A product that was still running at the end of a loop's turn would make the compiler run all of them one by one.
  auto weigh = [&](u32 tile, bool follows) {
    if (follows) mix_left(tile - 1);
    const u64 own = describe(shared_address(shared.tiles[tile % 2]));
    // Were it a constant, CUDA 13.0 would work out all 36 of its places before the loop, and spill them.
    const u64 query = describe(shared_address(shared.query) + (tile >> 31));
#pragma unroll
    for (int half = 0; half < 2; half++) {
      wait_for_arrival(&shared.filled[tile % 2][half], tile / 2 % 2);
      begin_products();
#pragma unroll
      for (int k = 0; k < 4 * (4 + half); k++) {
        const int at = (4 * half + k / 4) * PANEL + k % 4 * 32;
        product<false>(scores, moved(query, at), moved(own, at), half + k > 0);
      }
      commit_products();
      if (half == 0 && follows) {
        wait_for_products<1>();
        arrive_as_warp(&shared.emptied[tile % 2 ^ 1][0]), wait_for_arrival(&shared.taken, tile % 2 ^ 1);
      }
    }
    if (follows) arrive_as_warp(&shared.turn);
    const u32 missing[2] = {__ballot_sync(WARP, shared.missing[tile % 2][lane]),
                            __ballot_sync(WARP, shared.missing[tile % 2][32 + lane])};
    wait_for_products<0>(scores, left.sums);

    float x[32];
#pragma unroll
    for (int i = 0; i < 32; i++) x[i] = scores[i];
    if (missing[0] | missing[1]) {
#pragma unroll
      for (int i = 0; i < 32; i++)
        if (missing[i / 16] >> lane % 4 * 2 & 1 << (i / 4 % 4 * 8 + i % 2)) x[i] = -INF;
    }
    float fades[2];
#pragma unroll
    for (int h = 0; h < 2; h++) {
      float best = fmaxf(x[2 * h], x[2 * h + 1]);
#pragma unroll
      for (int j = 1; j < 8; j++) best = fmaxf(best, fmaxf(x[4 * j + 2 * h], x[4 * j + 2 * h + 1]));
      best = lanes_max<1, 4>(best) * scale_log2;
      const bool moves = best > peak[h] + SLACK;
      fades[h] = moves ? fast_exp2(peak[h] - best) : 1.f;
      peak[h] = moves ? best : peak[h], total[h] *= fades[h];
    }
#pragma unroll
    for (int k = 0; k < 4; k++) {
      auto pair = [&](int i) {
        const float a = fast_exp2(fmaf(x[8 * k + 2 * i], scale_log2, -peak[i % 2]));
        const float b = fast_exp2(fmaf(x[8 * k + 2 * i + 1], scale_log2, -peak[i % 2]));
        total[i % 2] += a + b;
        return pack_bf16(a, b);
      };
      shared.weights[k][thread] = weights[k] = make_uint4(pair(0), pair(1), pair(2), pair(3));
    }
    left.rescale(shared.factors[thread] = make_float2(fades[0], fades[1]));
  };
  if (keys.tiles > 0) {
    weigh(0, false);
    for (u32 tile = 1; tile < keys.tiles; tile++) weigh(tile, true);
    mix_left(keys.tiles - 1);
    wait_for_arrival(&shared.taken, keys.tiles % 2 ^ 1), arrive_as_warp(&shared.turn);
    wait_for_products<0>(left.sums);
  }

  const float sums[2] = {lanes_sum<1, 4>(total[0]), lanes_sum<1, 4>(total[1])};
  auto inverse = [&](int h) { return sums[h] == 0 ? 0.f : __fdividef(1 / DAMPING, sums[h]); };
  auto log_sum = [&](int h) { return sums[h] == 0 ? -INF : (peak[h] + __log2f(sums[h])) * 0.6931471805599453f; };
  shared.factors[thread] = make_float2(inverse(0), inverse(1));
  arrive_as_warp(&shared.weighed);
  return make_float2(log_sum(0), log_sum(1));
}

// The mixer has time to spare, so it also brings FP8 keys into L2 ahead of the loaders. Bfloat16 ones gain nothing.
INLINE void mix(Shared& shared, Mixture& right, const u8* kv, Keys keys, int thread) {
  auto prefetch = [&](int slot) {
    if (FP8 && thread % 2 == 0 && slot >= 0) prefetch_l2(kv + i64(slot) * TOKEN_BYTES, TOKEN_BYTES);
  };
  const int slots[3] = {keys.slot(1, thread / 2), keys.slot(2, thread / 2), keys.slot(3, thread / 2)};
#pragma unroll
  for (int i = 0; i < 3; i++) prefetch(slots[i]);
  for (u32 tile = 0; tile < keys.tiles; tile++) {
    const int ahead = keys.slot(tile + 4, thread / 2);
    wait_for_arrival(&shared.weighed, tile % 2);
    right.rescale(shared.factors[thread]);
    const uint4 weights[4] = {shared.weights[0][thread], shared.weights[1][thread], shared.weights[2][thread],
                              shared.weights[3][thread]};
    arrive_as_warp(&shared.taken);
    wait_for_arrival(&shared.turn, tile % 2);
    right.add(weights, shared.tiles[tile % 2][4]);
    wait_for_products<0>(right.sums);
    arrive_as_warp(&shared.emptied[tile % 2][1]);
    prefetch(ahead);
  }
}

extern "C" __global__ void __launch_bounds__(4 * GROUP, 1) attend_wide(
    const u16* query, i64 query_token, i64 query_head, const u8* kv, const int* table, i64 table_stride,
    const int* positions, const int* rows, u16* out, float* lse, int heads, int topk, float scale_log2) {
  Shared& shared = shared_memory<Shared>();
  const int thread = thread_index<GROUP>(), role = __shfl_sync(WARP, int(threadIdx.x / GROUP), 0);
  const u32 per_token = (heads + HEADS - 1) / HEADS;
  const int token = blockIdx.x / per_token, first_head = blockIdx.x % per_token * HEADS;
  const int length = DENSE ? positions[token] + 1 : min(positions[token] + 1, topk);
  const u32 tiles = (length + KEYS - 1) / KEYS;
  const int begin = tiles * blockIdx.y / gridDim.y, end = tiles * (blockIdx.y + 1) / gridDim.y;
  const Keys keys{table + (DENSE ? rows[token] : token) * table_stride, begin * KEYS, min(end * KEYS, length), u32(end - begin)};
  const i64 part = (i64(token) * heads + first_head) * gridDim.y + blockIdx.y;
  auto finish = [&](Mixture& mixture) {
    let_next_kernel_start();
    wait_for_arrival(&shared.weighed, keys.tiles % 2);
    mixture.write(shared, shared.factors[thread], out + part * LATENT, gridDim.y * LATENT, heads - first_head);
  };
  if (threadIdx.x == 0) open_arrivals(shared.filled[0], 12, GROUP);
  __syncthreads();
  wait_for_previous_kernel();

  if (role == 0) {
    take_registers<208>();
#pragma unroll
    for (int i = 0; i < 4 * PANELS; i++) {
      const int row = i / PANELS, head = min(first_head + thread / 8 + 16 * row, heads - 1);
      copy_async(shared_address(shared.query[i % PANELS]) + 16 * 128 * row + place_of(thread, thread % 8),
                 query + token * query_token + head * query_head + 64 * (i % PANELS) + thread % 8 * 8);
    }
    commit_copies(), wait_for_copies<0>();
#pragma unroll
    for (int row = 0; row < 4 * FP8; row++) {
      u8* rope = shared.query[8] + 16 * 128 * row + place_of(thread, thread % 8);
      auto damped = [&](int i) { return multiply_bf16(load<u32>(rope + 4 * i), pack_bf16(DAMPING, DAMPING)); };
      store(rope, make_uint4(damped(0), damped(1), damped(2), damped(3)));
    }
    publish_shared();
    arrive_as_warp(&shared.asked);
    Mixture left;
    const float2 logs = score_and_mix(shared, left, keys, scale_log2 / DAMPING, thread);
    const int head = thread / 32 * 16 + thread % 32 / 4 + thread % 2 * 8;
    if (thread % 4 < 2 && first_head + head < heads) lse[part + head * gridDim.y] = thread % 2 ? logs.y : logs.x;
    finish(left);
  } else if (role == 1) {
    take_registers<176>();
    Mixture right;
    mix(shared, right, kv, keys, thread);
    finish(right);
  } else {
    give_registers<64>();
    load_tiles(shared, kv, keys, role - 2, thread);
  }
}
