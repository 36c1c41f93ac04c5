#!/usr/bin/env bash
# Starts a vLLM server that opsd can sample from and send weights to, or use as a teacher.
# docs/vllm.md has the rest.
#
#   CUDA_VISIBLE_DEVICES=7 scripts/serve_vllm.sh Qwen/Qwen3-1.7B [options of `vllm serve`]
#   scripts/serve_vllm.sh --install
#
# vLLM needs an older transformers than opsd does, so the first call installs it into .venv-vllm. OPSD_VLLM_VENV names
# an environment that already has it. The server listens on 127.0.0.1:8000, unless you give --host or --port. It has no
# authentication and loads any path that it is sent, so keep it off public networks.
set -euo pipefail
version=0.35.0

fail() {
  echo "error: $*" >&2
  exit 2
}

[[ ${1:-} == --install || ${1:--} != -* ]] || fail "Name the model first, as student.model does: $0 MODEL [options]"
venv=${OPSD_VLLM_VENV:-$(cd "$(dirname "$0")/.." && pwd)/.venv-vllm}
if [[ -z ${OPSD_VLLM_VENV:-} && ! -f $venv/installed-$version ]]; then
  echo "Installing vLLM $version into $venv. This downloads several GB." >&2
  "${PYTHON:-python3}" -m venv --clear "$venv"
  "$venv/bin/python" -m pip install --quiet "vllm==$version" num2words # SmolVLM's processor needs the second
  touch "$venv/installed-$version"
fi
[[ -x $venv/bin/vllm ]] || fail "OPSD_VLLM_VENV: $venv has no bin/vllm."
[[ $1 != --install ]] || exit 0

transfer=(--weight-transfer-config '{"backend": "nccl"}')
[[ ${VLLM_TARGET_DEVICE:-} != cpu ]] || transfer=()
export VLLM_SERVER_DEV_MODE=1 # the routes that load weights and reset caches
export VLLM_MAX_STOP_STRINGS=${VLLM_MAX_STOP_STRINGS:-64} # for rollout.stop; vLLM's own limit is 4
export VLLM_NO_USAGE_STATS=1 PATH=$venv/bin:$PATH
exec vllm serve "$1" --host 127.0.0.1 --enable-scale-out --generation-config vllm --max-logprobs 1024 \
  "${transfer[@]}" "${@:2}"
