// Causal attention of a prompt's tokens to keys and values that lie end to end, under a selection's mask if there is one.
//
// A block takes 128 tokens and one head. One warp has the keys copied, and one the values. Two warpgroups have 64 tokens
// each, and work out one tile's softmax while the tile before is multiplied by its values. A key has PLAIN channels of its
// head's own, and then TURNED that all heads share. flash.py says what the arguments are.
// Defines: PLAIN, TURNED (0 or 64), VALUE (128 or 256).
#include "tiles.cuh"

constexpr int KEYS = VALUE > 128 ? 64 : 128, STAGES = 2;
constexpr int BOX = 64 * 128, STRIPS = (PLAIN + TURNED) / 64;  // a box has 64 rows of a strip of 64 channels

struct Shared {
  u8 queries[2][STRIPS][BOX], keys[STAGES][STRIPS][KEYS / 64][BOX], values[STAGES][KEYS / 64][VALUE / 64][BOX];
  u64 filled[2][STAGES], emptied[2][STAGES];  // of the keys, and of the values
};
SHARED_BYTES(sizeof(Shared))

struct Maps {
  TensorMap own, common;
};
struct Stretch {
  int token, count, position, first_key;
};

// A thread's scores are those of keys 8j + 2t and the next. This has bit 2j, and the next, for those among the first `seen`.
INLINE u32 causal_bits(int seen, int t) {
  const int own = max(seen - 2 * t, 0), count = own / 8 * 2 + min(own % 8, 2);
  return count >= 32 ? ~0u : (1u << count) - 1;
}

