// Merges an update into four bfloat16 streams, and multiplies them by the next mixer: `_merge` of streams.py, on Hopper.
//
// A warp owns 32 channels of every stream, and keeps its part of the mixer in registers, each number as two bfloat16
// terms. A lane merges 8 channels of two tokens. Those are its operand as they stand, since a product may take the
// channels in any order.
#include "common.cuh"

constexpr int STREAMS = 4, WARPS = 4, TOKENS = 16, BANDS = 3, COLUMNS = 32;  // a band is 8 of the mixer's products
constexpr int SQUARES = 8 * BANDS;                                          // the column of a token's sum of squares

struct Shared {
  float sums[2][WARPS][TOKENS][SQUARES + 2];
};
SHARED_BYTES(sizeof(Shared))

struct Pairs {
  u32 pair[4];
};

INLINE Pairs load_pairs(const u16* source) {
  const uint4 words = load<uint4>(source);
  return {{words.x, words.y, words.z, words.w}};
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) merge_streams(
    const u16* streams, i64 token_stride, i64 stream_stride, const float* shares, const u16* update, u16* out,
    const float* mixer, float* sums, int tokens, int hidden, int products) {
  Shared& shared = shared_memory<Shared>();
  const int thread = thread_index<32 * WARPS>(), warp = thread / 32, g = thread % 32 / 4, t = thread % 4;
  const int channel = 32 * (WARPS * blockIdx.x + warp) + 8 * t;

  u32 high[BANDS][STREAMS][4], low[BANDS][STREAMS][4];
#pragma unroll
  for (int i = 0; i < BANDS * STREAMS * 2; i++) {
    const int band = i / (2 * STREAMS), stream = i / 2 % STREAMS, half = i % 2, product = 8 * band + g;
    float4 four = make_float4(0, 0, 0, 0);
    if (product < products) four = load<float4>(mixer + (product * STREAMS + stream) * hidden + channel + 4 * half);
    const u32 first = high[band][stream][2 * half] = pack_bf16(four.x, four.y);
    const u32 second = high[band][stream][2 * half + 1] = pack_bf16(four.z, four.w);
    low[band][stream][2 * half] = pack_bf16(four.x - low_bf16(first), four.y - high_bf16(first));
    low[band][stream][2 * half + 1] = pack_bf16(four.z - low_bf16(second), four.w - high_bf16(second));
  }
  wait_for_previous_kernel();
  let_next_kernel_start();

  for (int first = TOKENS * blockIdx.y, turn = 0; first < tokens; first += TOKENS * gridDim.y, turn ^= 1) {
    Pairs rows[2][STREAMS], changes[2];
    float4 taken[2][1 + STREAMS];
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const i64 token = min(first + 8 * row + g, tokens - 1), ahead = token + TOKENS * gridDim.y;
#pragma unroll
      for (int stream = 0; stream < STREAMS; stream++)
        rows[row][stream] = load_pairs(streams + token * token_stride + stream * stream_stride + channel);
      if (ahead < tokens) prefetch_word(streams + ahead * token_stride + t * stream_stride + channel - 8 * t);
      if (!update) continue;
      changes[row] = load_pairs(update + token * hidden + channel);
#pragma unroll
      for (int i = 0; i <= STREAMS; i++) taken[row][i] = load<float4>(shares + (token * (1 + STREAMS) + i) * STREAMS);
      if (ahead < tokens && t == 0) prefetch_word(update + ahead * hidden + channel);
    }

    float squares[2] = {};
#pragma unroll
    for (int row = 0; row < 2; row++) {
      if (update) {
#pragma unroll
        for (int p = 0; p < 4; p++) {
          float totals[STREAMS][2] = {};
#pragma unroll
          for (int source = 0; source <= STREAMS; source++) {
            const u32 pair = source ? rows[row][max(source - 1, 0)].pair[p] : changes[row].pair[p];
            const float4 share = taken[row][source];
            const float each[STREAMS] = {share.x, share.y, share.z, share.w};
#pragma unroll
            for (int i = 0; i < STREAMS; i++) totals[i][0] += each[i] * low_bf16(pair), totals[i][1] += each[i] * high_bf16(pair);
          }
#pragma unroll
          for (int i = 0; i < STREAMS; i++) rows[row][i].pair[p] = pack_bf16(totals[i][0], totals[i][1]);
        }
      }
      const i64 token = first + 8 * row + g;
#pragma unroll
      for (int stream = 0; stream < STREAMS; stream++) {
        const u32 (&pairs)[4] = rows[row][stream].pair;
        store_if(update && token < tokens, out + (token * STREAMS + stream) * hidden + channel,
                 make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]));
#pragma unroll
        for (const u32 pair : pairs) squares[row] += low_bf16(pair) * low_bf16(pair) + high_bf16(pair) * high_bf16(pair);
      }
    }
    if (!products) continue;

    float results[BANDS][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * STREAMS; i++) {
      const int stream = i / 2, p = i % 2 * 2;
      const Pairs &upper = rows[0][stream], &lower = rows[1][stream];
      const u32 operand[4] = {upper.pair[p], lower.pair[p], upper.pair[p + 1], lower.pair[p + 1]};
#pragma unroll
      for (int band = 0; band < BANDS; band++) {
        mma<false>(results[band], operand, high[band][stream][p], high[band][stream][p + 1]);
        mma<false>(results[band], operand, low[band][stream][p], low[band][stream][p + 1]);
      }
    }
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float* own = shared.sums[turn][warp][8 * row + g];
#pragma unroll
      for (int band = 0; band < BANDS; band++)
        own[8 * band + 2 * t] = results[band][2 * row], own[8 * band + 2 * t + 1] = results[band][2 * row + 1];
      const float sum = lanes_sum<1, 4>(squares[row]);
      if (t == 0) own[SQUARES] = sum;
    }
    __syncthreads();
    const int column = thread % 32;
    for (int row = warp; row < min(TOKENS, tokens - first); row += WARPS) {
      float sum = 0;
#pragma unroll
      for (int from = 0; from < WARPS; from++) sum += shared.sums[turn][from][row][column < products ? column : SQUARES];
      sums[(i64(first + row) * gridDim.x + blockIdx.x) * COLUMNS + column] = sum;
    }
  }
}
