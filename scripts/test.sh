#!/usr/bin/env bash
# Sets up .venv if needed, then runs the tests.
#   scripts/test.sh           the quick tier, which touches every feature
#   scripts/test.sh --slow    the slow tier
#   scripts/test.sh --all     both
# Further arguments go to pytest. Tests that are named, by path, id or -k, run whatever their tier.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

tier=quick
arguments=()
for argument; do
  case $argument in
    --all | --slow) tier=${argument#--} && continue ;;
    -k*) [ $tier != quick ] || tier=all ;;
    -*) ;;
    *tests | *tests/*) [ $tier != quick ] || tier=all ;;
  esac
  arguments+=("$argument")
done

# The slow tier needs a third process to keep two cores busy, since some of it waits for SLURM or
# for a timeout.
case $tier in
  quick) options=(--numprocesses=2 -m "not slow") ;;
  slow) options=(--numprocesses=3 -m slow) ;;
  all) options=(--numprocesses=3) ;;
esac

scripts/setup.sh dev
# Where PYTHONDONTWRITEBYTECODE is set, every process that a test starts would compile these again.
.venv/bin/python -m compileall -q src tests/support
# The test processes share the cores, so idle threads should sleep rather than spin.
export OMP_WAIT_POLICY=PASSIVE
# worksteal hands out runs of neighbouring tests, so a module's fixtures are rarely built twice.
exec .venv/bin/python -m pytest --dist=worksteal "${options[@]}" ${arguments[@]+"${arguments[@]}"}
