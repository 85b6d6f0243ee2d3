// Latent attention for one token and a few heads, over gathered slots.
//
// Keys are the products' rows and heads their 8 columns, so few heads waste nothing. Each of the four warps owns 128
// latent channels, which share a scale in the FP8 cache, and 16 rope channels. It multiplies the e4m3 values as they
// are, widened to float16, and puts the scales on the scores and on the weights: 32 numbers a key instead of 512.
// Defines: HEADS (8, 16 or 32), FP8, DENSE (`table` is the page table, not each token's slots), STAGES, RESIDENT.
//
// With WINDOW it is compressed attention over FP8 entries, as `Keys` in portable/compressed.py describes them. A warp
// then owns 112 channels of e4m3, and its rope channels are values too. All have one scale.
#include "cache.cuh"

#ifndef WINDOW
#define WINDOW 0
#endif

constexpr int KEYS = 32, BANDS = HEADS / 8;  // keys in a tile; groups of 8 heads
constexpr int TOKEN_BYTES = WINDOW ? FP8_ENTRY_BYTES : FP8 ? FP8_TOKEN_BYTES : 2 * (LATENT + ROPE), CHUNKS = TOKEN_BYTES / 16;
constexpr int ROW_BYTES = 16 * (CHUNKS | 1);  // an odd number of chunks puts 8 rows in different banks
constexpr int PLAIN = WINDOW ? LATENT - ROPE : LATENT, OWN = PLAIN / 4;  // the channels that rope leaves; a warp's
constexpr int OWN_BYTES = FP8 ? OWN : 2 * OWN, ROPE_AT = WINDOW ? PLAIN : TOKEN_BYTES - 2 * ROPE;
constexpr int TURNS = (HEADS + 15) / 16;  // of the softmax, where 8 threads take a head

// In base 2. A head's peak moves only when a score passes it by SLACK, which spares most rescaling, and the weights are
// raised by LIFT to use float16's whole range.
constexpr float SLACK = 4, LIFT = 11;

struct Shared {
  u8 tiles[STAGES][KEYS][ROW_BYTES];
  float4 partial[4][HEADS][8];  // each warp's share of the scores
  uint2 weights[HEADS][8];
  float masks[STAGES][KEYS];    // 0 or -inf
  float factors[HEADS];
};
SHARED_BYTES(sizeof(Shared))

// The j-th of the four keys that row group g holds in the scores. The swap keeps both products free of bank conflicts.
INLINE int key_at(int g, int j) { return 8 * j + (g ^ (j % 2)); }

INLINE u32 bf16_to_half(u32 pair) { return pack_half(low_bf16(pair), high_bf16(pair)); }

