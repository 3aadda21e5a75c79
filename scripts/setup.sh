#!/usr/bin/env bash
# Makes .venv from pinned versions, unless it is up to date. With "dev", also the test tools.
# PYTHON=python3.12 chooses the interpreter.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
pins=$root/scripts/requirements${1:+-$1}.txt
stamp=$venv/.installed${1:+-$1}
wanted=$({ echo "$root"; cat "$pins" "$root/pyproject.toml"; } | cksum)
[ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && exit 0

if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
  for python in ${PYTHON:-python3 python3.13 python3.12 python3.11 python3.10} ""; do
    [ -n "$python" ] || { echo "truestep needs Python 3.10 to 3.13. Name one in PYTHON." >&2; exit 1; }
    "$python" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 13))' 2>/dev/null && break
  done
  "$python" -m venv "$venv"
fi
echo "Installing pinned versions into $venv. This takes a few minutes, once." >&2
install=("$venv/bin/python" -m pip install --quiet --quiet --disable-pip-version-check)
"${install[@]}" --requirement "$pins"
"${install[@]}" --no-deps --no-build-isolation --editable "$root"
echo "$wanted" >"$stamp"
# The test tools' pins include all the others.
[ -z "${1:-}" ] || { echo "$root"; cat "$root/scripts/requirements.txt" "$root/pyproject.toml"; } | cksum >"$venv/.installed"
