// Exact top-k, written out as cache slots in order of position. Of equal scores the earlier positions win.
//
// A cluster of blocks takes a row, each block a slice. A sample gives the range of the scores, one histogram over that
// range finds the bin that holds the k-th, and the few scores in that bin are ranked against each other. Any map to
// bins that keeps the order gives the same answer, so the sample affects only the speed. A crowded bin is narrowed
// first, by histograms over the digits of (score, position).
// It does not let the next kernel start early, whose blocks would pile onto the multiprocessors that it leaves free.
// Defines: THREADS; CLUSTER; ALONE, the length up to which one block is quicker than a cluster with its barriers; and
// SLICE, the most scores that a block can be given.
#include "cache.cuh"

constexpr int BINS = 1024, OWN_BINS = BINS / THREADS, WARPS = THREADS / 32;
constexpr int CANDIDATES = 256, DIGIT_BITS = 10, POSITION_BITS = 28, KEY_BITS = 32 + POSITION_BITS;
constexpr int GATHERED = 2048;  // slots. Single ones are slow to store, so a lone block writes them together.
constexpr u32 LAST_POSITION = (1 << POSITION_BITS) - 1;

struct Shared {
  u64 candidates[CANDIDATES];
  int counts[BINS];
  int slots[GATHERED];
  u32 marks[SLICE / 32];  // a bit for each score of the slice
  int pages[SLICE / PAGE_KEYS];
  int per_warp[32];
  float lows[32], highs[32];
  int above[CLUSTER];  // how many scores each block has over the candidates
  int bin, wanted, crowd, filled, winners_before;
};
SHARED_BYTES(sizeof(Shared))

// Unique, and larger for the better of two scores. Adding zero makes the two zeros one.
INLINE u64 key_of(float score, int position) {
  const u32 bits = __float_as_uint(__fadd_rn(score, 0.f));
  return u64(bits ^ (u32(int(bits) >> 31) | 0x80000000)) << POSITION_BITS | (LAST_POSITION - position);
}

struct Binning {
  float slope, offset;
  // Adding 2^23 leaves the rounded integer in the low bits. NaN lands in bin 0.
  INLINE int operator()(float score) const {
    return __float_as_uint(fmaf(__saturatef(fmaf(score, slope, offset)), BINS - 1, 8388608.f)) - 0x4B000000;
  }
};

template <int BLOCKS> INLINE void sync_row() {
  if constexpr (BLOCKS > 1) sync_cluster(); else __syncthreads();
}
template <int BLOCKS, class T> INLINE T& of_block(T& mine, int rank) {
  if constexpr (BLOCKS > 1) return *in_block(&mine, rank); else return mine;
}

// The sum over the threads before this one. Two calls need a barrier between them.
INLINE int block_scan(Shared& shared, int x) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, through = lanes_scan(x);
  if (lane == 31) shared.per_warp[warp] = through;
  __syncthreads();
  return through - x + __reduce_add_sync(WARP, lane < warp ? shared.per_warp[lane] : 0);
}

// Finds the bin of the whole row's histogram that holds the `wanted`-th best, and how many are wanted from that bin.
template <int BLOCKS> INLINE void find_bin(Shared& shared, int wanted) {
  sync_row<BLOCKS>();
  const int top = BINS - 1 - threadIdx.x * OWN_BINS;
  int counts[OWN_BINS] = {}, sum = 0;
#pragma unroll
  for (int i = 0; i < OWN_BINS; i++) {
#pragma unroll
    for (int rank = 0; rank < BLOCKS; rank++) counts[i] += of_block<BLOCKS>(shared.counts[top - i], rank);
    sum += counts[i];
  }
  wanted -= block_scan(shared, sum);
#pragma unroll
  for (int i = 0; i < OWN_BINS; wanted -= counts[i++])
    if (0 < wanted && wanted <= counts[i]) shared.bin = top - i, shared.wanted = wanted, shared.crowd = counts[i];
  __syncthreads();
}

struct Eight {
  float score[8];
};

