#!/usr/bin/env bash
# Installs opsd and its pinned dependencies into .venv. It does nothing while they are up to date.
set -euo pipefail
cd "$(dirname "$0")/.."

wanted=$( (pwd -P; cat requirements.txt pyproject.toml) | cksum)
if [[ -f .venv/installed && $(<.venv/installed) == "$wanted" ]]; then
  exit 0
fi
python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "opsd needs Python 3.11 or later. Name one with PYTHON=/path/to/python." >&2
  exit 1
fi
echo "Installing into .venv. The first time, this downloads several GB." >&2
"$python" -m venv .venv
.venv/bin/python -m pip install --quiet --requirement requirements.txt --editable .
echo "$wanted" > .venv/installed
