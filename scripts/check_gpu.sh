#!/usr/bin/env bash
# Runs the gpu-marked tests, and the benchmark with its profile and TRL. It needs no network, and installs nothing.
#
#   scripts/check_gpu.sh [--cpu] [--no-tests] [the benchmark's workloads and options]
#
# --cpu rehearses both without a GPU. The Python is $PYTHON, else that of .venv, else the active one. Outside .venv,
# the kit of scripts/build_gpu_kit.sh is put ahead of its packages, if there is one.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
  echo "error: $*" >&2
  exit 2
}

rehearsal=false with_tests=true options=()
for argument in "$@"; do
  case $argument in
    --cpu) rehearsal=true ;;
    --no-tests) with_tests=false ;;
    *) options+=("$argument") ;;
  esac
done

work=$(mktemp -d) benchmark=
trap '[[ -z $benchmark ]] || kill "$benchmark" || true; rm -rf "$work"' EXIT
export HF_HUB_OFFLINE=1 WANDB_MODE=offline WANDB_ERROR_REPORTING=false PYTHONUNBUFFERED=1
export HF_HOME=$work/huggingface TRITON_CACHE_DIR=$work/triton TORCHINDUCTOR_CACHE_DIR=$work/inductor
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

python=${PYTHON:-python3}
if [[ -z ${PYTHON:-} && -x .venv/bin/python ]]; then
  python=$PWD/.venv/bin/python PATH=$PWD/.venv/bin:$PATH
elif [[ -d .gpu-kit ]]; then
  version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  kit=.gpu-kit/python$version.tar.xz
  [[ -f $kit ]] || fail "The kit is not for Python $version. Build it with scripts/build_gpu_kit.sh $version."
  echo "Unpacking $kit"
  "$python" -W ignore -m tarfile --extract "$kit" "$work"
  PYTHONPATH=$work/packages:$PYTHONPATH
  if "$python" -c 'import importlib.util, sys; sys.exit(bool(importlib.util.find_spec("torchvision")))'; then
    PYTHONPATH=$work/torchvision:$PYTHONPATH
  fi
fi

if $rehearsal; then
  export CUDA_VISIBLE_DEVICES=
  tests=(--gpu-tests-on-cpu) defaults=(--miniatures) short=miniature-short
else
  tests=() defaults=(--timeout 300) short=full-short # no process should take half as long
fi
# The whole check has ten minutes, which leave time to switch the gains off in one workload.
if $with_tests && ((${#options[@]} == 0)); then defaults+=(--switches-in "$short"); fi
"$python" - "$rehearsal" << 'END'
import importlib.util
import sys

for name in ("torch", "numpy", "pandas", "pyarrow", "tokenizers", "pytest", "transformers", "deepspeed"):
    if not importlib.util.find_spec(name):
        sys.exit(f"error: {sys.executable} has no {name}. docs/gpu.md says what the host and the kit each provide.")
import torch

if sys.argv[1] == "false" and not torch.cuda.is_available():
    sys.exit("error: torch sees no GPU. --cpu rehearses without one.")
print(f"{sys.executable}: Python {sys.version.split()[0]}, torch {torch.__version__}, {torch.cuda.device_count()} GPU(s)")
END

# The tests check what opsd itself chooses for TF32 and the allocator, so the host's choices are unset.
unset NVIDIA_TF32_OVERRIDE PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF

# While the tests run, the benchmark starts its processes, writes its checkpoints and compiles. It times nothing yet.
TMPDIR=$work "$python" -m scripts.benchmark --profile --trl --wait-for "$work/tested" "${defaults[@]}" "${options[@]}" &
benchmark=$!

# The tests' models are tiny, and most of a test is a launcher starting up, so many share the GPU.
# A host's own pytest plugins stay out, since they were not made for the kit's packages.
status=0
if $with_tests; then
  PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$python" -m pytest -p xdist -p timeout -p no:cacheprovider -m gpu --quiet -rfEs \
    --basetemp "$work/tests" --numprocesses auto --maxprocesses 12 --maxfail 5 "${tests[@]}" || status=$?
  echo "The tests ended after $SECONDS s."
fi
touch "$work/tested"
wait "$benchmark" || status=$?
benchmark=

if $rehearsal; then
  cat << 'END'

This was a rehearsal on the CPU. It did not exercise:
  - CUDA's kernels and their rounding, TF32, NCCL, or GPU memory and its allocator
  - real CUDA graphs: a tape of operations was recorded and replayed in their place
  - copies between devices: a teacher on another device, and optimizer offload
  - FlashAttention, the Triton kernels of decoding, and those that torch.compile and TRL generate
  - the benchmark at full size: the times above say nothing about a GPU
END
fi
if ((status == 0)); then echo "Passed in $SECONDS s."; else echo "FAILED after $SECONDS s."; fi
exit "$status"
