#!/usr/bin/env bash
# against_sglang.sh CHECKPOINT|llama [FLAGS...]: muster, then SGLang, on the folder that slice_checkpoint.py wrote or on
# a Llama-8B with random weights. FLAGS go to `muster bench compare`, in place of the usual cases. Each server gets an
# empty home, so that its first start compiles all of its kernels.
set -euo pipefail
model=${1:?name the folder that slice_checkpoint.py wrote, or llama}
shift
homes=$(mktemp -d)
trap 'rm -rf "$homes"' EXIT

fresh() {
  mkdir "$homes/$1"
  echo "env HOME=$homes/$1 XDG_CACHE_HOME=$homes/$1/.cache TRITON_CACHE_DIR=$homes/$1/triton" \
    "TORCHINDUCTOR_CACHE_DIR=$homes/$1/inductor"
}
alike="--host 127.0.0.1 --port 30000 --disable-radix-cache --max-running-requests 128"

# SGLang gets its fastest kernels that need no FlashAttention 3.
if [[ $model == llama ]]; then
  model=$(dirname "$0")/models/llama-8b
  alike+=" --max-total-tokens 320000 --load-format dummy"
  kernels="--attention-backend triton --sampling-backend pytorch"
  (($#)) || set -- --prompt 128 --decode 1x8192 --decode 32x8192
else
  alike+=" --max-total-tokens 400000"
  kernels="--kv-cache-dtype bfloat16 --nsa-decode-backend flashmla_sparse --nsa-prefill-backend flashmla_sparse"
  (($#)) || set -- --prompt 128 --prompt 12000 --decode 1x8192 --decode 32x8192 --decode 96x2048 --load 16x200+64
fi
model=$(printf %q "$model")

# Left to itself, SGLang would compile DeepGEMM for 16,384 batch sizes at every start.
sglang="SGLANG_NSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD=0 SGLANG_JIT_DEEPGEMM_PRECOMPILE=0
  SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
  python -m sglang.launch_server --model-path $model $alike $kernels --skip-tokenizer-init --grammar-backend none
  --cuda-graph-bs 1 2 4 8 16 32 64 96 128 --disable-piecewise-cuda-graph --mem-fraction-static 0.85"

python -m muster bench compare "$@" \
  "muster=$(fresh muster) python -m muster launch $model $alike" \
  "sglang=$(fresh sglang) $sglang"
