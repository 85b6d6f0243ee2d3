// The indexer's preparation: LayerNorm (keys only), rope, Hadamard, quantise, store. A warp takes a token's key or
// four of its query heads, so both branches run side by side. Defines: HEADS, INTERLEAVED.
#include "cache.cuh"

SHARED_BYTES(0)

constexpr int BUNCH = 4, WARPS_PER_TOKEN = HEADS / BUNCH + 1;

// Lane i holds channels 4i to 4i + 3. Rope turns the first 64, so the lower half of the warp.
struct Angles {
  float cos[4], sin[4];  // the sine has the sign with which the partner channel is added

  INLINE Angles(const float* line, int lane) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int channel = 4 * lane + i, pair = (INTERLEAVED ? channel / 2 : channel) % (ROPE / 2);
      const bool leads = INTERLEAVED ? i % 2 == 0 : channel < ROPE / 2;
      cos[i] = channel < ROPE ? line[pair] : 1.f;
      sin[i] = channel < ROPE ? (leads ? -1.f : 1.f) * line[ROPE / 2 + pair] : 0.f;
    }
  }
};

INLINE u32 rotate_and_quantize(const float (&given)[4], const Angles& angles, int lane, float& scale) {
  float y[4];
#pragma unroll
  for (int i = 0; i < 4; i++)
    y[i] = given[i] * angles.cos[i] + (INTERLEAVED ? given[i ^ 1] : __shfl_xor_sync(WARP, given[i], 8)) * angles.sin[i];
  const float a = y[0] + y[1], b = y[0] - y[1], c = y[2] + y[3], d = y[2] - y[3];
  float x[4] = {a + c, b + d, a - c, b - d};
#pragma unroll
  for (int i = 0; i < 4; i++) {
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) x[i] = fmaf(x[i], lane & bit ? -1.f : 1.f, __shfl_xor_sync(WARP, x[i], bit));
    x[i] *= 0.08838834764831845f;  // 128^-0.5
  }
  return quantize(x, scale);
}

extern "C" __global__ void __launch_bounds__(128) prepare_indexer(
    const u16* query, i64 query_token, i64 query_head, const u16* key, i64 key_token,
    const void* gates, i64 gates_token, i64 gates_head, int gates_are_float, float gate_scale,
    const float* weight, const float* bias, float eps, const float* rope_table,
    const int* positions, const int* slots, u8* index, u8* query_out, float* gates_out, int tokens, int topk) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int lane = threadIdx.x % 32, job = blockIdx.x * 4 + threadIdx.x / 32;
  const int token = job / WARPS_PER_TOKEN, first = job % WARPS_PER_TOKEN * BUNCH;
  if (token >= tokens || (first < HEADS && positions[token] < topk)) return;  // such a token is not scored
  const Angles angles(rope_table + i64(max(positions[token], 0)) * ROPE, lane);
  float x[BUNCH][4], scale;

  if (first < HEADS) {
    const i64 at = token * gates_token + (first + lane % BUNCH) * gates_head;
    float gate = gates_are_float ? static_cast<const float*>(gates)[at] : low_bf16(static_cast<const u16*>(gates)[at]);
#pragma unroll
    for (int h = 0; h < BUNCH; h++) load_four(x[h], query + token * query_token + (first + h) * query_head + 4 * lane);
    const i64 row = i64(token) * HEADS + first;
#pragma unroll
    for (int h = 0; h < BUNCH; h++) {
      store(query_out + (row + h) * INDEX_DIM + 4 * lane, rotate_and_quantize(x[h], angles, lane, scale));
      if (lane == h) gate *= gate_scale * scale;
    }
    if (lane < BUNCH) gates_out[row + lane] = gate;
    return;
  }

  const int slot = slots[token];
  float (&k)[4] = x[0];
  load_four(k, key + token * key_token + 4 * lane);
  const float mean = lanes_sum(k[0] + k[1] + k[2] + k[3]) / INDEX_DIM;
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 4; i++) k[i] -= mean, squares += k[i] * k[i];
  const float inverse = rsqrtf(lanes_sum(squares) / INDEX_DIM + eps);
#pragma unroll
  for (int i = 0; i < 4; i++) k[i] = k[i] * inverse * weight[4 * lane + i] + bias[4 * lane + i];
  const u32 bytes = rotate_and_quantize(k, angles, lane, scale);
  if (slot < 0) return;
  u8* page = index + i64(slot / PAGE) * INDEX_PAGE_BYTES;
  store(page + slot % PAGE * INDEX_DIM + 4 * lane, bytes);
  if (lane == 0) store(page + PAGE * INDEX_DIM + slot % PAGE * 4, scale);
}
