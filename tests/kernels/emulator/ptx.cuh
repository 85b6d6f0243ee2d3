// Stands in for the kernels' ptx.cuh and for CUDA itself, so that a C++ compiler can run their source on a CPU.
// A thread is a fiber, and a cluster's fibers take turns. It checks indexing and arithmetic, not memory ordering.
// The fragment layouts are those of the PTX manual.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
using std::max;
using std::min;

#define INLINE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define SHARED_BYTES(bytes) int shared_bytes = bytes;
#ifndef CLUSTER
#define CLUSTER 1
#endif

struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
inline uint2 make_uint2(u32 x, u32 y) { return {x, y}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

struct Barrier {
  int arrived = 0, round = 0;
};
struct Warp {
  Barrier barrier;
  u32 posted[2][32][6];  // two sets, so that one barrier serves an exchange
};
struct Block {
  alignas(1024) u8 shared[228 << 10];
  Barrier barrier, warpgroups[8];
  Warp warps[32];
};
struct Copy {
  u8* target;
  const void* source;
  int bytes = 16;
};
struct Fiber {
  ucontext_t start;
  jmp_buf resume;
  bool started, done;
  int turn;
  std::deque<std::vector<Copy>> copies;  // they land as late as they may, which exposes a missing wait
  alignas(16) char stack[32 << 10];
};

extern int shared_bytes;
inline uint2 threadIdx, blockIdx, gridDim;
inline int block_threads;
inline Block blocks[CLUSTER], *block;
inline Fiber* fiber;
inline Barrier cluster_barrier;
inline jmp_buf scheduler;
inline std::function<void()> kernel_call;

inline void meet(Barrier& barrier, int count) {
  const int round = barrier.round;
  if (++barrier.arrived == count) barrier.arrived = 0, barrier.round++;
  while (barrier.round == round)
    if (!_setjmp(fiber->resume)) _longjmp(scheduler, 1);
}
inline void __syncthreads() { meet(block->barrier, block_threads); }
inline void __syncwarp() { meet(block->warps[threadIdx.x / 32].barrier, 32); }
inline void sync_warpgroup() { meet(block->warpgroups[threadIdx.x / 128], 128); }
inline void wait_for_turn(int) {}
inline void pass_turn(int) {}
inline void sync_cluster() { meet(cluster_barrier, CLUSTER * block_threads); }

inline void run_cluster(std::vector<Fiber>& fibers, u32 first_block) {
  for (Block& each : blocks) memset(each.shared, 0xFF, shared_bytes);
  for (Fiber& each : fibers) each.started = each.done = false, each.turn = 0, each.copies = {{}};
  for (bool busy = true; busy;) {
    busy = false;
    for (size_t i = 0; i < fibers.size(); i++) {
      fiber = &fibers[i], block = &blocks[i / block_threads];
      threadIdx.x = i % block_threads, blockIdx.x = first_block + i / block_threads;
      if (fiber->done) continue;
      busy = true;
      if (_setjmp(scheduler)) continue;
      if (fiber->started) _longjmp(fiber->resume, 1);
      fiber->started = true;
      getcontext(&fiber->start);
      fiber->start.uc_stack = {fiber->stack, 0, sizeof fiber->stack};
      makecontext(&fiber->start, +[] { kernel_call(), fiber->done = true, _longjmp(scheduler, 1); }, 0);
      setcontext(&fiber->start);
    }
  }
}

template <class... Arguments> void run_grid(void (*kernel)(Arguments...), u32 x, u32 y, int threads, const i64* words) {
  kernel_call = [&]<size_t... I>(std::index_sequence<I...>) {
    return [=] { kernel(*reinterpret_cast<const Arguments*>(words + I)...); };
  }(std::index_sequence_for<Arguments...>());
  gridDim = {x, y}, block_threads = threads;
  std::vector<Fiber> fibers(CLUSTER * threads);
  for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
    for (u32 first = 0; first < x; first += CLUSTER) run_cluster(fibers, first);
}

// Every lane posts some words and gets to see everyone's.
template <class... Words> auto exchange(Words... words) {
  auto posted = block->warps[threadIdx.x / 32].posted[fiber->turn++ % 2];
  const u32 mine[] = {std::bit_cast<u32>(words)...};
  memcpy(posted[threadIdx.x % 32], mine, sizeof mine);
  __syncwarp();
  return posted;
}
template <class T> T __shfl_sync(u32, T x, int lane, int width = 32) {
  return std::bit_cast<T>(exchange(x)[threadIdx.x % 32 / width * width + lane % width][0]);
}
template <class T> T __shfl_xor_sync(u32 mask, T x, int bits) { return __shfl_sync(mask, x, threadIdx.x % 32 ^ bits); }
template <class T> T __shfl_up_sync(u32 mask, T x, int step) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, x, lane >= step ? lane - step : lane);
}
template <class Join> u32 reduce(u32 x, Join join) {
  const auto all = exchange(x);
  u32 result = 0;
  for (int lane = 0; lane < 32; lane++) result = join(result, all[lane][0]);
  return result;
}
inline int __reduce_add_sync(u32, int x) { return reduce(x, std::plus<u32>()); }
inline u32 __reduce_max_sync(u32, u32 x) { return reduce(x, [](u32 a, u32 b) { return max(a, b); }); }
inline u32 __ballot_sync(u32, bool x) { return reduce(u32(x) << threadIdx.x % 32, std::bit_or<u32>()); }
inline bool __any_sync(u32 mask, bool x) { return __ballot_sync(mask, x); }

