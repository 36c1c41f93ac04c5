#!/usr/bin/env bash
# Runs the gpu-marked tests and the CUDA benchmark, with no network. It installs nothing: it uses .venv if that is
# there, and otherwise the active environment. Arguments go to the benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="$PWD/.venv/bin:$PATH" HF_HUB_OFFLINE=1 WANDB_MODE=offline WANDB_ERROR_REPORTING=false
python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "error: torch sees no GPU.")'

# The tests' models are tiny, and most of a test is a launcher starting up, so many share the GPU.
status=0
python -m pytest -m gpu --quiet --numprocesses auto --maxprocesses 8 || status=$?
python -m scripts.benchmark full-size "$@"
exit "$status"