// A block's part of a row, in groups of eight scores. The last group may run into the row's padding.
struct Slice {
  const float* scores;
  int begin, length;

  INLINE int groups() const { return (length + 7) / 8; }
  INLINE Eight read(int group) const {
    if (group >= groups()) return {};
    const float4 a = load<float4>(scores + 8 * group), b = load<float4>(scores + 8 * group + 4);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
  // Calls visit(group, scores, how many are real). The thread's first two groups are kept in registers.
  template <class Visit> INLINE void each(const Eight (&kept)[2], Visit visit) const {
    Eight now[2] = {kept[0], kept[1]};
    for (int group = threadIdx.x; group < groups(); group += 2 * THREADS) {
      const Eight next[2] = {read(group + 2 * THREADS), read(group + 3 * THREADS)};
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const int at = group + i * THREADS, real = length - 8 * at;
        if (real >= 8) visit(at, now[i], 8);
        else if (real > 0) visit(at, now[i], real);
        now[i] = next[i];
      }
    }
  }
};

// A row of more than k scores, shared by BLOCKS blocks of which this is number `rank`.
template <int BLOCKS> INLINE void select_row(const float* scores, const int* table, int* out, int length, int k, int rank) {
  Shared& shared = shared_memory<Shared>();
  const int thread = thread_index<THREADS>(), warp = thread / 32, lane = thread % 32;
  const int share = (length + BLOCKS * PAGE - 1) / (BLOCKS * PAGE) * PAGE, begin = rank * share;
  const Slice slice{scores + begin, begin, max(0, min(share, length - begin))};
  for (int i = thread; i * PAGE_KEYS < slice.length; i += THREADS) shared.pages[i] = table[begin / PAGE_KEYS + i];
  for (int i = thread; i < BINS; i += THREADS) shared.counts[i] = 0;
  if (thread == 0) shared.filled = shared.winners_before = 0;
  wait_for_previous_kernel();

  const float sample = scores[min(i64(length) * (thread / 4) / (THREADS / 4) + thread % 4, i64(length - 1))];
  const Eight kept[2] = {slice.read(thread), slice.read(thread + THREADS)};
  float low = lanes_max(-sample), high = lanes_max(sample);
  if (lane == 0) shared.lows[warp] = low, shared.highs[warp] = high;
  __syncthreads();
  low = -lanes_max<1, WARPS>(shared.lows[lane % WARPS]), high = lanes_max<1, WARPS>(shared.highs[lane % WARPS]);
  const float slope = high - low > 1e-30f ? __fdividef(0.75f, high - low) : 0.f;  // leaves room above the sample
  const Binning bin_of{slope, -low * slope};

  slice.each(kept, [&](int, const Eight& eight, int real) {
#pragma unroll
    for (int i = 0; i < 8; i++)
      if (i < real) atomicAdd(&shared.counts[bin_of(eight.score[i])], 1);
  });
  find_bin<BLOCKS>(shared, k);
  const int bin = shared.bin;

  // The candidates are the scores in `bin` whose key, shifted, equals `prefix`.
  int shift = KEY_BITS;
  u64 prefix = 0;
  while (shared.crowd > CANDIDATES) {
    const int wanted = shared.wanted;
    sync_row<BLOCKS>();
    for (int i = thread; i < BINS; i += THREADS) shared.counts[i] = 0;
    __syncthreads();
    for (int at = thread; at < slice.length; at += THREADS) {
      const u64 key = key_of(slice.scores[at], begin + at);
      if (bin_of(slice.scores[at]) == bin && key >> shift == prefix)
        atomicAdd(&shared.counts[(key >> (shift - DIGIT_BITS)) % BINS], 1);
    }
    find_bin<BLOCKS>(shared, wanted);
    shift -= DIGIT_BITS, prefix = prefix << DIGIT_BITS | shared.bin;
  }
  const int wanted = shared.wanted, crowd = shared.crowd;

  // Mark what is sure to be taken, and hand the candidates to every block.
  int first_place = 0;
  if constexpr (BLOCKS > 1)
    first_place = __reduce_add_sync(WARP, lane < rank ? of_block<BLOCKS>(shared.counts[shared.bin], lane) : 0);
  u8* marks = reinterpret_cast<u8*>(shared.marks);
  int above = 0;
  slice.each(kept, [&](int group, const Eight& eight, int real) {
    u32 over = 0, level = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int mine = bin_of(eight.score[i]);
      if (i < real) over |= u32(mine > bin) << i, level |= u32(mine == bin) << i;
    }
    for (; level; level &= level - 1) {
      const int i = __ffs(level) - 1;
      const u64 key = key_of(slice.scores[8 * group + i], begin + 8 * group + i);
      over |= u32(key >> shift > prefix) << i;
      if (key >> shift != prefix) continue;
      const int place = first_place + atomicAdd(&shared.filled, 1);
#pragma unroll
      for (int peer = 0; peer < BLOCKS; peer++) of_block<BLOCKS>(shared.candidates[place], peer) = key;
    }
    marks[group] = over, above += __popc(over);
  });
  if constexpr (BLOCKS > 1) {
    above = __reduce_add_sync(WARP, above);
    if (lane == 0) shared.per_warp[warp] = above;
    __syncthreads();
    if (warp == 0) {
      above = __reduce_add_sync(WARP, lane < WARPS ? shared.per_warp[lane] : 0);
      if (lane < BLOCKS) of_block<BLOCKS>(shared.above[rank], lane) = above;
    }
  }
  sync_row<BLOCKS>();

  for (int i = warp; i < crowd; i += WARPS) {
    const u64 key = shared.candidates[i];
    int better = 0;
    for (int other = lane; other < crowd; other += 32) better += shared.candidates[other] > key;
    const int at = int(LAST_POSITION - (key & LAST_POSITION)) - begin;
    if (__reduce_add_sync(WARP, better) < wanted && lane == 0) {
      if (at < 0) atomicAdd(&shared.winners_before, 1);
      else if (at < slice.length) atomicOr(&shared.marks[at / 32], 1u << at % 32);
    }
  }
  __syncthreads();

  const int each = (slice.groups() + THREADS - 1) / THREADS, from = thread * each, to = min(from + each, slice.groups());
  int taken = 0;
  for (int group = from; group < to; group++) taken += __popc(marks[group]);
  const bool gathers = BLOCKS == 1 && k <= GATHERED;
  int* target = (gathers ? shared.slots : out) + block_scan(shared, taken) + shared.winners_before;
