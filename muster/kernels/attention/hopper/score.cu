// Indexer scores over the paged FP8 keys. A block is one warpgroup, and a page is one product's 64 rows: each warp
// streams its own 16 keys of it, so the loop needs no block-wide barrier. With a RATIO, that many of the cache's pages
// stand for one here.
// Defines: HEADS (32 or 64), STAGES, RESIDENT, and QUERIES: 1 for decode, 4 for consecutive tokens of one request.
#include "cache.cuh"

constexpr int PREFETCHED_PAGES = 2;

struct Shared {
  u8 queries[QUERIES][HEADS * INDEX_DIM];  // swizzled as `product_fp8` wants
  struct {
    u8 keys[16 * INDEX_DIM];  // swizzled in the same way, against bank conflicts
    float scales[16];
    u8 unused[64];
  } stages[STAGES][4];
};
SHARED_BYTES(sizeof(Shared))

INLINE int swizzle(int chunk) { return 16 * (chunk ^ (chunk / 8 % 8)); }

struct Share {
  int token, begin, end;  // the first token, and a range of its pages
};

INLINE int pages_to_score(int position, int topk) {
  const int keys = keys_up_to(position);
  return keys > topk ? (keys + PAGE - 1) / PAGE : 0;
}

// Every token that needs scores gets blocks in proportion to its pages, so ragged lengths keep all of them busy.
INLINE Share decode_share(const int* positions, int tokens, int topk) {
  const int lane = threadIdx.x % 32;
  auto pages_of = [&](int token) { return token < tokens ? pages_to_score(positions[token], topk) : 0; };
  int total = 0, active = 0;
  for (int token = lane; token < tokens; token += 32) total += pages_of(token), active += pages_of(token) > 0;
  total = __reduce_add_sync(WARP, total), active = __reduce_add_sync(WARP, active);
  const float blocks_per_page = 0.9999f * (gridDim.x - active) / max(total, 1);  // never rounds up past the grid
  int block = blockIdx.x;
  for (int base = 0; base < tokens; base += 32) {
    const int pages = pages_of(base + lane), blocks = min(pages, 1 + int(pages * blocks_per_page));
    const int through = lanes_scan(blocks);
    if (const u32 reached = __ballot_sync(WARP, block < through)) {
      const int owner = __ffs(reached) - 1;
      const u32 all = __shfl_sync(WARP, pages, owner), parts = __shfl_sync(WARP, blocks, owner);
      const u32 part = block - __shfl_sync(WARP, through - blocks, owner);
      return {base + owner, int(all * part / parts), int(all * (part + 1) / parts)};
    }
    block -= __shfl_sync(WARP, through, 31);
  }
  return {0, 0, 0};
}

INLINE Share prefill_share(const int* positions, int tokens, int topk) {
  const int token = (gridDim.x - 1 - blockIdx.x) * QUERIES, last = positions[min(token + QUERIES, tokens) - 1];
  const int pages = pages_to_score(last, topk);
  return {token, int(pages * blockIdx.y / gridDim.y), int(pages * (blockIdx.y + 1) / gridDim.y)};
}

// Of two lanes that differ in `bit`, the lower gets the sum of their `even` and the upper the sum of their `odd`.
INLINE float trade(float even, float odd, int bit) {
  const bool upper = threadIdx.x & bit;
  return (upper ? odd : even) + __shfl_xor_sync(WARP, upper ? even : odd, bit);
}