inline int atomicAdd(int* target, int x) { return (*target += x) - x; }
inline void atomicOr(u32* target, u32 x) { *target |= x; }
inline float __uint_as_float(u32 x) { return std::bit_cast<float>(x); }
inline u32 __float_as_uint(float x) { return std::bit_cast<u32>(x); }
inline int __ffs(u32 x) { return __builtin_ffs(x); }
inline int __popc(u32 x) { return std::popcount(x); }
inline u32 __funnelshift_l(u32 low, u32 high, int by) { return (u64(high) << 32 | low) << by >> 32; }
inline u32 __funnelshift_r(u32 low, u32 high, int by) { return (u64(high) << 32 | low) >> by; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float x) { return x > 0 ? min(x, 1.f) : 0.f; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_inverse(float x) { return 1 / x; }
#define __log2f log2f
#define __logf logf
inline u32 __byte_perm(u32 a, u32 b, u32 picks) {
  u32 out = 0;
  for (int i = 0; i < 4; i++) out |= u32(u8((u64(b) << 32 | a) >> 8 * (picks >> 4 * i & 7))) << 8 * i;
  return out;
}

template <class T> T& shared_memory() { return *reinterpret_cast<T*>(block->shared); }
inline u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - block->shared; }
template <class T> T* in_block(T* pointer, int rank) {
  return reinterpret_cast<T*>(blocks[rank].shared + shared_address(pointer));
}

inline void wait_for_previous_kernel() {}
inline void let_next_kernel_start() {}
inline void prefetch_l2(const void*, u32) {}
inline void prefetch_word(const void*) {}
inline void publish_shared() {}
template <int COUNT> void take_registers() {}
template <int COUNT> void give_registers() {}
inline void pin(auto&) {}
inline void begin_products() {}
inline void commit_products() {}
template <int PENDING> void wait_for_products(auto&...) {}

template <class T> void store_if(bool wanted, void* target, T value) {
  if (wanted) *static_cast<T*>(target) = value;
}

inline void copy_async(u32 target, const void* source, bool real = true) {
  if ((target | size_t(source)) % 16 || target + 16 > shared_bytes) abort();
  fiber->copies.back().push_back({block->shared + target, real ? source : nullptr});
}
inline void copy_word_async(u32 target, const void* source) {
  if ((target | size_t(source)) % 4 || target + 4 > shared_bytes) abort();
  fiber->copies.back().push_back({block->shared + target, source, 4});
}
inline void commit_copies() { fiber->copies.emplace_back(); }
template <int PENDING> void wait_for_copies() {
  for (; fiber->copies.size() > PENDING + 1; fiber->copies.pop_front())
    for (const Copy& copy : fiber->copies.front())
      copy.source ? memcpy(copy.target, copy.source, copy.bytes) : memset(copy.target, 0, 16);
}

inline void wait_for_all_copies() { commit_copies(), wait_for_copies<0>(); }

