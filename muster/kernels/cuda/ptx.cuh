// Every instruction that the kernels need beyond plain CUDA C++. No toolkit header is used, so NVRTC alone builds them.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__

// The launcher reads a kernel's need of shared memory from its module.
#define SHARED_BYTES(bytes) extern "C" { __device__ int shared_bytes = bytes; }

template <class T> INLINE T& shared_memory() {
  extern __shared__ __align__(1024) u8 shared_base[];
  return *reinterpret_cast<T*>(shared_base);
}

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// A kernel may start while earlier ones still run; ../overlap.py has the rules. Each attention kernel waits before it
// lets its successor start, so all but the first in a row of them may read the step's metadata before their wait.
INLINE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

INLINE void prefetch_l2(const void* source, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

INLINE void prefetch_word(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

// Without the branch that the compiler would put round each of a run of stores.
INLINE void store_if(bool wanted, void* target, u32 value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2;}" ::"r"(int(wanted)), "l"(target), "r"(value));
}
INLINE void store_if(bool wanted, void* target, float2 pair) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3};}" ::"r"(int(wanted)), "l"(target),
               "f"(pair.x), "f"(pair.y));
}
INLINE void store_if(bool wanted, void* target, uint2 words) {
  store_if(wanted, target, make_float2(__uint_as_float(words.x), __uint_as_float(words.y)));
}
INLINE void store_if(bool wanted, void* target, uint4 words) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(int(wanted)),
               "l"(target), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
}

// Copies 16 bytes to shared memory in the background, or writes zeros and reads nothing.
INLINE void copy_async(u32 target, const void* source, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(real ? 16 : 0));
}
INLINE void copy_word_async(u32 target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source));
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;"); }
template <int PENDING> INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
INLINE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The tensor copy engine. A lap of an arrival ends when `expected` threads have arrived and their bytes have landed.
// `expect_bytes` counts as one of them.
struct alignas(64) TensorMap {
  u64 opaque[16];
};
INLINE void open_arrivals(u64* arrivals, int count, int expected) {
  for (int i = 0; i < count; i++)
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(arrivals + i)), "r"(expected) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}
INLINE void expect_bytes(u64* arrival, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(arrival)), "r"(bytes) : "memory");
}
INLINE void copy_box(void* target, const TensorMap& map, int left, int top, u64* arrival, u64 policy) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(target)), "l"(&map), "r"(left), "r"(top),
               "r"(shared_address(arrival)), "l"(policy) : "memory");
}
INLINE void copy_bytes(void* target, const void* source, u32 bytes, u64* arrival, u64 policy) {  // all in units of 16
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(target)), "l"(source), "r"(bytes), "r"(shared_address(arrival)), "l"(policy) : "memory");
}
// Arrives once this thread's `copy_async` and `copy_word_async` so far have landed.
INLINE void arrive_with_copies(u64* arrival) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(arrival)) : "memory");
}
INLINE void arrive_as_warp(u64* arrival) {
  __syncwarp();
  asm volatile("{.reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0], 32;}"
               ::"r"(shared_address(arrival)), "r"(threadIdx.x % 32) : "memory");
}
// `lap` is 0 for an arrival's first lap, and then alternates. Before the first, lap 1 counts as over.
INLINE void wait_for_arrival(u64* arrival, int lap) {
  for (u32 done = 0; !done;)
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(shared_address(arrival)), "r"(lap) : "memory");
}

// Four 8 x 16-byte matrices; lane i names row i % 8 of matrix i / 8.
INLINE void load_matrices(u32 (&out)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "r"(row));
}
INLINE void load_matrices_transposed(u32 (&out)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "r"(row));
}

INLINE void store_matrices(u32 row, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

// c[16 x 8] += a[16 x 16] b[16 x 8], in float16 or bfloat16.
#define MMA(type)                                                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "         \
      "{%0,%1,%2,%3};" : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
template <bool HALF> INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (HALF) MMA("f16"); else MMA("bf16");
}