extern "C" __global__ void __launch_bounds__(128, RESIDENT) attend_latent(
    const u16* query, i64 query_token, i64 query_head, const u8* kv, const int* table, i64 table_stride,
    const int* positions, const int* rows, u16* out, float* lse, int heads, int topk, float scale_log2
#if WINDOW
    , const u8* own, const u8* ring, int ring_length, int ratio, int are_chosen, int block, const float* sinks,
    const float* rope_table, float eps
#endif
) {
  Shared& shared = shared_memory<Shared>();
  const int thread = thread_index<128>(), warp = thread / 32, lane = thread % 32, g = lane / 4, t = lane % 4;
  const u32 per_token = (heads + HEADS - 1) / HEADS;
  const int token = blockIdx.x / per_token, first_head = blockIdx.x % per_token * HEADS;
#if WINDOW
  // The window's keys come first, from the newest backwards. The `fresh` ones are the step's own.
  const int position = positions[token], row = rows[block ? token / block : token];
  const int last = block ? token - token % block + block - 1 : token;
  const int newest = block && position >= 0 ? positions[last + 1 - block] + block - 1 : position;
  const int near = min(newest + 1, WINDOW + block), length = near + min((position + 1) / ratio, topk);
  int fresh = 0;
  if (!block)
    for (int back = lane; back < min(near, token + 1); back += 32)
      fresh += rows[token - back] == row & positions[token - back] == position - back;
  fresh = block + __reduce_add_sync(WARP, fresh);
  const int ring_place = fresh + max(newest - fresh, 0) % ring_length;  // less `at`, it is a key's place in the ring
  const float* angles = rope_table + i64(max(position, 0)) * ROPE + 8 * warp;
  const float cosines[2] = {angles[t], angles[t + 4]}, sines[2] = {angles[ROPE / 2 + t], angles[ROPE / 2 + t + 4]};
  table += (are_chosen ? token : row) * table_stride;
#else
  const int length = DENSE ? positions[token] + 1 : min(positions[token] + 1, topk);
  table += (DENSE ? rows[token] : token) * table_stride;
#endif
  const u32 tiles = (length + KEYS - 1) / KEYS;
  const int begin = tiles * blockIdx.y / gridDim.y, count = tiles * (blockIdx.y + 1) / gridDim.y - begin;
  wait_for_previous_kernel();
  if (gridDim.y > 1) let_next_kernel_start();

  // Eight lanes copy a key, a 128-byte line of it at a time, and a thread serves two keys of each tile.
  const int my_key = thread / 8;
  auto slot_at = [&](int step, int half) {
    const int at = (begin + step) * KEYS + my_key + 16 * half;
    if (step >= count || at >= length) return -1;
#if WINDOW
    if (at < fresh) return last - at;
    if (at < near) return row * ring_length + ring_place - at + (at > ring_place ? ring_length : 0);
    return table[are_chosen ? at - near : (at - near + 1) * (ratio / PAGE) - 1];
#else
    return DENSE ? table[at / PAGE] * PAGE + at % PAGE : table[at];
#endif
  };
  auto fetch = [&](int step, int stage, const int (&slots)[2]) {
    if (step < count) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const bool real = slots[half] >= 0;
        const int slot = max(slots[half], 0), chunk = lane % 8 - slot % 8 * CHUNKS % 8;
        const u8* source = kv;
#if WINDOW
        const int at = (begin + step) * KEYS + my_key + 16 * half;
        source = at < fresh || !real ? own : at < near ? ring : kv;
#endif
        source += i64(slot) * TOKEN_BYTES + 16 * chunk;
        const u32 target = shared_address(shared.tiles[stage][my_key + 16 * half]) + 16 * chunk;
#pragma unroll
        for (int line = 0; line < (CHUNKS + (FP8 ? 14 : 7)) / 8; line++)
          if (!FP8 || (line == 0 ? chunk >= 0 : 8 * line + 8 <= CHUNKS || 8 * line + chunk < CHUNKS))
            copy_async(target + 128 * line, source + 128 * line, real);
        if (lane % 8 == 0) shared.masks[stage][my_key + 16 * half] = real ? 0.f : -INF;
      }
    }
    commit_copies();
  };
  int ahead[STAGES][2];
#pragma unroll
  for (int i = 0; i < STAGES; i++) ahead[i][0] = slot_at(i, 0), ahead[i][1] = slot_at(i, 1);

  // A lane reads four FP8 channels in a row where the product expects two and two, so the query is permuted to match.
  u32 queries[BANDS][9][2];
#pragma unroll
  for (int band = 0; band < BANDS; band++) {
    const u16* source = query + token * query_token + min(first_head + 8 * band + g, heads - 1) * query_head;
#pragma unroll
    for (int k = 0; k < 9; k++) {
      const u16* at = source + (k < 8 ? OWN * warp + 16 * k : PLAIN + 16 * warp);
      if (FP8 && k < 8) {
        const uint2 four = load<uint2>(at + 4 * t);
        queries[band][k][0] = four.x, queries[band][k][1] = four.y;
      } else {
        queries[band][k][0] = load<u32>(at + 2 * t), queries[band][k][1] = load<u32>(at + 2 * t + 8);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < STAGES - 1; i++) fetch(i, i, ahead[i]);
  int (&next_slots)[2] = ahead[STAGES - 1];
#if WINDOW
  // Each head is normed and turned here. Its eighth piece is the next warp's first, and is not used.
#pragma unroll
  for (int band = 0; band < BANDS; band++) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 18; i++) {
      const u32 pair = i / 2 == 7 ? 0 : queries[band][i / 2][i % 2];
      squares += low_bf16(pair) * low_bf16(pair) + high_bf16(pair) * high_bf16(pair);
    }
    squares = lanes_sum<1, 4>(squares);
    if (t == 0) shared.partial[warp][8 * band + g][0].x = squares;
  }
  __syncthreads();
#pragma unroll
  for (int band = 0; band < BANDS; band++) {
    const float gain = rsqrtf(lanes_sum<1, 4>(shared.partial[t][8 * band + g][0].x) / LATENT + eps);
#pragma unroll
    for (int i = 0; i < 18; i++) {
      u32& pair = queries[band][i / 2][i % 2];
      const float a = low_bf16(pair) * gain, b = high_bf16(pair) * gain, cos = cosines[i % 2], sin = sines[i % 2];
      pair = i < 16 ? pack_half(a, b) : pack_half(a * cos - b * sin, b * cos + a * sin);
    }
  }
#else
  if constexpr (FP8) {
#pragma unroll
    for (int i = 0; i < BANDS * 16; i++) {
      u32& pair = queries[i / 16][i / 2 % 8][i % 2];
      pair = bf16_to_half(pair);
    }
  }
