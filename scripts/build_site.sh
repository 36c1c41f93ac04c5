#!/usr/bin/env bash
# Builds the manual as a site in build/site, or in the folder that is given. Any warning, such as a broken link, fails it.
set -euo pipefail
site=$(realpath --canonicalize-missing "${1:-$(dirname "$0")/../build/site}")
cd "$(dirname "$0")/.."
scripts/setup.sh

# Sphinx reports a broken link only while it reads the page, so every page is read anew.
.venv/bin/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs/site --doctree-dir build/doctrees . "$site"
echo "The manual is at $site/index.html"