struct TensorMap {
  const u8* start;
  i64 height, width, box_height;  // a box is 128 bytes wide
};
struct Arrival {
  int bytes;
  u8 expected, arrived, laps;
  static void add(u64* arrival, int threads, int bytes) {
    Arrival& own = *reinterpret_cast<Arrival*>(arrival);
    own.arrived += threads, own.bytes += bytes;
    if (own.arrived == own.expected && own.bytes == 0) own.arrived = 0, own.laps++;
  }
};
inline void open_arrivals(u64* arrivals, int count, u8 expected) {
  if (shared_address(arrivals + count) > shared_bytes) abort();
  std::fill_n(reinterpret_cast<Arrival*>(arrivals), count, Arrival{0, expected});
}
inline void send_to_block(int rank, float* target, float value, u64* arrival) {
  *in_block(target, rank) = value, Arrival::add(in_block(arrival, rank), 0, -4);
}
inline void expect_bytes(u64* arrival, u32 bytes) { Arrival::add(arrival, 1, bytes); }
inline void arrive_with_copies(u64* arrival) { commit_copies(), wait_for_copies<0>(), Arrival::add(arrival, 1, 0); }
inline void arrive_as_warp(u64* arrival) { __syncwarp(), Arrival::add(arrival, 1, 0); }
inline void copy_box(void* target, const TensorMap& map, int left, int top, u64* arrival, u64) {
  if (shared_address(target) % 1024 || left + 128 > map.width) abort();
  for (int at = 0; at < 128 * map.box_height; at++)
    static_cast<u8*>(target)[at ^ (at >> 7 & 7) << 4] =
        top + at / 128 < map.height ? map.start[(top + at / 128) * map.width + left + at % 128] : 0;
  Arrival::add(arrival, 0, -128 * map.box_height);
}
inline void copy_bytes(void* target, const void* source, u32 bytes, u64* arrival, u64) {
  if ((shared_address(target) | size_t(source) | bytes) % 16 || shared_address(target) + bytes > shared_bytes) abort();
  memcpy(target, source, bytes);
  Arrival::add(arrival, 0, -bytes);
}
inline void wait_for_arrival(u64* arrival, int lap) {
  while (reinterpret_cast<Arrival*>(arrival)->laps % 2 == lap)
    if (!_setjmp(fiber->resume)) _longjmp(scheduler, 1);
}

template <bool TRANSPOSED> void read_matrices(u32 (&out)[4], u32 row) {
  const auto rows = exchange(row);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int m = 0; m < 4; m++) {
    auto at = [&](int r, int c) { return u32(reinterpret_cast<u16*>(block->shared + rows[8 * m + r][0])[c]); };
    out[m] = TRANSPOSED ? at(2 * t, g) | at(2 * t + 1, g) << 16 : at(g, 2 * t) | at(g, 2 * t + 1) << 16;
  }
}
inline void load_matrices(u32 (&out)[4], u32 row) { read_matrices<false>(out, row); }
inline void load_matrices_transposed(u32 (&out)[4], u32 row) { read_matrices<true>(out, row); }
inline void store_matrices(u32 row, u32 a, u32 b, u32 c, u32 d) {
  const auto rows = exchange(row);
  const u32 words[] = {a, b, c, d};
  for (int m = 0; m < 4; m++) memcpy(block->shared + rows[8 * m + threadIdx.x % 32 / 4][0] + threadIdx.x % 4 * 4, words + m, 4);
}

inline float from_fp8(u8 x) {
  const float size = (x & 0x7F) == 0x7F ? NAN : x & 0x78 ? __uint_as_float(((x & 0x7F) + (120 << 3)) << 20) : (x & 7) / 512.f;
  return x & 0x80 ? -size : size;
}
inline u32 to_fp8(float x) {
  const float size = min(fabsf(x), 448.f);
  const int exponent = max(ilogbf(max(size, 1e-9f)), -6);
  return (8 * (exponent + 6) + lrintf(ldexpf(size, 3 - exponent))) | u32(std::signbit(x)) << 7;
}
inline float from_half(u16 x) { return std::bit_cast<_Float16>(x); }
inline u32 to_half(float x) { return std::bit_cast<u16>(_Float16(std::clamp(x, -65504.f, 65504.f))); }
inline u32 to_bf16(float x) { return x != x ? 0x7FFF : (__float_as_uint(x) + 0x7FFF + (__float_as_uint(x) >> 16 & 1)) >> 16; }