#endif

  // The rows that this lane names to `load_matrices`: for the scores, and for the values in the order of `weights`.
  const int score_row = key_at(lane % 8, lane / 8 % 2) * ROW_BYTES + lane / 16 * 16;
  const int value_row = key_at((lane & 6) + lane / 16, lane / 8 % 2 * 2 + lane % 2) * ROW_BYTES;

  float mixed[8][BANDS][4] = {};
  float unit = FP8 ? 1e-30f : 1.f;  // the largest scale so far; `mixed` counts in it
  float peak[TURNS], total[TURNS] = {};
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) peak[turn] = -1e30f;
#if WINDOW
  if (blockIdx.y == 0) {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      peak[turn] = sinks[min(first_head + 16 * turn + thread / 8, heads - 1)] * LOG2_E;
      total[turn] = thread % 8 == 0 ? fast_exp2(LIFT) : 0.f;
    }
  }
#endif

  for (int step = 0, stage = 0; step < count; step++, stage = stage + 1 == STAGES ? 0 : stage + 1) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    fetch(step + STAGES - 1, (stage == 0 ? STAGES : stage) - 1, next_slots);
    next_slots[0] = slot_at(step + STAGES, 0), next_slots[1] = slot_at(step + STAGES, 1);
    const u32 tile = shared_address(shared.tiles[stage]);

    float scales[4], scores[2][BANDS][4] = {};
#pragma unroll
    for (int j = 0; j < 4; j++)
      scales[j] = FP8 ? load<float>(&shared.tiles[stage][key_at(g, j)][WINDOW ? LATENT + ROPE : LATENT + 4 * warp]) : 1.f;
#pragma unroll
    for (int piece = 0; piece < (OWN_BYTES + 31) / 32; piece++) {
#pragma unroll
      for (int m = 0; m < 2; m++) {
        u32 raw[4];
        load_matrices(raw, tile + score_row + 16 * m * ROW_BYTES + OWN_BYTES * warp + 32 * piece);
#pragma unroll
        for (int half = 0; half < (FP8 && 32 * piece + 16 < OWN_BYTES ? 2 : 1); half++) {
          u32 keys[4] = {raw[0], raw[1], raw[2], raw[3]};
          if constexpr (FP8) widen_fp8(raw[2 * half], keys[0], keys[2]), widen_fp8(raw[2 * half + 1], keys[1], keys[3]);
          const int k = FP8 ? 2 * piece + half : piece;
#pragma unroll
          for (int band = 0; band < BANDS; band++)
            mma<FP8>(scores[m][band], keys, queries[band][k][0], queries[band][k][1]);
        }
      }
    }
#pragma unroll
    for (int m = 0; m < 2; m++) {
      u32 turned[4];
      load_matrices(turned, tile + score_row + 16 * m * ROW_BYTES + ROPE_AT + 32 * warp);
#pragma unroll
      for (int band = 0; band < BANDS; band++) {
        if constexpr (WINDOW > 0) mma<true>(scores[m][band], turned, queries[band][8][0], queries[band][8][1]);
#pragma unroll
        for (int i = 0; i < 4; i++) scores[m][band][i] *= scales[2 * m + i / 2];
        if constexpr (WINDOW == 0) mma<false>(scores[m][band], turned, queries[band][8][0], queries[band][8][1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * BANDS; i++) {
      const int band = i / 2, e = i % 2;
      shared.partial[warp][8 * band + 2 * t + e][g ^ (2 * t)] =
          make_float4(scores[0][band][e], scores[0][band][e + 2], scores[1][band][e], scores[1][band][e + 2]);
    }

    // The scales as float16 fractions of `unit`, moved to the lanes that will hold those keys' weights.
    u32 fractions[4];
    float shrink = 1.f;
    if constexpr (FP8) {
      const float mine = fmaxf(fmaxf(scales[0], scales[1]), fmaxf(scales[2], scales[3]));
      const float largest = __uint_as_float(__reduce_max_sync(WARP, __float_as_uint(mine)));
      if (largest > unit) shrink = __fdividef(unit, largest), unit = largest;
      const float inverse = __fdividef(1.f, unit);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u32 pair = pack_half(scales[i % 2 * 2] * inverse, scales[i % 2 * 2 + 1] * inverse);
        fractions[i] = __shfl_sync(WARP, pair, 4 * (2 * t + i / 2));
      }
    }
    __syncthreads();

    if (HEADS >= 16 || thread < 8 * HEADS) {
#pragma unroll
      for (int turn = 0; turn < TURNS; turn++) {
        const int head = 16 * turn + thread / 8, group = thread % 8;
        float x[4] = {};
#pragma unroll
        for (int from = 0; from < 4; from++) {
          const float4 part = shared.partial[from][head][group ^ (head & 6)];
          x[0] += part.x, x[1] += part.y, x[2] += part.z, x[3] += part.w;
        }
#pragma unroll
        for (int j = 0; j < 4; j++) x[j] = fmaf(x[j], scale_log2, shared.masks[stage][key_at(group, j)]);
        const float best = lanes_max<1, 8>(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])));
        float fade = 1.f;
        if (best > peak[turn] + SLACK) fade = fast_exp2(peak[turn] - best), peak[turn] = best;
#pragma unroll
        for (int j = 0; j < 4; j++) x[j] = fast_exp2(x[j] - peak[turn] + LIFT);
        total[turn] = fmaf(total[turn], fade, x[0] + x[1] + x[2] + x[3]);
        shared.weights[head][group] = FP8 ? make_uint2(pack_half(x[0], x[1]), pack_half(x[2], x[3]))
                                          : make_uint2(pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]));
        if (group == 0) shared.factors[head] = fade;
      }
    }
    __syncthreads();

    u32 weights[BANDS][4];
    float factors[BANDS][2];
    bool moved = false;
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
      const uint4 eight = load<uint4>(&shared.weights[8 * band + g][2 * t]);
      const u32 pairs[4] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
      for (int i = 0; i < 4; i++) weights[band][i] = FP8 ? multiply_halves(pairs[i], fractions[i]) : pairs[i];
