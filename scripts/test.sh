#!/usr/bin/env bash
# Sets up .venv, then runs the unit and integration tests. Arguments go to pytest: tests/unit, or -m gpu.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export PATH="$PWD/.venv/bin:$PATH"

# Only integration tests read exported models with transformers 4.
older=build/transformers4
if [[ $* != *tests/unit* || $* == *tests/integration* ]] && ! cmp --silent requirements-transformers4.txt "$older/installed"; then
  rm -rf "$older"
  python -m pip install --quiet --no-deps --target "$older" --requirement requirements-transformers4.txt
  cp requirements-transformers4.txt "$older/installed"
fi
# Two at a time, since much of a test is one rank starting up.
exec python -m pytest --numprocesses 2 --dist loadfile "$@"