inline u32 pack_fp8(float low, float high) { return to_fp8(low) | to_fp8(high) << 8; }
inline u32 pack_half(float low, float high) { return to_half(low) | to_half(high) << 16; }
inline u32 pack_bf16(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
inline void widen_fp8(u32 bytes, u32& low, u32& high) {
  low = pack_half(from_fp8(bytes), from_fp8(bytes >> 8)), high = pack_half(from_fp8(bytes >> 16), from_fp8(bytes >> 24));
}
inline u32 multiply_halves(u32 a, u32 b) {
  return pack_half(from_half(a) * from_half(b), from_half(a >> 16) * from_half(b >> 16));
}

inline float from_bf16(u16 x) { return __uint_as_float(u32(x) << 16); }
inline u32 twice_bf16(u32 pair, bool high) { return u16(pair >> 16 * high) * 0x10001u; }
inline u32 multiply_add_bf16(u32 a, u32 b, u32 c) {
  auto half = [&](int at) { return fmaf(from_bf16(a >> at), from_bf16(b >> at), from_bf16(c >> at)); };
  return pack_bf16(half(0), half(16));
}
inline u32 multiply_bf16(u32 a, u32 b) {
  return pack_bf16(from_bf16(a) * from_bf16(b), from_bf16(a >> 16) * from_bf16(b >> 16));
}
inline u32 widen_fp8_to_bf16(u32 low, u32 high, u32 first) {
  auto widened = [&](u8 x) { return u32(x & 0x80) << 8 | (x & 0x7F) << 4; };
  return widened(__byte_perm(low, high, first)) | widened(__byte_perm(low, high, first + 1)) << 16;
}

template <bool HALF> void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const auto all = exchange(a[0], a[1], a[2], a[3], b0, b1);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto value = [](u16 x) { return HALF ? from_half(x) : from_bf16(x); };
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 16; k++)
      c[i] += value(all[4 * g + k % 8 / 2][i / 2 + k / 8 * 2] >> k % 2 * 16) *
              value(all[4 * (2 * t + i % 2) + k % 8 / 2][4 + k / 8] >> k % 2 * 16);
}

template <int N> void product_fp8(float (&c)[N], const u32 (&a)[4], u64 b, bool add) {
  const auto all = exchange(a[0], a[1], a[2], a[3]);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < N; i++) {
    if (!add) c[i] = 0;
    for (int k = 0; k < 32; k++) {
      const u32 at = b + 128 * (i / 4 * 8 + 2 * t + i % 2) + k;
      c[i] += from_fp8(all[4 * g + k % 16 / 4][i / 2 % 2 + k / 16 * 2] >> k % 4 * 8) *
              from_fp8(block->shared[at ^ (at >> 7 & 7) << 4]);
    }
  }
}

inline u64 describe(u32 matrix) { return matrix; }
inline u64 moved(u64 matrix, u32 bytes) { return matrix + bytes; }
template <bool E4M3, int N> void product(float (&c)[N], u64 a, u64 b, bool add) {
  const int warp = threadIdx.x % 128 / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto value = [](u32 at) {
    const u8* bytes = block->shared + (at ^ (at >> 7 & 7) << 4);
    return E4M3 ? from_fp8(*bytes) : from_bf16(*reinterpret_cast<const u16*>(bytes));
  };
  for (int i = 0; i < N; i++) {
    if (!add) c[i] = 0;
    for (u32 k = 0; k < 32; k += E4M3 ? 1 : 2)
      c[i] += value(a + 128 * (16 * warp + g + i / 2 % 2 * 8) + k) * value(b + 128 * (i / 4 * 8 + 2 * t + i % 2) + k);
  }
}

template <int N> void product_across(float (&c)[N], uint4 a, u64 b) {
  const auto all = exchange(a.x, a.y, a.z, a.w);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < N; i++)
    for (int k = 0; k < 16; k++) {
      const u32 column = i / 4 * 8 + 2 * t + i % 2, at = b + column / 64 * 8192 + 128 * k + column % 64 * 2;
      c[i] += from_bf16(all[4 * g + k % 8 / 2][i / 2 % 2 + k / 8 * 2] >> k % 2 * 16) *
              from_bf16(*reinterpret_cast<const u16*>(block->shared + (at ^ (at >> 7 & 7) << 4)));
    }
}

template <int N> void product_from(float (&c)[N], const u32 (&a)[4], u64 b) {
  const auto all = exchange(a[0], a[1], a[2], a[3]);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < N; i++)
    for (int k = 0; k < 16; k++) {
      const u32 at = b + 128 * (i / 4 * 8 + 2 * t + i % 2) + 2 * k;
      c[i] += from_bf16(all[4 * g + k % 8 / 2][i / 2 % 2 + k / 8 * 2] >> k % 2 * 16) *
              from_bf16(*reinterpret_cast<const u16*>(block->shared + (at ^ (at >> 7 & 7) << 4)));
    }
}
