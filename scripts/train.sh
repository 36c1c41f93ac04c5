#!/usr/bin/env bash
# Sets up .venv, then trains the default recipe. Arguments override it: --seed 1, or --config other.yaml.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
export PATH="$root/.venv/bin:$PATH"
ranks=1
if command -v nvidia-smi > /dev/null; then
  ranks=$(python -c 'import torch; print(max(1, torch.cuda.device_count()))')
fi
# These are the launcher's defaults, but it warns of each one that it is not given.
exec accelerate launch --quiet --num_processes "$ranks" --num_machines 1 --mixed_precision no --dynamo_backend no \
  "$root/train.py" --config opsd.yaml "$@"
