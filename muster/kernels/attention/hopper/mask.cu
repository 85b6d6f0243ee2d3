// Turns each token's chosen slots into the bits that flash.cu reads: of 128 keys, word t has those of a quad's thread t.
// `places` gives a page's place in its request, which is the same in every request that shares it.
#include "cache.cuh"

constexpr int THREADS = 256;
SHARED_BYTES(32 << 10)

extern "C" __global__ void __launch_bounds__(THREADS) mask_chosen(
    const int* chosen, int topk, const int* places, u32* mask, int words) {
  u32* bits = &shared_memory<u32>();
  for (int word = threadIdx.x; word < words; word += THREADS) bits[word] = 0;
  __syncthreads();
  wait_for_previous_kernel();
#pragma unroll 8
  for (int i = threadIdx.x; i < topk; i += THREADS) {
    const int slot = chosen[i64(blockIdx.x) * topk + i];
    const u32 at = places[max(slot, 0) / PAGE] * PAGE + slot % PAGE;
    if (slot >= 0) atomicOr(&bits[at / 128 * 4 + at % 8 / 2], 1u << (at % 128 / 8 * 2 + at % 2));
  }
  __syncthreads();
  for (int word = threadIdx.x; word < words; word += THREADS) mask[i64(blockIdx.x) * words + word] = bits[word];
}