// Four e4m3 bytes as two pairs of float16.
INLINE void widen_fp8(u32 bytes, u32& low, u32& high) {
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
      : "=r"(low), "=r"(high) : "r"(bytes));
}
// Bytes `first` and `first + 1` of these eight, from e4m3 to a pair of bfloat16 that is 2^120 too small. None is NaN.
INLINE u32 widen_fp8_to_bf16(u32 low, u32 high, u32 first) {
  u32 extended;  // each byte, then its sign in eight bits
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(extended) : "r"(low), "r"(high), "r"(0x9180 + 0x1111 * first));
  return extended * 16 & 0x87F087F0;
}
INLINE u32 pack_fp8(float low, float high) {
  u16 out;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(out) : "f"(high), "f"(low));
  return out;
}
INLINE u32 pack_half(float low, float high) {
  u32 out;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(out) : "f"(high), "f"(low));
  return out;
}
INLINE u32 pack_bf16(float low, float high) {
  u32 out;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(out) : "f"(high), "f"(low));
  return out;
}
INLINE u32 multiply_halves(u32 a, u32 b) {
  u32 out;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(out) : "r"(a), "r"(b));
  return out;
}
INLINE u32 twice_bf16(u32 pair, bool high) {  // one half in both, which costs the instruction that reads it nothing
  u32 out;
  if (high) asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b};}" : "=r"(out) : "r"(pair));
  else asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a};}" : "=r"(out) : "r"(pair));
  return out;
}
INLINE u32 multiply_add_bf16(u32 a, u32 b, u32 c) {
  u32 out;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(c));
  return out;
}
INLINE u32 multiply_bf16(u32 a, u32 b) {
  u32 out;
  asm("mul.bf16x2 %0, %1, %2;" : "=r"(out) : "r"(a), "r"(b));
  return out;
}
INLINE float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A whole warpgroup changes its threads' number of registers.
template <int COUNT> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

INLINE void sync_warpgroup() { asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory"); }
// Two warpgroups, 0 and 1, take turns. This orders no data: it lets one multiply while the other does the rest.
INLINE void wait_for_turn(int own) { asm volatile("bar.sync %0, 256;" ::"r"(8 + own) : "memory"); }
INLINE void pass_turn(int own) { asm volatile("bar.arrive %0, 256;" ::"r"(9 - own) : "memory"); }

INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}
// The same place in the shared memory of another block of the cluster.
template <class T> INLINE T* in_block(T* pointer, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(rank));
  return pointer;
}
// A store to that place, whose bytes count for the same arrival there. Unlike `sync_cluster` it needs no fence.
INLINE void send_to_block(int rank, float* target, float value, u64* arrival) {
  asm volatile("{.reg .b32 a, b; mapa.shared::cluster.u32 a, %0, %2; mapa.shared::cluster.u32 b, %1, %2; "
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [a], %3, [b];}"
               ::"r"(shared_address(target)), "r"(shared_address(arrival)), "r"(rank), "f"(value) : "memory");
}

// Warpgroup products. Shared memory that was filled by copies needs `publish_shared` before they read it.
INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N> INLINE void pin(float (&c)[N]) {  // the compiler moves no use of them across this
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(c[i])::"memory");
}
INLINE void pin(u32 (&a)[4][4]) {
#pragma unroll
  for (int i = 0; i < 16; i++) asm volatile("" : "+r"(a[i / 4][i % 4])::"memory");
}
template <int PENDING, class... Results> INLINE void wait_for_products(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  (pin(results), ...);
}

// How a product names an operand in shared memory, and the same operand some bytes further on.
INLINE u64 describe(u32 matrix) { return ((matrix & 0x3FFFF) / 16 + (1 << 16)) | u64(1024 >> 4) << 32 | 1ull << 62; }
INLINE u64 moved(u64 matrix, u32 bytes) { return matrix >> 32 << 32 | (u32(matrix) + bytes / 16); }

// c[64 x 2N] (+)= a[64 x 32] b[2N x 32]^T in e4m3. Rows of b are 128 bytes apart, with 16-byte chunk j of row r stored
// at j ^ (r % 8), from a 1024-byte boundary.
#define FOUR(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add))
template <int N> INLINE void product_fp8(float (&c)[N], const u32 (&a)[4], u64 b, bool add) {
  if constexpr (N == 16)
    asm volatile("{.reg .pred p; setp.ne.b32 p, %21, 0; wgmma.mma_async.sync.aligned.m64n32k32.f32.e4m3.e4m3 "
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, p, 1, 1;}"
                 : SIXTEEN(0) : OPERANDS);
  else
    asm volatile("{.reg .pred p; setp.ne.b32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,"
                 "%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, p, 1, 1;}"
                 : SIXTEEN(0), SIXTEEN(16) : OPERANDS);
}

