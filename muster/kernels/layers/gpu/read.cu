// All of streams.py's launches in one, for few tokens and four bfloat16 streams.
//
// A cluster takes a token and four rows of the mixer, and a warp 128 channels. Each cluster merges the streams for
// itself, and the first also writes them and their normed sum. That sum's norm follows from the streams' products with
// one another, so the blocks exchange sums only once. Sinkhorn's rounds run while the kernel before this one does.
// Defines: CLUSTER (8), WARPS.
#include "common.cuh"

constexpr int STREAMS = 4, ALL_WARPS = CLUSTER * WARPS, HIDDEN = 128 * ALL_WARPS, SUMS = 16;
constexpr int LOGITS = (1 + STREAMS) * STREAMS;

struct Shared {
  float sums[ALL_WARPS][SUMS];  // the mixer's products, and then those of pairs of streams
  u64 arrival;
};
SHARED_BYTES(sizeof(Shared))

INLINE constexpr int pair_at(int stream, int other) { return STREAMS + stream * (stream + 1) / 2 + other; }
INLINE float sigmoid(float x) { return fast_inverse(1 + fast_exp2(-LOG2_E * x)); }
INLINE float dot(const float (&a)[4], const float (&b)[4], float plus = 0) {
  return plus + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}

INLINE void load_four(float (&x)[4], const float* source) {
  const float4 four = load<float4>(source);
  x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
}
INLINE void unpack(float (&x)[4], uint2 raw) {
  x[0] = low_bf16(raw.x), x[1] = high_bf16(raw.x), x[2] = low_bf16(raw.y), x[3] = high_bf16(raw.y);
}
INLINE uint2 packed(const float (&x)[4]) { return make_uint2(pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3])); }

// Of two lanes that differ in `bit`, the lower gets the sum of their `even` and the upper the sum of their `odd`.
INLINE float trade(float even, float odd, int bit) {
  const bool upper = threadIdx.x & bit;
  return (upper ? odd : even) + __shfl_xor_sync(WARP, upper ? even : odd, bit);
}

// From logits, in place. The rounds move only a factor for each row and column, which are 1 / `rows` and 1 / `columns`.
INLINE void make_shares(float (&shares)[1 + STREAMS][STREAMS], int rounds, float eps) {
  float rows[STREAMS], columns[STREAMS], down[STREAMS], across[STREAMS];
#pragma unroll
  for (int i = 0; i < STREAMS; i++) {
    float (&row)[4] = shares[1 + i], sum = 0;
    const float peak = fmaxf(fmaxf(row[0], row[1]), fmaxf(row[2], row[3]));
    for (float& each : row) sum += each = fast_exp2(LOG2_E * (each - peak));
    for (float& each : row) each = each * fast_inverse(sum) + eps;
    shares[0][i] = 2 * sigmoid(shares[0][i]), rows[i] = columns[i] = down[i] = 1;
  }
  for (int round = 1;; round++) {
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
      const float column[4] = {shares[1][i], shares[2][i], shares[3][i], shares[4][i]};
      across[i] = fast_inverse(columns[i] = dot(column, down, eps * columns[i]));
    }
    if (round >= rounds) break;
#pragma unroll
    for (int i = 0; i < STREAMS; i++) down[i] = fast_inverse(rows[i] = dot(shares[1 + i], across, eps * rows[i]));
  }
#pragma unroll
  for (int i = 0; i < STREAMS * STREAMS; i++) shares[1 + i / STREAMS][i % STREAMS] *= down[i / STREAMS] * across[i % STREAMS];
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(32 * WARPS, 1) read_streams(
    const u16* streams, i64 token_stride, i64 stream_stride, const volatile float* logits, const u16* update, u16* out,
    const float* mixer, const float* base, const float* scale, const float* gain, u16* plain, u8* rounded,
    float* rounded_scales, float* logits_out, float norm_eps, float eps, int rounds) {
  Shared& shared = shared_memory<Shared>();
  const int thread = thread_index<32 * WARPS>(), lane = thread % 32, warp = blockIdx.x % CLUSTER * WARPS + thread / 32;
  const int token = blockIdx.y, band = blockIdx.x / CLUSTER, channel = 128 * warp + 4 * lane;
  let_next_kernel_start();
  const float logit = update && lane < LOGITS ? logits[token * LOGITS + lane] : 0;
  if (thread == 0) open_arrivals(&shared.arrival, 1, 1), expect_bytes(&shared.arrival, sizeof shared.sums);
  sync_cluster();
  float weights[STREAMS][STREAMS][4], gains[4], lifts[STREAMS], taken[1 + STREAMS][STREAMS];
#pragma unroll
  for (int i = 0; i < STREAMS * STREAMS; i++)
    load_four(weights[i / STREAMS][i % STREAMS], mixer + (band * STREAMS * STREAMS + i) * HIDDEN + channel);
  load_four(gains, gain + channel), load_four(lifts, base + band * STREAMS);
  const float slope = scale[min(band, 2)];
#pragma unroll
  for (int i = 0; i < LOGITS; i++) taken[i / STREAMS][i % STREAMS] = __shfl_sync(WARP, logit, i);
  make_shares(taken, rounds, eps);
  for (auto& row : taken) pin(row);
  wait_for_previous_kernel();

  uint2 raw[1 + STREAMS];
  float values[STREAMS][4];
#pragma unroll
  for (int i = 0; i <= STREAMS; i++) {
    if (i) raw[i] = load<uint2>(streams + token * token_stride + (i - 1) * stream_stride + channel);
    else if (update) raw[i] = load<uint2>(update + token * HIDDEN + channel);
  }
  if (update) {
    float old[4], totals[STREAMS][4] = {};
#pragma unroll
    for (int source = 0; source <= STREAMS; source++) {
      unpack(old, raw[source]);
#pragma unroll
      for (int i = 0; i < 4 * STREAMS; i++) totals[i / 4][i % 4] += taken[source][i / 4] * old[i % 4];
    }
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
      raw[1 + i] = packed(totals[i]);
      if (band == 0) store(out + (token * STREAMS + i) * HIDDEN + channel, raw[1 + i]);
    }
  }