extern "C" __global__ void __launch_bounds__(384, 1) flash(
    const u16* query, i64 query_token, i64 query_head, u8* out, i64 out_token, const Stretch* stretches, const u32* mask,
    int mask_stride, int topk, int sharers, int head_stride, int first_value, float scale_log2,
    const __grid_constant__ Maps maps) {
  Shared& shared = shared_memory<Shared>();
  const int thread = thread_index<128>(), warp = thread / 32, lane = thread % 32, g = lane / 4, t = lane % 4;
  const int group = __shfl_sync(WARP, threadIdx.x / 128, 0), head = blockIdx.x;
  if (threadIdx.x == 0) open_arrivals(shared.filled[0], 2 * STAGES, 1), open_arrivals(shared.emptied[0], 2 * STAGES, 256);
  __syncthreads();
  wait_for_previous_kernel();
  const Stretch stretch = stretches[blockIdx.y];
  const int tiles = (stretch.position + stretch.count + KEYS - 1) / KEYS;

  if (group == 2) {
    give_registers<24>();
    if (lane > 0 || warp > 1) return;
    const int left = 2 * (head / sharers * head_stride + warp * first_value);
    Ring<STAGES> ring;
    for (int tile = 0; tile < tiles; tile++, ring.advance()) {
      u64* filled = &shared.filled[warp][ring.stage];
      wait_for_arrival(&shared.emptied[warp][ring.stage], ring.lap ^ 1);
      expect_bytes(filled, warp ? sizeof shared.values[0] : sizeof shared.keys[0]);
#pragma unroll
      for (int box = 0; box < KEYS / 64; box++) {
        const int top = stretch.first_key + tile * KEYS + 64 * box;
        if (warp) {
          for (int strip = 0; strip < VALUE / 64; strip++)
            copy_box(shared.values[ring.stage][box][strip], maps.own, left + 128 * strip, top, filled, EVICT_NORMAL);
        } else {
          for (int strip = 0; strip < PLAIN / 64; strip++)
            copy_box(shared.keys[ring.stage][strip][box], maps.own, left + 128 * strip, top, filled, EVICT_NORMAL);
          if (TURNED) copy_box(shared.keys[ring.stage][STRIPS - 1][box], maps.common, 0, top, filled, EVICT_NORMAL);
        }
      }
    }
  } else {
    take_registers<240>();
    const int top = 64 * group + 16 * warp, last = stretch.count - 1;
    auto& queries = shared.queries[group];
#pragma unroll
    for (int i = 0; i < 4 * STRIPS; i++) {
      const int row = i % 4 * 16 + thread / 8, token = stretch.token + min(64 * group + row, last);
      copy_async(shared_address(queries[i / 4]) + swizzled(row, thread % 8),
                 query + token * query_token + head * query_head + i / 4 * 64 + thread % 8 * 8);
    }
    wait_for_all_copies();
    publish_shared();
    sync_warpgroup();

    const bool selects = mask && stretch.position + last >= topk;
    const int rows[2] = {min(top + g, last), min(top + g + 8, last)};
    float scores[KEYS / 2], mixed[VALUE / 2] = {}, peak[2] = {-1e30f, -1e30f}, total[2] = {}, fade[2];
    uint4 weights[KEYS / 16];
    u32 bits[2];

    auto score = [&](int tile) {
      const u64 first_query = describe(shared_address(queries)), first_key = describe(shared_address(shared.keys[tile % STAGES]));
      begin_products();
#pragma unroll
      for (int k = 0; k < 4 * STRIPS; k++)
        product<false>(scores, moved(first_query, k / 4 * BOX + k % 4 * 32), moved(first_key, k / 4 * KEYS * 128 + k % 4 * 32), k > 0);
      commit_products();
    };
    auto mix = [&](int tile) {
      const u64 first = describe(shared_address(shared.values[tile % STAGES]));
      begin_products();
#pragma unroll
      for (int k = 0; k < KEYS / 16; k++) product_across(mixed, weights[k], moved(first, k / 4 * VALUE * 128 + k % 4 * 2048));
      commit_products();
    };
    auto await_keys = [&](int tile) {
#pragma unroll
      for (int r = 0; r < 2; r++)
        if (selects) bits[r] = mask[(stretch.token + rows[r]) * mask_stride + tile * KEYS / 128 * 4 + t];
      wait_for_arrival(&shared.filled[0][tile % STAGES], tile / STAGES % 2);
    };
    auto await_values = [&](int tile) { wait_for_arrival(&shared.filled[1][tile % STAGES], tile / STAGES % 2); };
    auto soften = [&](int tile) {
      arrive_as_warp(&shared.emptied[0][tile % STAGES]);
      if (selects || (tile + 1) * KEYS > stretch.position + 1) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
          const u32 seen = selects ? bits[r] >> tile * KEYS % 128 / 4 : causal_bits(stretch.position + rows[r] + 1 - tile * KEYS, t);
#pragma unroll
          for (int i = 0; i < KEYS / 4; i++)
            if (!(seen >> i & 1)) scores[i / 2 * 4 + 2 * r + i % 2] = -INF;
        }
      }
#pragma unroll
      for (int r = 0; r < 2; r++) {
        float best[2] = {-INF, -INF}, sums[2] = {};
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) best[i % 2] = fmaxf(best[i % 2], scores[i / 2 * 4 + 2 * r + i % 2]);
        const float higher = fmaxf(peak[r], lanes_max<1, 4>(fmaxf(best[0], best[1])) * scale_log2);
        fade[r] = fast_exp2(peak[r] - higher), peak[r] = higher;
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
          float& each = scores[i / 2 * 4 + 2 * r + i % 2];
          each = fast_exp2(fmaf(each, scale_log2, -higher)), sums[i % 2] += each;
        }
        total[r] = fmaf(total[r], fade[r], sums[0] + sums[1]);
      }
    };
    auto round_weights = [&] {
#pragma unroll
      for (int k = 0; k < KEYS / 16; k++) {
        const float* c = scores + 8 * k;
        weights[k] = make_uint4(pack_bf16(c[0], c[1]), pack_bf16(c[2], c[3]), pack_bf16(c[4], c[5]), pack_bf16(c[6], c[7]));
      }
    };

    if (tiles > 0) {
      await_keys(0), score(0);
      wait_for_products<0>(scores);
      soften(0), round_weights();
      if (tiles > 1) await_keys(1);
#pragma unroll 1
      for (int tile = 1; tile < tiles; tile++) {
        await_values(tile - 1);
        score(tile), mix(tile - 1);
        wait_for_products<1>(scores);
        soften(tile);
        pin(scores);
        if (tile + 1 < tiles) await_keys(tile + 1);  // here, its loop keeps ptxas from moving the next wait up
        wait_for_products<0>(mixed);
        arrive_as_warp(&shared.emptied[1][(tile - 1) % STAGES]);
        round_weights();
#pragma unroll
        for (int i = 0; i < VALUE / 2; i++) mixed[i] *= fade[i / 2 % 2];
        pin(mixed);
      }
      await_values(tiles - 1), mix(tiles - 1);
      wait_for_products<0>(mixed);
    }

    sync_warpgroup();  // the queries' place now stages the results
    float gains[2];
#pragma unroll
    for (int r = 0; r < 2; r++) total[r] = lanes_sum<1, 4>(total[r]), gains[r] = total[r] == 0 ? 0.f : __fdividef(1.f, total[r]);
    const int target = top + lane % 16 <= last ? stretch.token + top + lane % 16 : -1;
#pragma unroll
    for (int strip = 0; strip < VALUE / 64; strip++) {
      stage_rows(queries[0] + 2048 * warp, mixed + 32 * strip, gains[0], gains[1]);
      write_rows(queries[0] + 2048 * warp, out + 2 * (head * VALUE + 64 * strip), 2 * out_token, target);
    }
  }
}
