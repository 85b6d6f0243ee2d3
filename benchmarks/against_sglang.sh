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
alike="--host 127.0.0.1 --port 30000 --max-running-requests 128 --max-total-tokens 330000"
[[ -e $model/model.safetensors.index.json ]] || alike+=" --load-format dummy"

if ! (($#)); then
  set -- --prompt 128 --prompt 900 --prompt 12000 --decode 1x8192 --decode 32x8192 --sampled-load 64x1500+200 \
    --conversations 8x24000+900+80
  if grep -q index_topk "$model/config.json"; then set -- "$@" --prompt 100000; fi
fi
model=$(printf %q "$model")

# SGLang chooses its own kernels and cache. It has no tokenizer to load. Left to itself, it would compile DeepGEMM for
# 16,384 batch sizes at every start, and for each of its many sizes of graph; so it gets sizes like muster's.
sglang="SGLANG_JIT_DEEPGEMM_PRECOMPILE=0 SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
  python -m sglang.launch_server --model-path $model $alike --skip-tokenizer-init --grammar-backend none
  --mem-fraction-static 0.95 --chunked-prefill-size 8192 --cuda-graph-bs-decode 1 2 4 8 16 24 32 48 64 96 128
  --cuda-graph-bs-prefill 32 64 128 192 256 384 512 768 1024 1280 1536 2048"

python -m muster bench compare "$@" \
  "muster=$(at_home muster) python -m muster launch $model $alike" \
  "sglang=$(at_home sglang) $sglang"