extern "C" __global__ void __launch_bounds__(128, RESIDENT) score_pages(
    const u8* index, const u8* query, const float* gates, const int* positions, const int* rows,
    const int* table, i64 table_stride, float* scores, i64 scores_stride, int tokens, int topk) {
  Shared& shared = shared_memory<Shared>();
  const int thread = thread_index<128>(), warp = thread / 32, lane = thread % 32, g = lane / 4, t = lane % 4;
  const Share share = QUERIES == 1 ? decode_share(positions, tokens, topk) : prefill_share(positions, tokens, topk);
  const int count = share.end - share.begin;
  table += rows[share.token] * table_stride;
  auto page_at = [&](int place) {  // the last keys' neighbours may lie past the table's row
    return table[RATIO == 1 ? share.begin + place : min(share.begin * RATIO + place, int(table_stride) - 1)];
  };
  const int own_page = 16 * warp / PAGE_KEYS, own_key = 16 * warp % PAGE_KEYS;
  int ahead[STAGES];
#pragma unroll
  for (int i = 0; i < STAGES; i++) ahead[i] = i < count ? page_at(i * RATIO + own_page) : 0;
  // L2 is coherent, so it may be warmed even while the newest key is still being written.
  if (QUERIES == 1 && thread < min(count, PREFETCHED_PAGES) * RATIO)
    prefetch_l2(index + i64(page_at(thread)) * INDEX_PAGE_BYTES, INDEX_PAGE_BYTES);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (count == 0) return;

  auto fetch = [&](int step, int stage, int page) {
    if (step < count) {
      const u8* source = index + i64(page) * INDEX_PAGE_BYTES + 16 * lane;
      const u8* keys = source + INDEX_DIM * own_key;
      const u32 target = shared_address(&shared.stages[stage][warp]);
#pragma unroll
      for (int i = 0; i < 4; i++) copy_async(target + swizzle(32 * (i % 2) + lane) + i / 2 * 1024, keys + 512 * i);
      if (lane < 4) copy_async(target + 16 * (INDEX_DIM + lane), source + PAGE_KEYS * INDEX_DIM + 4 * own_key);
    }
    commit_copies();
  };

  float gate[QUERIES][HEADS / 4];
#pragma unroll
  for (int q = 0; q < QUERIES; q++) {
    const i64 first_head = i64(min(share.token + q, tokens - 1)) * HEADS;
#pragma unroll
    for (int i = 0; i < HEADS / 16; i++)
      copy_async(shared_address(shared.queries[q]) + swizzle(128 * i + thread),
                 query + first_head * INDEX_DIM + 16 * (128 * i + thread));
#pragma unroll
    for (int i = 0; i < HEADS / 8; i++) {
      const float2 pair = load<float2>(gates + first_head + 8 * i + 2 * t);
      gate[q][2 * i] = pair.x, gate[q][2 * i + 1] = pair.y;
    }
  }
#pragma unroll
  for (int i = 0; i < STAGES - 1; i++) fetch(i, i, ahead[i]);
  int next_page = ahead[STAGES - 1];
  wait_for_copies<STAGES - 2>();
  publish_shared();
  __syncthreads();

  // After the sums over heads, lane t of a quad has both rows of query t, or in decode row t of the only query.
  const bool writes = QUERIES == 1 ? t < 2 : share.token + t < tokens;
  scores += (share.token + (QUERIES == 1 ? 0 : t)) * scores_stride + share.begin * PAGE + 16 * warp + g;
  float dots[2][HEADS / 2] = {};
  for (int step = 0, stage = 0; step < count; step++, stage = stage + 1 == STAGES ? 0 : stage + 1, scores += PAGE) {
    wait_for_copies<STAGES - 2>();
    __syncwarp();
    const auto& mine = shared.stages[stage][warp];
    u32 keys[4][4];
#pragma unroll
    for (int k = 0; k < 4; k++) load_matrices(keys[k], shared_address(mine.keys) + swizzle(lane % 16 * 8 + 2 * k + lane / 16));
    const float scales[2] = {mine.scales[g], mine.scales[g + 8]};
    fetch(step + STAGES - 1, (stage == 0 ? STAGES : stage) - 1, next_page);
    if (step + STAGES < count) next_page = page_at((step + STAGES) * RATIO + own_page);

    auto multiply = [&](int q) {
      begin_products();
#pragma unroll
      for (int k = 0; k < 4; k++)
        product_fp8(dots[q % 2], keys[k], moved(describe(shared_address(shared.queries)), q * HEADS * INDEX_DIM + 32 * k), k > 0);
      commit_products();
    };
    float sums[2][QUERIES];
    multiply(0);
#pragma unroll
    for (int q = 0; q < QUERIES; q++) {
      if (q + 1 < QUERIES) multiply(q + 1), wait_for_products<1>(dots[q % 2]);
      else wait_for_products<0>(dots[q % 2]);
      float parts[4] = {};
#pragma unroll
      for (int i = 0; i < HEADS / 2; i++) parts[i % 4] += fmaxf(dots[q % 2][i], 0.f) * gate[q][i / 4 * 2 + i % 2];
      sums[0][q] = parts[0] + parts[1], sums[1][q] = parts[2] + parts[3];
    }

#if QUERIES == 1
    const float sum = lanes_sum<2, 4>(trade(sums[0][0] * scales[0], sums[1][0] * scales[1], 1));
    if (writes) scores[8 * t] = sum;
#else
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const float sum = trade(trade(sums[row][0], sums[row][1], 1), trade(sums[row][2], sums[row][3], 1), 2);
      if (writes) scores[8 * row] = sum * scales[row];
    }
#endif
  }
}
