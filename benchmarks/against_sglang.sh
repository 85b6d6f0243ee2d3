#!/usr/bin/env bash
# against_sglang.sh FOLDER [FLAGS...]: muster, then SGLang, on a folder that slice_checkpoint.py wrote, or on one of
# models/ with each server's own random weights. FLAGS go to `muster bench compare`, in place of the usual cases.
# Each server gets an empty home, so that its first start compiles all of its kernels. HOMES names a folder to keep them.
# SERVER_FLAGS go to both servers.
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
alike="--port 30000 --max-running-requests 128 --max-total-tokens 330000 ${SERVER_FLAGS:-}"
[[ -e $model/model.safetensors.index.json ]] || alike+=" --load-format dummy"

if ! (($#)); then
  set -- --prompt 128 --prompt 900 --prompt 12000 --decode 1x8192 --decode 32x8192 --load 64x1500+200:sampled \
    --conversations 8x24000+900+80
  if grep -q index_topk "$model/config.json"; then set -- "$@" --prompt 100000; fi
  if [[ -e $model/tokenizer.json ]]; then set -- "$@" --load=32x1000+100:{greedy,tools,schema,logprobs}; fi
fi
model=$(printf %q "$model")

python -m muster bench compare "$@" \
  "muster=$(at_home muster) python -m muster launch $model $alike" \
  "sglang=$(at_home sglang) $(printf %q "$(dirname "$0")/sglang.sh") $model $alike"
