// Quantises a step's latents into the 656-byte cache: a block a token, a warp a tile of 128 channels.
#include "cache.cuh"

SHARED_BYTES(0)

extern "C" __global__ void __launch_bounds__(128) store_latents(
    u8* kv, const int* slots, const u16* latent, i64 latent_stride, const u16* rope_key, i64 rope_stride) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int token = blockIdx.x, thread = threadIdx.x, slot = slots[token];
  float x[4], scale;
  load_four(x, latent + token * latent_stride + 4 * thread);
  const u32 turned = load<u32>(rope_key + token * rope_stride + 2 * (thread % 32));
  const u32 bytes = quantize(x, scale);
  if (slot < 0) return;
  u8* target = kv + i64(slot) * FP8_TOKEN_BYTES;
  store(target + 4 * thread, bytes);
  if (thread % 32 == 0) store(target + LATENT + thread / 32 * 4, scale);
  if (thread < 32) store(target + LATENT + 16 + 4 * thread, turned);
}
