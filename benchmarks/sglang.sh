#!/usr/bin/env bash
# sglang.sh FOLDER [FLAGS...]: SGLang as the benchmarks run it. It chooses its own kernels and cache.
# Left to itself, it would compile DeepGEMM for 16,384 batch sizes at every start, and for each of its many sizes of
# graph; so it gets sizes like muster's.
set -euo pipefail
model=${1:?name a folder with a config.json}
shift
if [[ -e $model/tokenizer.json ]]; then
  set -- --tool-call-parser qwen --enable-cache-report "$@"
else
  set -- --skip-tokenizer-init --grammar-backend none "$@"
fi
if grep -q '"deepseek_v4"' "$model/config.json"; then
  # Its default runner for experts fails on Hopper. Its default pool for windows holds too few long requests at once.
  set -- --moe-runner-backend marlin --swa-full-tokens-ratio 0.9 "$@"
  export SGLANG_DSV4_MHC_PREWARM=0  # which compiles for every size of step
  export SGLANG_EXTERNAL_MODEL_PACKAGE=benchmarks.sglang_models PYTHONPATH=$(dirname "$0")/..${PYTHONPATH:+:$PYTHONPATH}
fi
export SGLANG_JIT_DEEPGEMM_PRECOMPILE=0 SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
exec python -m sglang.launch_server --model-path "$model" --host 127.0.0.1 --max-running-requests 128 \
  --mem-fraction-static 0.95 --chunked-prefill-size 8192 --cuda-graph-bs-decode 1 2 4 8 16 24 32 48 64 96 128 \
  --cuda-graph-bs-prefill 32 64 128 192 256 384 512 768 1024 1280 1536 2048 "$@"
