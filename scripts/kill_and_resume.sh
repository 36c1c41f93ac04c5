#!/usr/bin/env bash
# Kills each layout's run at 20 seeded moments, and checks that every resumed run equals the unbroken one bit for bit.
set -euo pipefail
exec "$(dirname "$0")/test.sh" tests/nightly/test_kills.py "$@"