#pragma unroll
      for (int e = 0; e < 2; e++) {
        factors[band][e] = shared.factors[8 * band + 2 * t + e] * shrink;
        moved |= factors[band][e] != 1.f;
      }
    }
    if (__any_sync(WARP, moved)) {
#pragma unroll
      for (int i = 0; i < 32 * BANDS; i++) mixed[i / 4 % 8][i / 32][i % 4] *= factors[i / 32][i % 2];
    }
#pragma unroll
    for (int c = 0; c < 8; c++) {
      // Rows g and g + 8 of `mixed[c]` are channels 2g and 2g + 1 of its 16 if they are e4m3, else g and g + 8.
      const bool is_turned = 16 * c == OWN;
      const u32 first = tile + value_row + (is_turned ? ROPE_AT + 32 * warp : OWN_BYTES * warp + (FP8 ? 16 : 32) * c);
      u32 rows_g[4], rows_g8[4];
      load_matrices_transposed(rows_g, first);
      if (FP8 && !is_turned) {
#pragma unroll
        for (int i = 0; i < 4; i++) widen_fp8(__byte_perm(rows_g[i], 0, 0x3120), rows_g[i], rows_g8[i]);
      } else {
        load_matrices_transposed(rows_g8, first + 16);
      }
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
        const u32 values[4] = {rows_g[k], rows_g8[k], rows_g[k + 1], rows_g8[k + 1]};
#pragma unroll
        for (int band = 0; band < BANDS; band++) mma<FP8>(mixed[c][band], values, weights[band][k], weights[band][k + 1]);
      }
    }
  }

  let_next_kernel_start();
  auto part_of = [&](int head) { return (i64(token) * heads + first_head + head) * gridDim.y + blockIdx.y; };
  __syncthreads();
  if (HEADS >= 16 || thread < 8 * HEADS) {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      const int head = 16 * turn + thread / 8;
      const float sum = lanes_sum<1, 8>(total[turn]);
      if (thread % 8 == 0 && first_head + head < heads) {
        shared.factors[head] = sum == 0 ? 0.f : __fdividef(1.f, sum);
        lse[part_of(head)] = sum == 0 ? -INF : (peak[turn] - LIFT + __log2f(sum)) * 0.6931471805599453f;
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * BANDS; i++) {
    const int band = i / 2, e = i % 2, head = 8 * band + 2 * t + e;
#if WINDOW
    // The values were turned, being keys too, so they are turned back. A pair's channels are four lanes apart.
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float cos = __shfl_sync(WARP, cosines[half], g / 2), sin = __shfl_sync(WARP, sines[half], g / 2);
      float& value = mixed[7][band][e + 2 * half];
      value = value * cos + __shfl_xor_sync(WARP, value, 4) * (g % 2 ? -sin : sin);
    }
#endif
    if (first_head + head >= heads) continue;
    const float factor = shared.factors[head] * unit;
    u16* target = out + part_of(head) * LATENT;
#pragma unroll
    for (int c = 0; c < 8; c++) {
      const u32 pair = pack_bf16(mixed[c][band][e] * factor, mixed[c][band][e + 2] * factor);
      u16* first = target + (16 * c == OWN ? PLAIN + 16 * warp : OWN * warp + 16 * c);
      if (FP8 && 16 * c < OWN) store(first + 2 * g, pair);
      else first[g] = u16(pair), first[g + 8] = u16(pair >> 16);
    }
  }
}
