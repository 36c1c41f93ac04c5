#!/usr/bin/env bash
# Sets up .venv, then runs the unit and integration tests. Arguments go to pytest: tests/unit, or -m gpu.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export PATH="$PWD/.venv/bin:$PATH"

# Only integration tests read exported models with transformers 4, and start vLLM's server.
if [[ $* != *tests/unit* || $* == *tests/integration* ]]; then
  older=build/transformers4 vllm=build/vllm
  if ! cmp --silent requirements-transformers4.txt "$older/installed"; then
    rm -rf "$older"
    python -m pip install --quiet --no-deps --target "$older" --requirement requirements-transformers4.txt
    cp requirements-transformers4.txt "$older/installed"
  fi
  wanted=$( (pwd -P; cat requirements-vllm-tests.txt) | cksum)
  if [[ ! -f $vllm/installed || $(<$vllm/installed) != "$wanted" ]]; then
    python -m venv --clear --without-pip "$vllm"
    packages='import sysconfig; print(sysconfig.get_path("purelib"))'
    python -c "$packages" > "$("$vllm/bin/python" -c "$packages")/opsd.pth" # for torch, which is several GB
    "$vllm/bin/python" -m pip install --quiet --no-deps --requirement requirements-vllm-tests.txt
    echo "$wanted" > "$vllm/installed"
  fi
fi
# Where PYTHONDONTWRITEBYTECODE is set, every process that a test starts would compile these again.
python -m compileall -q opsd tests/support tests/integration tests/nightly

# A file's tests stay on one worker, since they share runs. tests/conftest.py orders the files.
exec python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
