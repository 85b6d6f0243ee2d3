// Helpers that several kernels use.
#pragma once
#include "ptx.cuh"

constexpr u32 WARP = 0xFFFFFFFF;
#define INF __uint_as_float(0x7F800000)
constexpr float LOG2_E = 1.4426950408889634f;

template <class T> INLINE const T& load(const void* pointer) { return *static_cast<const T*>(pointer); }
template <class T> INLINE void store(void* pointer, T value) { *static_cast<T*>(pointer) = value; }

// The remainder tells the compiler the range, which makes divisions of it plain shifts.
template <int THREAD_COUNT> INLINE int thread_index() { return threadIdx.x % THREAD_COUNT; }

INLINE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xFFFF0000); }

// Over the lanes whose numbers differ only in the bits from FIRST up to, but not including, END.
template <int FIRST = 1, int END = 32> INLINE float lanes_sum(float x) {
#pragma unroll
  for (int bit = FIRST; bit < END; bit *= 2) x += __shfl_xor_sync(WARP, x, bit);
  return x;
}
template <int FIRST = 1, int END = 32> INLINE float lanes_max(float x) {
#pragma unroll
  for (int bit = FIRST; bit < END; bit *= 2) x = fmaxf(x, __shfl_xor_sync(WARP, x, bit));
  return x;
}

// The sum over this lane and those below it.
INLINE int lanes_scan(int x) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(WARP, x, step);
    if (threadIdx.x % 32 >= step) x += below;
  }
  return x;
}