#pragma unroll
  for (int peer = 0; peer < BLOCKS - 1; peer++) target += peer < rank ? shared.above[peer] : 0;
  for (int group = from; group < to; group++) {
    const int slot = shared.pages[group / (PAGE_KEYS / 8)] * PAGE_KEYS + group % (PAGE_KEYS / 8) * 8;
    for (u32 bits = marks[group]; bits; bits &= bits - 1) *target++ = slot + __ffs(bits) - 1;
  }
  if (!gathers) return;
  __syncthreads();
  for (int i = thread; i < k; i += THREADS) out[i] = shared.slots[i];
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
top_k(const float* scores, i64 scores_stride, const int* positions, const int* rows, const int* table,
      i64 table_stride, int* out, int k) {
  const int token = blockIdx.x / CLUSTER, rank = blockIdx.x % CLUSTER, length = keys_up_to(positions[token]);
  table += rows[token] * table_stride, scores += token * scores_stride, out += i64(token) * k;
  if (length <= k) {
    wait_for_previous_kernel();
    for (int at = rank * THREADS + threadIdx.x; at < k; at += CLUSTER * THREADS)
      out[at] = at < length ? table[at / PAGE_KEYS] * PAGE_KEYS + at % PAGE_KEYS : -1;
  } else if (CLUSTER > 1 && length > ALONE) {
    select_row<CLUSTER>(scores, table, out, length, k, rank);
  } else if (rank == 0) {
    select_row<1>(scores, table, out, length, k, 0);
  }
}
