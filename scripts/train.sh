#!/usr/bin/env bash
# Sets up .venv if needed, then trains. Takes the same overrides as train.py.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/setup.sh"
TRUESTEP_WRAPPER=$0 exec "$root/.venv/bin/python" "$root/train.py" "$@"
