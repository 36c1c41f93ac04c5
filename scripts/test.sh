#!/usr/bin/env bash
# Sets up .venv, then runs the tests. Arguments go to pytest: -m gpu, or tests/rollout.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export PATH="$PWD/.venv/bin:$PATH"
# Two at a time, since much of a test is one rank starting up.
exec python -m pytest --numprocesses 2 --dist loadfile "$@"