#pragma unroll
  for (int i = 0; i < STREAMS; i++) unpack(values[i], raw[1 + i]);

  float sums[SUMS] = {};
#pragma unroll
  for (int i = 0; i < STREAMS * STREAMS; i++) {
    const int stream = i / STREAMS, other = i % STREAMS;
    sums[stream] += dot(weights[stream][other], values[other]);
    if (other <= stream) sums[pair_at(stream, other)] = dot(values[stream], values[other]);
  }
#pragma unroll
  for (int half = SUMS / 2; half; half /= 2) {  // after which lanes 2i and 2i + 1 have the two halves of sum i
#pragma unroll
    for (int i = 0; i < SUMS / 2; i++)
      if (i < half) sums[i] = trade(sums[i], sums[half + i], 2 * half);
  }
  const float own = lanes_sum<1, 2>(sums[0]);
#pragma unroll
  for (int i = 0; i < CLUSTER / 2; i++) send_to_block(2 * i + lane % 2, &shared.sums[warp][lane / 2], own, &shared.arrival);
  wait_for_arrival(&shared.arrival, 0);

  float total = 0;
#pragma unroll
  for (int i = 0; i < ALL_WARPS / 2; i++) total += shared.sums[2 * i + lane / SUMS][lane % SUMS];
  total = lanes_sum<SUMS>(total);
#pragma unroll
  for (int i = 0; i < pair_at(STREAMS, 0); i++) sums[i] = __shfl_sync(WARP, total, i);
  float squares = 0, gates[STREAMS], x[4] = {};
#pragma unroll
  for (int i = 0; i < STREAMS; i++) squares += sums[pair_at(i, i)];
  const float inverse = rsqrtf(squares / (STREAMS * HIDDEN) + norm_eps);
#pragma unroll
  for (int i = 0; i < STREAMS; i++) sums[i] = sums[i] * inverse * slope + lifts[i];
  if (band > 0) {
    if (channel == 0) store(logits_out + token * LOGITS + (band - 1) * STREAMS, make_float4(sums[0], sums[1], sums[2], sums[3]));
    return;
  }
  squares = 0;
#pragma unroll
  for (int stream = 0; stream < STREAMS; stream++) {
    gates[stream] = sigmoid(sums[stream]) + eps;
#pragma unroll
    for (int i = 0; i < 4; i++) x[i] += gates[stream] * values[stream][i];
#pragma unroll
    for (int other = 0; other <= stream; other++)
      squares += (other < stream ? 2 : 1) * gates[stream] * gates[other] * sums[pair_at(stream, other)];
  }
  const float norm = rsqrtf(fabsf(squares) / HIDDEN + norm_eps);
#pragma unroll
  for (int i = 0; i < 4; i++) x[i] *= norm * gains[i];
  store(plain + token * HIDDEN + channel, packed(x));
  if (!rounded) return;
  const float mine = fmaxf(fmaxf(fabsf(x[0]), fabsf(x[1])), fmaxf(fabsf(x[2]), fabsf(x[3])));
  const float step = fmaxf(__uint_as_float(__reduce_max_sync(WARP, __float_as_uint(mine))), 1e-10f) * (1.f / 448);
  const float up = fast_inverse(step);
  store(rounded + token * HIDDEN + channel, pack_fp8(x[0] * up, x[1] * up) | pack_fp8(x[2] * up, x[3] * up) << 16);
  if (lane == 0) rounded_scales[token * ALL_WARPS + warp] = step;
}