// c[64 x 2N] (+)= a[64 x 32 bytes] b[2N x 32 bytes]^T, in e4m3 or bfloat16. Both lie in shared memory as b does above.
#define NAMES_4 "%3,%4,%5,%6"
#define NAMES_8 NAMES_4 ",%7,%8,%9,%10"
#define NAMES_16 NAMES_8 ",%11,%12,%13,%14,%15,%16,%17,%18"
#define NAMES_32 NAMES_16 ",%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34"
#define NAMES_48 NAMES_32 ",%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50"
#define NAMES_64 NAMES_48 ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66"
#define WGMMA(shape, names, tail, ...)                                                                         \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" shape " {" names "}, " \
               "%0, %1, p, 1, 1" tail ";}" : "+l"(a), "+l"(b), "+r"(adds), __VA_ARGS__)
#define PRODUCT(count, width, ...)                                                     \
  if constexpr (N == count && E4M3) WGMMA(#width "k32.f32.e4m3.e4m3", NAMES_##count, "", __VA_ARGS__); \
  else if constexpr (N == count) WGMMA(#width "k16.f32.bf16.bf16", NAMES_##count, ", 0, 0", __VA_ARGS__)
template <bool E4M3, int N> INLINE void product(float (&c)[N], u64 a, u64 b, bool add) {
  int adds = add;
  PRODUCT(4, 8, FOUR(0));
  PRODUCT(8, 16, FOUR(0), FOUR(4));
  PRODUCT(16, 32, SIXTEEN(0));
  PRODUCT(32, 64, SIXTEEN(0), SIXTEEN(16));
  PRODUCT(48, 96, SIXTEEN(0), SIXTEEN(16), SIXTEEN(32));
  PRODUCT(64, 128, SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48));
}

// c[64 x 2N] += a[64 x 16] b[16 x 2N], in bfloat16. Each 64 columns of b lie as above, 8,192 bytes after those before.
// An instruction takes 128 columns, since ptxas refuses one that needs more registers than 512 threads start with.
template <int N> INLINE void product_across(float (&sums)[N], uint4 a, u64 b) {
  b += u64(8192 / 16 - 1) << 16;
#pragma unroll
  for (int i = 0; i < N / 64; i++) {
    float* c = sums + 64 * i;
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
                 "{%0,%1,%2," NAMES_48 ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, "
                 "{%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
                 : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(moved(b, 2 * 8192 * i)));
  }
}

// c[64 x 2N] += a[64 x 16] b[2N x 16]^T, in bfloat16. Each warp holds 16 rows of a as for `mma`, and b lies as for `product`.
#define EIGHT(i) FOUR(i), FOUR(i + 4)
#define PRODUCT_FROM(count, width, names, operands, ...)                                                           \
  if constexpr (N == count)                                                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.bf16.bf16 {%0,%1,%2," names "}, " operands ", " \
               "1, 1, 1, 0;" : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
template <int N> INLINE void product_from(float (&c)[N], const u32 (&a)[4], u64 b) {
  PRODUCT_FROM(8, 16, NAMES_4 ",%7", "{%8,%9,%10,%11}, %12", EIGHT(0));
  PRODUCT_FROM(16, 32, NAMES_8 ",%11,%12,%13,%14,%15", "{%16,%17,%18,%19}, %20", SIXTEEN(0));
  PRODUCT_FROM(24, 48, NAMES_16 ",%19,%20,%21,%22,%23", "{%24,%25,%26,%27}, %28", SIXTEEN(0), EIGHT(16));
  PRODUCT_FROM(32, 64, NAMES_16 ",%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31", "{%32,%33,%34,%35}, %36",
               SIXTEEN(0), SIXTEEN(16));
  PRODUCT_FROM(40, 80, NAMES_32 ",%35,%36,%37,%38,%39", "{%40,%41,%42,%43}, %44", SIXTEEN(0), SIXTEEN(16), EIGHT(32));
  PRODUCT_FROM(48, 96, NAMES_32 ",%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47", "{%48,%49,%50,%51}, %52",
               SIXTEEN(0), SIXTEEN(16), SIXTEEN(32));
  PRODUCT_FROM(56, 112, NAMES_48 ",%51,%52,%53,%54,%55", "{%56,%57,%58,%59}, %60",
               SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), EIGHT(48));
  PRODUCT_FROM(64, 128, NAMES_48 ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63", "{%64,%65,%66,%67}, %68",
               SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48));
}
