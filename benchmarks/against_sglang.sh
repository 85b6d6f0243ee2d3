#!/usr/bin/env bash
# against_sglang.sh FOLDER [FLAGS...]: muster, then SGLang, on a folder that slice_checkpoint.py wrote, or on one of
# models/ with each server's own random weights. FLAGS go to `muster bench compare`, in place of the usual cases.
# Each server gets an empty home, so that its first start compiles all of its kernels. HOMES names a folder to keep them.
set -euo pipefail
model=${1:?name a folder with a config.json}
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

at_home() {
  home=${HOMES:-$scratch}/$1
  mkdir -p "$home"
  printf 'env HOME=%q XDG_CACHE_HOME=%q TRITON_CACHE_DIR=%q TORCHINDUCTOR_CACHE_DIR=%q' "$home" "$home"/{.cache,triton,inductor}
}
alike="--host 127.0.0.1 --port 30000 --disable-radix-cache --max-running-requests 128 --max-total-tokens 320000"
[[ -e $model/model.safetensors.index.json ]] || alike+=" --load-format dummy"

# SGLang gets its fastest kernels that need no FlashAttention 3.
if grep -q index_topk "$model/config.json"; then
  kernels="--kv-cache-dtype bfloat16 --nsa-decode-backend flashmla_sparse --nsa-prefill-backend flashmla_sparse"
  (($#)) || set -- --prompt 128 --prompt 12000 --decode 1x8192 --decode 32x8192 --decode 96x2048 --load 16x200+64
else
  kernels="--attention-backend flashinfer --sampling-backend pytorch"
  (($#)) || set -- --prompt 128 --decode 1x8192 --decode 32x8192
fi
model=$(printf %q "$model")

# Left to itself, SGLang would compile DeepGEMM for 16,384 batch sizes at every start.
sglang="SGLANG_NSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD=0 SGLANG_JIT_DEEPGEMM_PRECOMPILE=0
  SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
  python -m sglang.launch_server --model-path $model $alike $kernels --skip-tokenizer-init --grammar-backend none
  --cuda-graph-bs 1 2 4 8 16 32 64 96 128 --disable-piecewise-cuda-graph --mem-fraction-static 0.85"

python -m muster bench compare "$@" \
  "muster=$(at_home muster) python -m muster launch $model $alike" \
  "sglang=$(at_home sglang) $sglang"
