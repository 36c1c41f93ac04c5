#!/usr/bin/env bash
# Sets up .venv, then trains the default recipe. Arguments override it: --seed 1, or --config other.yaml.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
export PATH="$root/.venv/bin:$PATH"
exec accelerate launch --quiet "$root/train.py" --config opsd.yaml "$@"
