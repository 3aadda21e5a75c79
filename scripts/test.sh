#!/usr/bin/env bash
# Sets up .venv if needed, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh dev
# Where PYTHONDONTWRITEBYTECODE is set, every process that a test starts would compile these again.
.venv/bin/python -m compileall -q src tests/support
# Three keep two cores busy, since some tests mostly wait for SLURM or a timeout.
exec .venv/bin/python -m pytest --numprocesses=3 --dist=worksteal "$@"
