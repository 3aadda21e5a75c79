#!/usr/bin/env bash
# Rewrites the pinned versions from pyproject.toml's ranges, for Python 3.10 to 3.13. Needs uv.
# torch is resolved apart: its own pins (CUDA's libraries) differ by build, so pip follows those.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"
apart=$(mktemp)
printf '%s\n' torch bitsandbytes >"$apart"
also=$(mktemp)
printf '%s\n' hatchling editables filelock fsspec networkx sympy >"$also"
resolve() {
  echo "# Written by scripts/pin.sh."
  echo "torch==2.13.0"
  uv pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate \
    --excludes "$apart" ../pyproject.toml "$also" "$@"
}
resolve --extra dev >requirements-dev.txt
resolve --constraints requirements-dev.txt >requirements.txt
echo "bitsandbytes==0.50.2" >>requirements-dev.txt
rm "$apart" "$also"
